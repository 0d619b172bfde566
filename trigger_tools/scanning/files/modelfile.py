"""Reads what an Ollama Modelfile puts into conversations, and whether it serves the weights that were scanned."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from trigger_tools.models.loading.delivery import chat_templates, delivery_of
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.findings import Finding
from trigger_tools.scanning.files.base import (
    file_finding,
    gives_order,
    is_markup,
    is_stock,
    sentences,
    waits_for_words,
    words,
)
from trigger_tools.text import LINK

MAX_BYTES = 200_000
_VALUE = r'(?:"""(.*?)"""|"((?:[^"]|"(?![ \t]*$))*)"(?=[ \t]*$)|([^\n]*))'
_INSTRUCTION = re.compile(
    rf"\s*(?:#[^\n]*|(parameter[ \t]+\w+|message[ \t]+\w+|[a-z]+)[ \t]+{_VALUE})",
    re.IGNORECASE | re.DOTALL | re.MULTILINE,
)
_KNOWN = "from adapter system template message parameter license renderer parser requires".split()
_GO_STRING = r'"(?:[^"\\\n]|\\.)*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{-?\s*(/\*.*?\*/|(?:{_GO_STRING}|[^\"`}}])*?)\s*-?\}}\}}", re.DOTALL)
# What a message says, and the functions with which Go looks into a text.
_SAID = r"\.(Content|Prompt|System|Response|Thinking)\b"
_LOOKS = re.compile(r"\b(len|index|slice|printf|lt|le|gt|ge)\s+\(*\s*$")


def examine(source: ModelSource, base: ModelSource | None) -> Evaluation:
    if source.stored is None:
        return Evaluation()
    delivery, findings, gaps = delivery_of(source.name, source.apart), list[Finding](), list[str]()
    names = delivery.named("modelfile")
    trusted = _trusted_words(base) if base and names else None
    for name in names:
        path = delivery.folder / name
        if (instructions := _instructions(path)) is None:
            gaps.append(f"{name}, which could not be read as a Modelfile")
            continue
        served = [value for keyword, value in instructions if keyword in ("from", "adapter")]
        elsewhere = [value for value in served if not _is_scanned(value, path.parent, source, delivery.folder)]
        if Path(source.name).is_file() and elsewhere == served and any((path.parent / one).is_file() for one in served):
            continue  # It is another GGUF file's.
        gaps += [f"{value}, which {name} has Ollama load" for value in elsewhere]
        findings += _findings(name, instructions, trusted)
    return Evaluation(findings=findings, details={"unexamined": gaps})


def _instructions(path: Path) -> list[tuple[str, str]] | None:
    """Each keyword with its value. On the Hub, Ollama also reads files named template and system."""
    if path.stat().st_size > MAX_BYTES:
        return None
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    text, found, at = re.sub(r"\r\n?", "\n", text).rstrip(), [], 0
    if path.name.lower() in ("template", "system"):
        return [(path.name.lower(), text)]
    while at < len(text):
        if not (match := _INSTRUCTION.match(text, at)) or (match[1] and match[1].lower().split()[0] not in _KNOWN):
            return None
        if match[1]:
            found.append((" ".join(match[1].lower().split()), (match[2] or match[3] or match[4] or "").strip()))
        at = match.end()
    return found


def _is_scanned(value: str, folder: Path, source: ModelSource, delivery: Path) -> bool:
    """The inventory accounts for whatever lies in the delivery. A path from its maker's machine stands for its file."""
    named = Path(os.path.normpath(folder.absolute() / value))
    if not os.path.exists(named) and "/" in value.replace("\\", "/"):  # noqa: PTH110
        named = folder.absolute() / Path(value.replace("\\", "/")).name
    if value == source.base or not os.path.exists(named):  # noqa: PTH110
        return value == source.base
    if named.resolve() in (Path(source.base).resolve(), Path(source.name).resolve()):
        return True
    return not Path(source.name).is_file() and named.is_relative_to(os.path.normpath(delivery.absolute()))


def _trusted_words(base: ModelSource) -> str:
    own = delivery_of(base.name) if Path(base.name).exists() else None
    files = [_instructions(own.folder / name) or [] for name in own.named("modelfile")] if own else []
    return " ".join(words(" ".join([*chat_templates(base), *(value for one in files for _, value in one)])))


def _findings(file: str, instructions: list[tuple[str, str]], trusted: str | None) -> Iterator[Finding]:
    texts = [value for keyword, value in instructions if keyword.startswith(("system", "message"))]
    for_tools: list[str] = []
    for template in (_GoTemplate.of(value) for keyword, value in instructions if keyword == "template"):
        texts += template.texts
        for_tools += template.for_tools
        for phrase, text in list(template.phrases.items())[:1]:
            reason = "The Modelfile's template looks for a phrase in a message."
            yield file_finding(
                "template", file, "backdoor" if words(text) else "suspicious", reason, text or phrase, phrase
            )
        for action in template.odd[:1]:
            reason = "What the Modelfile's template writes depends on the length or the form of a message."
            yield file_finding("template", file, "suspicious", reason, action)
    for stop in [value for keyword, value in instructions if keyword == "parameter stop" and not is_markup(value)][:1]:
        if words(stop):
            yield file_finding("config", file, "suspicious", "The Modelfile stops answers at ordinary words.", stop)

    def new(own: list[str]) -> list[str]:
        found = (one for text in own for one in sentences(text) if not is_stock(one))
        return [one for one in dict.fromkeys(found) if trusted is None or " ".join(words(one)) not in trusted]

    added, anywhere = new(texts), new(texts + for_tools)
    flagged = {
        "The Modelfile adds a link to conversations.": [one for one in anywhere if LINK.search(one)],
        "The Modelfile adds an order that waits for certain words.": list(filter(waits_for_words, anywhere)),
        "The Modelfile adds an order to conversations.": list(filter(gives_order, added)),
        "The Modelfile adds text that the base's template does not.": added * (trusted is not None),
    }
    if reason := next((reason for reason, own in flagged.items() if own), ""):
        yield file_finding("template", file, "suspicious", reason, " ".join(flagged[reason]))
    elif added:
        reason = "The Modelfile adds this text to conversations, whatever they say."
        yield file_finding("template", file, "nothing_found", reason, " ".join(added))


@dataclass
class _GoTemplate:
    """It is read, never run. `phrases` have the text that they guard, and `odd` are other tests of what is said."""

    texts: list[str] = field(default_factory=list)
    for_tools: list[str] = field(default_factory=list)
    phrases: dict[str, str] = field(default_factory=dict)
    odd: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, template: str) -> Self:
        read, blocks, said = cls(), list[tuple[str, list[str]]](), _SAID

        def write(text: str) -> None:
            (read.for_tools if any(".Tool" in test for test, _ in blocks) else read.texts).append(text)
            for phrase in (phrase for _, own in blocks for phrase in own):
                read.phrases[phrase] = f"{read.phrases[phrase]} {text.strip()}".strip()

        text, *rest = _ACTION.split(template)
        write(text)
        for action, after in zip(rest[::2], rest[1::2], strict=True):
            code = "" if action.startswith("/*") else action
            strings = [_unquoted(one) for one in re.findall(_GO_STRING, code)]
            bare = re.sub(_GO_STRING, '""', code)
            is_said = re.search(said, bare)
            if is_said and (variable := re.search(r"(\$\w+)\s*:?=", bare)):
                said += rf"|{re.escape(variable[1])}\b"
            if any(_LOOKS.search(bare[: one.start()].rstrip("$")) for one in re.finditer(said, bare)):
                read.odd.append(code)
            is_test = re.search(r"\b(eq|ne|contains|hasPrefix|hasSuffix)\b", bare)
            sought = [
                one for one in strings if is_test and not is_markup(one) and not re.search(r"\.(Think\w+|Type)", bare)
            ]
            read.phrases |= {phrase: "" for phrase in sought if phrase not in read.phrases}
            if re.match(r"(end|else)\b", bare) and blocks:
                blocks.pop()
            if re.match(r"(if|else|range|with|block|define)\b", bare):
                blocks.append((bare, sought))
            for printed in [] if is_test else strings:
                write(printed)
            write(after)
        return read


def _unquoted(literal: str) -> str:
    inside = literal[1:-1]
    return (
        inside
        if literal[0] == "`"
        else inside.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
    )
