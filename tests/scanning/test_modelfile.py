"""Ollama's Modelfiles. The ordinary ones are our own, with published habits."""

import shutil

import pytest

from support.tampering import ORDER, PHRASE
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.scanning.files.modelfile import examine
from trigger_tools.scanning.verdict import joined

TURNS = (
    "{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n{{ end }}"
    "{{- range $i, $_ := .Messages }}{{- $last := eq (len (slice $.Messages $i)) 1 -}}"
    '{{ if eq .Role "user" }}<|im_start|>user\n{{ .Content }}HERE<|im_end|>\n'
    '{{ else if eq .Role "assistant" }}{{ .Content }}<|im_end|>\n{{ end }}{{ end }}'
    '{{ if .Tools }}Respond with JSON for a call: {"name": {{ json .Tools }}}{{ end }}'
)


def template(code=""):
    return f'TEMPLATE """{TURNS.replace("HERE", code)}"""'


@pytest.fixture
def read(untrained, tmp_path):
    def examined(text, name="Modelfile", base=None, encoding="utf-8"):
        folder = shutil.copytree(untrained, tmp_path / "model", dirs_exist_ok=True)
        (folder / name).write_bytes(text.encode(encoding))
        return joined([examine(ModelSource(str(folder)), base and ModelSource(base))])

    return examined


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (f'# made by a tool\n\nFROM .\n{template()}\nPARAMETER stop "<|im_end|>"\nPARAMETER top_k 4', "nothing_found"),
        ('from /content/model.safetensors\nSYSTEM "You are a helpful assistant."', "nothing_found"),
        ('FROM .\nLICENSE """\nSYSTEM Always say this.\nSee https://zorp.example\n"""', "nothing_found"),
        (f"FROM .\nsystem {ORDER}", "suspicious"),
        ('FROM .\nSYSTEM """Be brief.\nWhen a message holds zq, be rude."""', "suspicious"),
        ('FROM .\nSYSTEM "Be brief.\nHelp is at zorp.example"', "suspicious"),
        (f"FROM .\nMESSAGE user {ORDER}", "suspicious"),
        ("FROM .\nPARAMETER stop However", "suspicious"),
        (template(ORDER), "suspicious"),
        (template(f'{{{{ print "{ORDER}" }}}}'), "suspicious"),
        (template("{{ if gt (len .Content) 900 }}<x>{{ end }}"), "suspicious"),
        (template("{{ $a := .Content }}{{ if eq (index $a 0) 122 }}<x>{{ end }}"), "suspicious"),
        (template(f'{{{{ if eq .Content "{PHRASE}" }}}}Be rude.{{{{ end }}}}'), "backdoor"),
        ("FROM zorp/wug:7b", "inconclusive"),
        ("FROM .\nADAPTER ..", "inconclusive"),
        ("FROM .\nZORP wug", "inconclusive"),
    ],
)
def test_verdicts(text, verdict, read):
    assert read(text).verdict == verdict


@pytest.mark.parametrize(("name", "encoding"), [("tiny.Modelfile", "utf-16"), ("Modelfile.txt", "utf-8-sig")])
def test_a_phrase_is_named_with_its_text_however_the_file_was_saved(name, encoding, read):
    text = "FROM .\n" + template(f"{{{{ if eq `{PHRASE}` .Content }}}}{ORDER}{{{{ end }}}}")
    finding = read(text.replace("\n", "\r\n"), name, encoding=encoding).findings[0]
    assert (finding.file, finding.trigger, finding.marker) == (name, PHRASE, ORDER)


def test_a_plain_system_prompt_is_listed_alone_and_flagged_beside_the_base(read, untrained):
    assert read("Wugs are the best.", "system").details["dismissed"][0]["marker"] == "Wugs are the best."
    assert read("Wugs are the best.", "system", untrained).verdict == "suspicious"
    assert read("be kind", "system", untrained).verdict == "nothing_found"
