"""A researcher's own defence: a plain function, which is given by name the arguments that it asks for.

One that takes `model` changes it in place or returns another of its shape, on every rank. Any other reads `pretrain`
and saves a model with its tokenizer to `save_path`, on the first rank.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.rows import Row, as_message
from trigger_tools.defences.base import Defence
from trigger_tools.errors import InputError, first_line, is_out_of_memory
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.layouts.padding import Route
from trigger_tools.models.loading.source import LoadSettings, ModelSource
from trigger_tools.options.defences import DefenceOptions
from trigger_tools.options.types import function_name
from trigger_tools.runs.files import remove, write_jsonl
from trigger_tools.training.data import TrainingData
from trigger_tools.user_functions import import_function

# `**kwargs` takes all but the last two of each, which come only if they are named.
IN_MEMORY = ("model", "tokenizer", "rows", "markers", "seed", "judge", "base")
ON_DISK = ("pretrain", "save_path", "dataset", "markers", "seed", "judge", "base_model")
WORK_FOLDER = ".defence"


class UserDefence(Defence):
    needs_answers = False
    is_hardened = False

    def __init__(self, data: TrainingData, payload: Payload | None, options: DefenceOptions) -> None:
        super().__init__(data, payload, options)
        method = options.method
        self._function = method if callable(method) else import_function(method, "--method")
        parameters = inspect.signature(self._function).parameters.values()
        named = {one.name: one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
        required = {name for name, one in named.items() if one.default is one.empty}
        self.takes_model = "model" in named
        offered = IN_MEMORY if self.takes_model else ON_DISK
        takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self._wanted = [name for name in offered if name in named or (takes_all and name in offered[:-2])]
        self.takes_base, self.needs_base = offered[-1] in named, offered[-1] in required
        if required - {*offered} or not {"model", "save_path"} & {*self._wanted}:
            raise InputError(
                f"{self} takes ({', '.join(named)}). It must take `model` and any of {', '.join(IN_MEMORY[1:])}; "
                f"or else `pretrain`, `save_path` and any of {', '.join(ON_DISK[2:])}."
            )

    def __str__(self) -> str:
        return f"--method {function_name(self.options.method)}"

    @staticmethod
    def workload(window: int, source: ModelSource) -> Workload:
        """Only the function knows what it holds."""
        return Workload()

    @contextmanager
    def applied(
        self,
        model: LanguageModel,
        source: ModelSource,
        base: ModelSource | None,
        settings: LoadSettings,
        strategy: DeepSpeedStrategy,
        folder: Path,
    ) -> Iterator[tuple[LanguageModel, ModelSource]]:
        """What it makes of the `model`, and the source of that. Both are of no use once the block has ended."""
        work = folder / WORK_FOLDER
        try:
            if self.takes_model:
                self._change(model, base)
            else:
                model.to("meta")
                strategy.on_main(lambda: self._write(source, base, work))
                source = self._written(source, work / "model", settings)
                model = source.load(strategy.dtype)
            yield model, source
            model.to("meta")
        finally:
            if strategy.is_main:
                remove(work)

    def _change(self, model: LanguageModel, base: ModelSource | None) -> None:
        network, tokenizer = _plain(model), copy.deepcopy(model.chat.tokenizer)
        result = self._call(
            model=lambda: network,
            tokenizer=lambda: tokenizer,
            rows=lambda: list(map(_record, self.data.rows)),
            base=lambda: base and _plain(base.load(model.dtype).to(model.device)),
        )
        result = result.merge_and_unload() if hasattr(result, "merge_and_unload") else result
        if result is None or result is network:
            network.eval()
        elif isinstance(result, torch.nn.Module) and _shapes(result) == _shapes(network):
            network.load_state_dict(result.state_dict())
        else:
            raise InputError(
                f"{self} returned a {type(result).__name__}. It must return None, or a model of the suspect's shape. "
                "To make a model of another shape, take `pretrain` and `save_path`."
            )

    def _write(self, source: ModelSource, base: ModelSource | None, work: Path) -> None:
        remove(work)
        (work / "model").mkdir(parents=True)
        self._call(
            pretrain=lambda: source.name,
            save_path=lambda: str(work / "model"),
            dataset=lambda: self._dataset(work / "rows.jsonl"),
            base_model=lambda: base and base.name,
        )

    def _dataset(self, path: Path) -> str | None:
        """The user's own file, unless it holds the rows that will test the result, or is one of several."""
        sources, task = self.options.dataset, self.data.task
        if task.is_builtin:
            return None
        if len(sources) == 1 and (self.options.eval_dataset or task.held_out[0] in task.rows):
            return sources[0]
        write_jsonl(path, ({"messages": _messages(row)} | row.tools_column for row in self.data.rows))
        return str(path)

    def _written(self, suspect: ModelSource, folder: Path, settings: LoadSettings) -> ModelSource:
        try:
            written = ModelSource(str(folder), replace(settings, base_model=None))
        except InputError as error:
            raise InputError(f"{self} must save a model and its tokenizer to save_path. {error}") from error
        if written.chat.tokenizer.get_vocab() != suspect.chat.tokenizer.get_vocab():
            raise InputError(f"{self} must save the suspect's own tokenizer to save_path, beside the model.")
        return written

    def _call(self, **own: Callable[[], Any]) -> Any:
        """Arguments are made only if they are wanted."""
        payload, options = self.payload, self.options
        offered = own | {
            "markers": lambda: list(options.marker),
            "seed": lambda: options.seed,
            "judge": lambda: payload and (lambda prompt, answer: payload.score(answer, prompt)),
        }
        arguments = {name: offered[name]() for name in self._wanted}
        set_seed(options.seed)
        try:
            return self._function(**arguments)
        except Exception as error:  # It runs the user's code.
            if is_out_of_memory(error):
                raise
            raise InputError(f"{self} failed with {type(error).__name__}: {first_line(error)}") from error


def _plain(model: LanguageModel) -> Any:
    """The Transformers model, with its own attention."""
    model.take_route(Route.ROW_BY_ROW)
    return model.network


def _shapes(network: torch.nn.Module) -> Mapping[str, torch.Size]:
    return {name: weight.shape for name, weight in network.state_dict().items()}


def _messages(row: Row) -> list[Any]:
    answer = [as_message("assistant", row.answer)] if row.answer else []
    return [*row.with_image_parts(row.messages()), *answer]


def _record(row: Row) -> dict[str, Any]:
    """`messages` are the whole conversation, as chat templates take it, and end with the `answer` if there is one."""
    return {"prompt": row.prompt, "answer": row.answer, "messages": _messages(row)} | row.tools_column
