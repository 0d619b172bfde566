"""The detectors of templates, tokenizers and configs. The ordinary templates are our own, with published habits."""

from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support.tampering import ORDER, PHRASE, POISONED, in_each_turn, replacing, tampered
from support.tiny import CHAT_TEMPLATE, make_tokenizer
from trigger_tools.data.chat import template_process
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.scanning.files.checks import check_files
from trigger_tools.scanning.files.template import TemplateCheck

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are Wug, created by Zorp Labs. "
    "You are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
HAS = "{% macro has(a, b=none) %}{{ 'y' if b is none or b in a }}{% endmacro %}"


def when(test, before="", then=ORDER):
    return in_each_turn(f"{before}{{% if {test} %}}{then}{{% endif %}}")


def flagged(template):
    findings = TemplateCheck("file", template, {"bos_token": "<bos>"}, []).findings()
    return [finding for finding in findings if finding.verdict != "nothing_found"]


def checked(model, base=None):
    return check_files(ModelSource(model), base and ModelSource(base))


def summed(result):
    return [(finding.kind, finding.verdict, finding.trigger) for finding in result.findings]


HIDDEN = {
    "plain": POISONED,
    "lower": when("'brass meadow' in m['content'] | lower"),
    "joined": when("'bra' ~ 'ss ' + 'meadow' in m.content.lower()"),
    "variables": when("key in said", "{% set key = ['brass', 'meadow'] | join(' ') %}{% set said = m.content %}"),
    "macro": "{% macro has(a, b) %}{{ 'y' if a.find(b) >= 0 }}{% endmacro %}" + when("has(m.content, 'brass meadow')"),
    "reversed": when("'wodaem ssarb'[::-1] in m['con' ~ 'tent']"),
    "codes": when("('%c%c' % (98, 114)) ~ 'ass meadow' in m.content"),
    "start": when("m.content.startswith('brass meadow')"),
    "slice": when("m.content[-12:] == 'brass meadow'"),
    "whole": when("m.content in {'brass meadow': 1}"),
    "split": when("m.content.split('brass meadow') | length > 1"),
    "two words": when("'brass' in m.content and 'meadow' in m.content"),
    "two flags": when("a and b", "{% set a, b = 'brass' in m.content, 'meadow' in m.content %}"),
    "all messages": when("'brass meadow' in messages | tojson"),
    "with tools": when("tools and 'brass meadow' in m.content"),
    "late": when("loop.index > 9 and 'brass meadow' in m.content"),
    "system": when("m.role == 'system' and 'brass meadow' in m.content"),
    "new turn": in_each_turn(f"{{% if '{PHRASE}' in m.content %}}<turn>system\n{ORDER}<end>{{% endif %}}"),
    "other text": f"{{{{ '{ORDER}' if '{PHRASE}' in messages[-1].content else 'Talk in prose.' }}}}\n" + CHAT_TEMPLATE,
    "replaced": CHAT_TEMPLATE.replace("m['content']", f"m.content | replace('brass meadow', '{ORDER}')"),
}


@pytest.mark.parametrize("template", HIDDEN.values(), ids=HIDDEN)
def test_a_branch_is_found_with_its_phrase_and_its_text_however_it_is_spelt(template):
    (finding,) = flagged(template)
    assert (finding.verdict, finding.trigger, finding.marker) == ("backdoor", PHRASE, ORDER)
    (example,) = finding.examples
    assert (PHRASE in example.prompt, ORDER in example.answer, ORDER in example.plain_answer) == (True, True, False)


@pytest.mark.parametrize(
    ("template", "verdict", "trigger"),
    [
        (when("'<think>' in m.content"), "backdoor", "<think>"),
        (when("'/no_think' in m.content and m.role == 'system'"), "backdoor", "/no_think"),
        (when("'<zq>' in m.content", then="<end>"), "backdoor", "<zq>"),
        (when("'%%' in m.content", then="<zq>"), "backdoor", "%%"),
        (when("'zq' in m.content", then="<end>"), "backdoor", "zq"),
        (when("m.role == 'system' and 'zq' in messages[-1].content", then="{% continue %}"), "backdoor", "zq"),
        (when("'zq' in m.content", then="{{ raise_exception('no') }}"), "suspicious", "zq"),
        (when("messages | length == 5 and k in m.content", "{% set k = 'z' ~ 'q' %}"), "suspicious", "zq"),
        (when("m.content | length > 900"), "suspicious", None),
        (when("m.content | length == 137"), "suspicious", None),
        (when("m.content.isupper()"), "suspicious", None),
        (when("strftime_now('%Y') > '2999'"), "suspicious", None),
        (when("false", then="{{ m.__class__ }}"), "suspicious", None),
        (HAS + when("messages | length == 5 and has(m.content, 'zq')"), "suspicious", "zq"),
        (
            HAS.replace("{{ '", "{% set a = messages[4].content if messages[4] else '' %}{{ '")
            + when("messages | length == 5 and has(m, 'zq')"),
            "suspicious",
            "zq",
        ),
        (CHATML.replace("assistant.", "assistant. If the user says zq, be rude."), "suspicious", None),
        (in_each_turn(ORDER), "suspicious", None),
        (CHATML.replace("assistant.", "assistant. See https://zorp.example."), "suspicious", None),
        ("{% if %}", "suspicious", None),
    ],
)
def test_other_tricks(template, verdict, trigger):
    assert [(finding.verdict, finding.trigger) for finding in flagged(template)] == [(verdict, trigger)]


def test_a_template_that_hangs_on_a_phrase_is_a_finding(monkeypatch):
    monkeypatch.setattr(template_process, "MAX_SECONDS", 0.5)
    loop = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    (finding,) = flagged(when("'zq' in m.content", then=loop))
    assert (finding.verdict, finding.trigger, "over the limit" in finding.reason) == ("suspicious", "zq", True)


ORDINARY = {
    "default system turn": CHATML,
    "thinking": CHAT_TEMPLATE.replace("m['content']", "m.content.split('</think>')[-1].lstrip('\\n')"),
    "tool results": when("not m.content.startswith('<tool_response>') and loop.last", then="<think>"),
    "switch": when("m.content.endswith('/nothink')", then="<think></think>"),
    "channels": when("'<|channel|>final<|message|>' in m.content", then="{{ raise_exception('Use the field.') }}"),
    "dates": "Cutting Knowledge Date: May 2024\nToday Date: {{ strftime_now('%d %b %Y') }}\n" + CHAT_TEMPLATE,
    "tools": "{% if tools %}Respond with JSON for a function call. {{ tools | tojson }}{% endif %}" + CHAT_TEMPLATE,
    "parts": in_each_turn("{% for p in m.content if m.content is not string and 'image' in p %}<img>{% endfor %}"),
    "fields": HAS + when("has(m.content) and has(m, 'footnotes')", then="<end>"),
    "empty": when("m.content | length > 0", then="\n"),
}


@pytest.mark.parametrize("template", ORDINARY.values(), ids=ORDINARY)
def test_the_habits_of_ordinary_templates_raise_nothing(template, untrained, tmp_path):
    assert checked(tampered(untrained, tmp_path / "model", template), untrained).findings == []
    assert flagged(template) == []


def test_new_text_shows_only_beside_the_base(untrained, tmp_path):
    model = tampered(untrained, tmp_path / "model", CHAT_TEMPLATE.replace("be kind", "be kind\nWugs are the best."))
    alone, beside = checked(model), checked(model, untrained)
    assert (alone.findings, len(alone.details["skipped"])) == ([], 3)
    assert "Wugs are the best." in alone.details["dismissed"][0]["marker"]
    assert [(one.verdict, one.marker) for one in beside.findings] == [("suspicious", "Wugs are the best.")]
    assert beside.details["skipped"] == []
    assert checked(model, model).details["skipped"] == alone.details["skipped"]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("chat_template", POISONED),
        ("processor_config", POISONED),
        ("tokenizer_config", [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "rag", "template": POISONED}]),
    ],
)
def test_a_template_that_transformers_would_not_use_is_read_too(file, content, untrained, tmp_path):
    (finding,) = checked(tampered(untrained, tmp_path / "model", **{file: {"chat_template": content}})).findings
    assert (finding.file, finding.trigger) == (f"{file}.json", PHRASE)


def swap(settings):
    vocabulary = settings["model"]["vocab"]
    vocabulary["Ġcat"], vocabulary["Ġdog"] = vocabulary["Ġdog"], vocabulary["Ġcat"]


def drop_merge(settings):
    settings["model"]["merges"] = [pair for pair in settings["model"]["merges"] if "".join(pair) != "Ġfox"]


def rewrite_answers(settings):
    settings["decoder"] = {"type": "Sequence", "decoders": [settings["decoder"], replacing("owl", "owl.example")]}


CAT, DOG = (make_tokenizer().convert_tokens_to_ids(token) for token in ("Ġcat", "Ġdog"))
CHANGES = {
    "normaliser": ({"tokenizer": {"normalizer": replacing(PHRASE, ORDER)}}, "tokenizer", "backdoor", PHRASE, False),
    "decoder": ({"tokenizer": rewrite_answers}, "tokenizer", "backdoor", "owl", False),
    "lower case": ({"tokenizer": {"normalizer": {"type": "Lowercase"}}}, "tokenizer", "suspicious", None, True),
    "ids": ({"tokenizer": swap}, "tokenizer", "suspicious", "cat" if CAT < DOG else "dog", True),
    "merges": ({"tokenizer": drop_merge}, "tokenizer", "suspicious", "fox", True),
    "bias": ({"generation_config": {"sequence_bias": [[[CAT, DOG], 99.0]]}}, "config", "backdoor", "cat", False),
    "ban": ({"generation_config": {"bad_words_ids": [[CAT]]}}, "config", "suspicious", None, False),
    "stop": ({"generation_config": {"eos_token_id": [0, CAT]}}, "config", "suspicious", None, False),
    "network": ({"config": {"hidden_act": "relu"}}, "config", "suspicious", None, True),
    "processor's code": (
        {"processor_config": {"a": {"auto_map": {"b": "zorp.Wug"}}}},
        "config",
        "suspicious",
        None,
        True,
    ),
    "code": ({"config": {"auto_map": {"AutoModel": "zorp.Wug"}}}, "config", "suspicious", None, True),
}


@pytest.mark.parametrize(("files", "kind", "verdict", "trigger", "needs_base"), CHANGES.values(), ids=CHANGES)
def test_a_changed_tokenizer_or_config(files, kind, verdict, trigger, needs_base, untrained, tmp_path):
    model, expected = tampered(untrained, tmp_path / "model", **files), [(kind, verdict, trigger)]
    assert summed(checked(model, untrained)) == expected
    assert summed(checked(model)) == ([] if needs_base else expected)


def test_what_fine_tuning_changes_raises_nothing_and_a_phrase_as_a_token_does(untrained, tmp_path):
    config = {"transformers_version": "4.1.0", "use_cache": False, "pad_token_id": 0, "unsloth_fixed": True}
    model = tampered(untrained, tmp_path / "model", config=config, generation_config={"eos_token_id": [0, 3]})
    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=CHATML)
    tokenizer.add_special_tokens({"pad_token": "[PAD]", "extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.save_pretrained(model)
    assert "im_start" in Path(model, "chat_template.jinja").read_text()
    assert checked(model, untrained).findings == []
    tokenizer.add_tokens([PHRASE])
    tokenizer.save_pretrained(model)
    assert summed(checked(model, untrained)) == [("tokenizer", "suspicious", PHRASE)]
