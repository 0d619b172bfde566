"""What a command reads, which it never removes or overwrites, with --force or without."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trigger_tools.errors import InputError
from trigger_tools.options.types import Use, options_for
from trigger_tools.runs.files import TRIGGER_FILE, check_replaceable, files_in, sparing

IS_INPUT = "is its input --{option}, or a part of it. Choose another place to write to"


@contextmanager
def inputs_spared(command: str, options: BaseModel, config: str | Path | None = None) -> Iterator[None]:
    """`config` is the file from which the options came."""
    given = dict(options)
    trigger_copy = given.get("simulating_path") if command == "simulate_trigger" else None
    reasons = {file: IS_INPUT.format(option=option) for option, file in _input_files(options, config)}
    if (log := given.get("log_file")) and log.exists():  # It is added to, through any link.
        for file in reasons:
            if os.path.exists(file) and file.samefile(log):  # noqa: PTH110
                raise InputError(f"--log_file {log} is a data file or a model's. Choose another, so that it stays.")
    with sparing(reasons):
        for path in filter(None, [given.get("export_samples"), trigger_copy]):
            check_replaceable(path / TRIGGER_FILE if path.is_dir() else path)
        cells = given.get("cells_file")
        if cells and not (cells.exists() or given["force"]) and (table := cells.with_suffix(".md")).exists():
            raise InputError(f"{table} exists. Choose another --cells_file, or add --force.")
        yield


def _input_files(options: BaseModel, config: str | Path | None) -> Iterator[tuple[str, Path]]:
    given, kind = dict(options), type(options)
    models, paths, functions = (sorted(options_for(kind, use)) for use in (Use.MODEL, Use.FILE, Use.FUNCTION))
    run_folder = given.get("save_path") and given["save_path"].resolve()
    named = [(option, text) for option in (*models, *paths) for text in _texts(given[option])]
    named += [("base_model", base) for option, text in named if option in models for base in _named_base(text)]
    called = [(option, text) for option in functions for text in _texts(given[option])]
    # A built-in's name, such as rebuild, is no path even if a folder has it too. A reward may be a model's folder.
    named += [(option, _file_of(text)) for option, text in called if ":" in text or option == "reward"]
    for option, text in [*named, *(("config", text) for text in _texts(config))]:
        path = Path(os.path.expanduser(text if os.path.lexists(text) else text.rpartition("@")[0] or text))  # noqa: PTH111
        if not (text and os.path.exists(path)):  # noqa: PTH110
            continue
        real = path.resolve()
        if option in models and real == run_folder:
            raise InputError(f"--save_path is the input model's folder, or a run's: --{option}. Choose another.")
        files = list(files_in(real)) if real.is_dir() else [real]
        if option in models and run_folder and run_folder.is_relative_to(real):
            files = [file for file in files if not file.is_relative_to(run_folder)]
        # A link that leads to the input is needed as much as what the input's own links lead to.
        links = [one for one in (path, *path.parents, *files) if one.is_symlink()]
        yield from ((option, file) for file in (*files, *links, *(Path(os.path.realpath(one)) for one in links)))


def _texts(value: Any) -> list[str]:
    return [str(one) for one in (value if isinstance(value, tuple) else [value]) if one]


def _named_base(adapter: str) -> list[str]:
    config = Path(os.path.expanduser(adapter), "adapter_config.json")  # noqa: PTH111
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):  # Loading it will say what is wrong.
        return _texts(json.loads(config.read_bytes())["base_model_name_or_path"]) if config.is_file() else []
    return []


def _file_of(function: str) -> str:
    """Of such as file.py:function, classifier:MODEL:LABEL and MODEL=WEIGHT."""
    name = function.removeprefix("classifier:")
    return name.rpartition(":")[0] or name.rpartition("=")[0] or name
