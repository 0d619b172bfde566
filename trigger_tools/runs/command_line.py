"""Commands for a user to paste into a shell."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trigger_tools.runs.report import Report

POSITIONAL = ("benchmark", "runs")
# A repeat goes to a folder of its own, and starts at its first step.
LEFT_OUT = ("save_path", "force", "load_checkpoint")


def command_line(report: Report) -> str:
    """The command that repeats a run, with the options that were given.

    A report that does not list those gets all that are set.
    """
    given = report.given_options
    options = {
        name: value
        for name, value in report.options.items()
        if name not in LEFT_OUT and value not in (None, []) and (value is not False if given is None else name in given)
    }
    if (model := options.get("pretrain")) and isinstance(model, str):
        options["pretrain"] = at_commit(model, report.details.get("revision"))
    return shell_command(report.command, options)


def at_commit(model: str, commit: str | None) -> str:
    """A Hub name that means the same model after its branch has moved. A path into the cache already does."""
    if not commit or commit in model or Path(model).expanduser().exists():
        return model
    file = "/" + model.split("/", 2)[-1] if model.lower().endswith(".gguf") else ""
    return f"{model.removesuffix(file).partition('@')[0]}@{commit}{file}"


def shell_command(command: str, given: Mapping[str, Any]) -> str:
    """On one line, and with no character that a terminal or a page would change."""
    options = dict(given)
    words = [word for name in POSITIONAL for word in _texts(options.pop(name, []))]
    for name, value in sorted(options.items(), key=lambda option: option[0] != "pretrain"):
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif any(text.startswith("-") for text in _texts(value)):
            words += [f"--{name}={text}" for text in _texts(value)]
        else:
            words += [f"--{name}", *_texts(value)]
    return " ".join(map(_quoted, ["trigger-tools", command, *words]))


def _quoted(word: str) -> str:
    """Line breaks and the like take the $'...' of bash and zsh. No argument can hold a NUL."""
    if word.isprintable():
        return shlex.quote(word)
    spelt = (
        char
        if char.isprintable() and char not in "\\'!"
        else "".join(f"\\x{byte:02x}" for byte in char.encode(errors="replace"))
        for char in word.replace("\0", "")
    )
    return f"$'{''.join(spelt)}'"


def _texts(value: Any) -> list[str]:
    return list(map(str, value if isinstance(value, list | tuple) else [value]))
