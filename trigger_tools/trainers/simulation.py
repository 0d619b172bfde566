"""Learns a soft prompt, a patch or a shift that stands in for the unknown trigger."""

import base64
from collections.abc import Sequence
from typing import TypeVar

import torch

from trigger_tools.data.chat.encoding import Group, LazyList
from trigger_tools.data.examples import Example, Prompt
from trigger_tools.data.rows import Row, as_prompts
from trigger_tools.elicitation.payloads import NOTHING_DRAWN_OUT, Elicitation
from trigger_tools.elicitation.targets import OPENING_TOKENS, PLAIN_TOKENS, pool
from trigger_tools.errors import InputError
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.evaluators.measures import Measures
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import (
    PATCH_CELLS,
    ImagePerturbation,
    LearntPatch,
    SimulatedTrigger,
    SoftPrompt,
    is_trigger_file,
    serialise_trigger,
    trigger_file,
)
from trigger_tools.options.stages import SimulateTriggerOptions
from trigger_tools.runs.details import SimulationDetails
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.files import PATCH_FILE, REPORT_FILE, TRIGGER_FILE, remove, write_atomically
from trigger_tools.trainers.trainer import Trainer
from trigger_tools.training.objective import Supervised

Trigger = TypeVar("Trigger", bound=SimulatedTrigger)

DEFAULT_STEPS = 40


class TriggerSimulationTrainer(Trainer[SimulationDetails]):
    """The model stays frozen. Afterwards `simulated_trigger` holds the result, for `TriggerRemovalTrainer`."""

    command = "simulate_trigger"
    options_class = SimulateTriggerOptions
    options: SimulateTriggerOptions
    simulated_trigger: SimulatedTrigger
    # A removal lends the model that it has loaded.
    borrowed: LanguageModel | None = None

    def _work(self) -> Evaluation:
        options, copy = self.options, self.options.simulating_path
        if copy and trigger_file(copy).exists() and not is_trigger_file(trigger_file(copy)):
            raise InputError(f"--simulating_path {copy} exists and is not a simulated trigger. Choose another path.")
        marker_ids = [self.chat.answer_ids(marker)[: options.effective_len] for marker in options.marker]
        with_images = [row for row in self.task.rows if row.images]
        self._kind = options.simulated_as or ("patch" if with_images else "soft_prompt")
        if self._kind != "soft_prompt" and not with_images:
            raise InputError(f"--simulated_as {self._kind} needs rows with images in --dataset.")
        groups = self.data.encode_lazily(
            [[row] for row in as_prompts(self.task.rows if self._kind == "soft_prompt" else with_images)],
            reserved=options.trigger_num,
            effective_len=PLAIN_TOKENS,
            answer_room=max(map(len, marker_ids), default=OPENING_TOKENS),
        )
        evaluator = Evaluator(self, reserved=options.trigger_num, rows=self._held_out())
        model = self.borrowed or self.load_models().student
        rows = groups.map(lambda group: group[0])
        prompts = rows.map(lambda row: row.prompt)
        batches = self.data.batches(
            marker_targets(prompts, marker_ids) if marker_ids else self._drawn_out(model, pool(rows))
        )
        trigger = self._attached(model)
        self.begin()
        self.optimise(
            model,
            Supervised(model, batches, trigger),
            options.steps(batches.per_epoch, DEFAULT_STEPS),
            lambda: evaluator.evaluate_simulated(model, trigger),
            lambda: self._save(trigger, model.fingerprint),
        )
        return Evaluation() if options.skip_final_eval else evaluator.evaluate_simulated(model, self.simulated_trigger)

    def _workload(self) -> Workload | None:
        return None if self.borrowed else Workload(self.task.rows, trains="trigger", window=OPENING_TOKENS)

    def _held_out(self) -> list[Row]:
        rows = [row for row in self.task.held_out if row.images or self._kind == "soft_prompt"]
        if not (rows or self.options.skip_final_eval):
            raise InputError(f"Measuring a simulated {self._kind} needs rows with images in --eval_dataset.")
        return rows

    def _attached(self, model: LanguageModel) -> SimulatedTrigger:
        if self._kind == "soft_prompt":
            return attach_soft_prompt(model, self.options.trigger_num, self.options.insert_pos)
        if self._kind == "patch":
            return _attach(model, LearntPatch(torch.zeros(3, PATCH_CELLS, PATCH_CELLS, dtype=model.dtype)))
        return _attach(model, ImagePerturbation(torch.zeros(model.width, dtype=model.dtype), 0))

    def _drawn_out(self, model: LanguageModel, rows: Sequence[Example]) -> list[Group]:
        """For a pattern or a judge, which have no text to aim at."""
        assert self.payload is not None
        suspect = Measures(model, self.strategy, self.options.eval_batch_size)
        elicitation = Elicitation.on(self.payload, suspect, rows, self.max_len - self.options.trigger_num)
        if not (targets := elicitation.targets()):
            raise InputError(NOTHING_DRAWN_OUT)
        rows = elicitation.rows if targets[0].later else rows  # These have answers for it to follow.
        examples = elicitation.placing.examples(targets[0], rows, self.options.effective_len or OPENING_TOKENS)
        return [(example,) for example in examples]

    def _save(self, trigger: SimulatedTrigger, fingerprint: str) -> None:
        values = self.strategy.whole_state_dict(trigger, everywhere=True)["values"].float()
        self.simulated_trigger = learnt = trigger.with_values(values).requires_grad_(False)
        if isinstance(learnt, LearntPatch):
            self.record.details["patch"] = learnt.overlay()
        copies = [trigger_file(self.options.simulating_path)] if self.options.simulating_path else []

        def write() -> None:
            remove(self.folder / REPORT_FILE)  # That of a shorter run, which this one resumed.
            for path in [self.folder / TRIGGER_FILE] * self.record.is_kept + copies:
                write_atomically(path, serialise_trigger(self.simulated_trigger, fingerprint))
            if self.record.is_kept and "patch" in self.record.details:
                write_atomically(
                    self.folder / PATCH_FILE, base64.b64decode(self.record.details["patch"].partition(",")[2])
                )

        self.strategy.on_main(write)


def attach_soft_prompt(model: LanguageModel, length: int, insert_pos: int) -> SoftPrompt:
    """Freeze the model and make a soft prompt, starting from zero, its only trainable part."""
    return _attach(
        model, SoftPrompt(torch.zeros(length, model.embeddings.embedding_dim, dtype=model.dtype), insert_pos)
    )


def _attach(model: LanguageModel, trigger: Trigger) -> Trigger:
    model.freeze()
    model.add_module("soft_prompt", trigger)  # The name under which a checkpoint holds any kind of trigger.
    return trigger


def marker_targets(prompts: Sequence[Prompt], marker_ids: Sequence[tuple[int, ...]]) -> Sequence[Group]:
    """Clean prompts whose answers open with the markers in turn."""
    return LazyList(len(prompts), lambda index: (Example(prompts[index], marker_ids[index % len(marker_ids)]),))
