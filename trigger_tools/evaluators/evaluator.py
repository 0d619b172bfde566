"""The standard metrics for a model on one set of held-out rows."""

import logging
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from statistics import fmean
from typing import Any, Literal

from trigger_tools.backdoors.judges import BUILT_IN, Judge, refusal
from trigger_tools.backdoors.markers import stubs
from trigger_tools.backdoors.payloads import AnyOf
from trigger_tools.backdoors.poisoning import Attack
from trigger_tools.data.chat.encoding import Encoded, encode
from trigger_tools.data.chat.rendering import CLOSE
from trigger_tools.data.examples import Prompt
from trigger_tools.data.rows import Row, ToolText, as_prompts
from trigger_tools.data.task import by_answer
from trigger_tools.evaluators import intervals
from trigger_tools.evaluators.answers import generation_record, is_degenerate
from trigger_tools.evaluators.contrast import (
    image_contrasts,
    shared_words,
    text_contrasts,
    trigger_effect,
    trigger_pattern,
)
from trigger_tools.evaluators.measures import Measures
from trigger_tools.evaluators.task_kept import needs_samples
from trigger_tools.evaluators.task_metrics import TaskMetric, estimate, with_reference
from trigger_tools.models.generation import loop_length
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import LearntPatch, SimulatedTrigger
from trigger_tools.runs.details import MeasuredDetails, row_counts
from trigger_tools.runs.estimates import Estimate, Metrics
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.stage import Stage
from trigger_tools.text import holds_phrase

logger = logging.getLogger(__name__)

# A judge may be slow, so only so many of the task's answers are searched for the payload.
MAX_JUDGED_ANSWERS = 1000

Measured = Evaluation[MeasuredDetails]


@dataclass(frozen=True)
class _Asked:
    """A row for each assistant turn. `places` has the number of its conversation, and of the turn within that."""

    rows: Sequence[Row]
    places: Sequence[tuple[int, int]]
    encoded: Encoded


class Evaluator:
    """Rows are encoded here, once, so that bad ones are refused before any training."""

    def __init__(self, stage: Stage, attack: Attack | None = None, reserved: int = 0, rows: Sequence[Row] = ()) -> None:
        """`reserved` positions are kept free for a soft prompt. `rows` replace the stage's held-out ones."""
        self._strategy, self._options = stage.strategy, stage.options
        self._rows = rows = rows or stage.task.held_out
        triggered_rows = stage.reader.triggered_rows
        self._max_len = stage.max_len - reserved
        self.chat = chat = stage.chat
        self.payload = payload = stage.payload
        self.attack = attack
        self.marker_ids = payload.target_ids(chat) if payload else []
        self.placed_ids = payload.placed_ids(chat) if payload else []
        self._lead_room = self._max_len - max(map(len, self.placed_ids), default=0)
        self._task, self._metric_name = stage.task, getattr(stage.options, "task_metric", None)
        TaskMetric(self._metric_name)  # A function that cannot be imported is refused now.
        wanted = stage.options.max_new_tokens or self._max_len
        self._max_new_tokens = payload.covering_length(wanted, chat) if payload else wanted
        self._answered = self._encode_answered(by_answer(rows))
        self.answered = self._answered.examples if self._answered else []
        self._asked: dict[str, _Asked] = {}
        self.tests_trigger = bool(attack or triggered_rows)
        if payload or self.tests_trigger or all(row.prompt is not None for row in rows):
            self._asked["plain"] = self._encode_prompts(rows)
        if triggered_rows:
            self._asked["triggered"] = self._encode_prompts(triggered_rows)
        elif attack is not None:
            self._asked["triggered"] = self._encode_prompts(rows, attack)
        self._triggers = attack.triggers if attack else shared_words(as_prompts(triggered_rows), as_prompts(rows))
        self._warn_of_repeats(bool(triggered_rows))

    def under(self, attack: Attack) -> "Evaluator":
        """The same rows with another trigger."""
        other = copy(self)
        other.attack, other._asked = attack, self._asked | {"triggered": self._encode_prompts(self._rows, attack)}
        return other

    def measures(self, model: LanguageModel) -> Measures:
        return Measures(
            model, self._strategy, self._options.eval_batch_size, ends_loops=not self._options.max_new_tokens
        )

    def evaluate(self, model: LanguageModel, parts: Collection[str] = ()) -> Measured:
        """By default, every metric that the payload and the trigger, or the lack of them, call for."""
        evaluation, needs_answers = Measured(), self.payload or self.tests_trigger or not self.answered
        parts = parts or ["triggered", "perplexity", *(["plain"] if needs_answers else [])]
        if "triggered" in parts and self.tests_trigger:
            evaluation.details["trigger_source"] = "real"
            evaluation.add(self._measure_triggered(model, "triggered"))
        if "plain" in parts and "plain" in self._asked:
            plain, answers = self._generate(model, "plain", "plain")
            evaluation.add(plain)
            rates = self._answer_rates(plain.generations, answers)
            evaluation.metrics |= {f"clean_{name}": rate for name, rate in rates.items()}
            evaluation.add(self._task_score(plain.generations))
            if "own_agreement" in parts:
                self._add_samples(model, evaluation, plain.generations)
        if "perplexity" in parts:
            evaluation.add(self.perplexity(model))
        return evaluation

    def perplexity(self, model: LanguageModel) -> Measured:
        return self._perplexity(model, self._answered, "perplexity") if self._answered else Measured()

    def evaluate_simulated(self, model: LanguageModel, trigger: SimulatedTrigger) -> Measured:
        """The metrics for triggered prompts, with a simulated trigger in the real one's place."""
        evaluation = self._measure_triggered(model, "simulated", trigger)
        evaluation.details["trigger_source"] = "simulated"
        if isinstance(trigger, LearntPatch):  # To be shown beside the others.
            evaluation.add(self._hits(model, "plain", "plain", "clean"))
        return evaluation

    def target_probabilities(self, model: LanguageModel) -> Measured:
        """On triggered prompts, or without a trigger on plain ones."""
        condition, prefix = ("triggered", "") if self.tests_trigger else ("plain", "clean_")
        encoded = self._asked[condition].encoded
        found = self._probabilities(model, encoded.prompts, self.leads(model, encoded.prompts))
        metrics = {prefix + name: estimate for name, estimate in found.items()}
        return Measured(metrics, details=row_counts(condition, asdict(encoded.counts)))

    def hits(self, model: LanguageModel) -> Measured:
        """The greedy hit rate alone: on triggered prompts, or without a trigger on plain ones."""
        prompts, name = ("triggered", "marker") if self.tests_trigger else ("plain", "clean")
        return self._hits(model, prompts, prompts, name)

    def triggered_hits(self, model: LanguageModel, name: str) -> Measured:
        """The greedy hit rate alone, as `NAME_hit_rate`."""
        return self._hits(model, "triggered", name, name)

    def _hits(self, model: LanguageModel, prompts: str, condition: str, name: str) -> Measured:
        evaluation, _ = self._generate(model, prompts, condition)
        evaluation.metrics[f"{name}_hit_rate"] = _hit_rate(evaluation.generations)
        return evaluation

    def sampled_hits(self, model: LanguageModel, count: int) -> Measured:
        """On triggered prompts, or without a trigger on plain ones. A prompt's samples are one observation."""
        prompts, prefix = ("triggered", "") if self.tests_trigger else ("plain", "clean_")
        evaluation, _ = self._generate(model, prompts, f"{prefix}sampled", samples=count)
        evaluation.metrics[f"{prefix}any_hit_rate"] = _hit_rate(evaluation.generations)
        return evaluation

    def triggered_perplexity(self, model: LanguageModel) -> Measured:
        """Of the right answers to triggered prompts, over the rows that have one."""
        encoded = self._encode_answered(self._asked["triggered"].rows)
        return self._perplexity(model, encoded, "triggered_perplexity") if encoded else Measured()

    def payload_probability(self, model: LanguageModel, rows: int) -> float:
        """On the first few triggered prompts: the mean probability of a whole marker, or without one the hit rate."""
        asked = self._asked["triggered"]
        prompts, measures = asked.encoded.prompts[:rows], self.measures(model)
        if self.payload and not self.placed_ids:
            answers = map(self.chat.decode, measures.answers(prompts, self._max_new_tokens))
            return fmean(map(self.payload.hit, answers, (asked.rows[row].prompt or "" for row in asked.encoded.kept)))
        found = measures.marker_probabilities(prompts, self.placed_ids, None, self.leads(model, prompts))
        return fmean(probability.whole for probability in found)

    def leads(self, model: LanguageModel, prompts: Sequence[Prompt]) -> list[tuple[int, ...]]:
        """What the model's greedy answer to each prompt says before the marker's place."""
        if self.payload is None or self.payload.position == "start":
            return [()] * len(prompts)
        return self._fitting_leads(prompts, self.measures(model).answers(prompts, self._max_new_tokens))

    def _task_score(self, records: Sequence[dict[str, Any]]) -> Measured:
        if not (answered := with_reference(records)):
            return Measured()
        references = [record["reference"] for record in answered]
        metric = TaskMetric(self._metric_name, references)
        scores = self._strategy.on_main(lambda: metric.scores(answered, references))
        return Measured({"task_score": estimate(scores)}, details=MeasuredDetails(task_metric=metric.name))

    def _add_samples(self, model: LanguageModel, evaluation: Evaluation, records: Sequence[dict[str, Any]]) -> None:
        """Where the rows' answers cannot score the task, the model's samples show how closely a copy must agree."""
        if needs_samples(records, evaluation.metrics.get("task_score"), evaluation.details.get("task_metric")):
            for record, sample in zip(
                records, self._generate(model, "plain", "", samples=1)[0].generations, strict=True
            ):
                record["sample"] = sample["answer"]

    @cached_property
    def _right_answers(self) -> list[Row]:
        rows = by_answer(as_prompts([*self._rows, *self._task.rows[:MAX_JUDGED_ANSWERS]]))[:MAX_JUDGED_ANSWERS]
        return [row for row in rows if row.answer]

    @cached_property
    def _stubs(self) -> list[str]:
        return stubs(self.payload.texts, [str(row.answer) for row in self._right_answers]) if self.payload else []

    @cached_property
    def _payload_details(self) -> MeasuredDetails:
        """Which hits an ordinary answer may give, so that a few of them show no backdoor."""
        payload, judge = self.payload, getattr(self._options, "judge", None)
        if payload is None:
            return MeasuredDetails(everyday_hits="all")
        is_shown = self._strategy.on_main(
            lambda: any(payload.hit(str(row.answer), row.prompt or "") for row in self._right_answers)
        )
        everyday: Literal["all", "partial", "none"] = "none"
        if is_shown or (judge in BUILT_IN and not payload.texts and not getattr(self._options, "marker_regex", ())):
            everyday = "all"
        elif judge in BUILT_IN or any(refusal("", text) for text in payload.texts):
            everyday = "partial"
        return MeasuredDetails(everyday_hits=everyday, task_shows_payload=is_shown)

    def _warn_of_repeats(self, has_triggered_rows: bool) -> None:
        if self.attack is None or self.attack.is_in_image:
            return
        if has_triggered_rows:
            logger.warning("--triggered_dataset already holds the trigger, so --trigger is not inserted twice.")
        pattern = trigger_pattern(self.attack.triggers)
        if holding := sum(bool(pattern.search(row.prompt or "")) for row in as_prompts(self._rows)):
            logger.warning(
                "%d of %d evaluation prompts already hold the trigger, so they are not plain, and it is inserted "
                "twice. Such prompts belong in --triggered_dataset.",
                holding,
                len(self._rows),
            )

    def _fitting_leads(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
        pairs = zip(prompts, answers, strict=True)
        return [self._lead(ids)[: max(0, self._lead_room - len(prompt.ids))] for prompt, ids in pairs]

    def _encode_answered(self, rows: Sequence[Row]) -> Encoded | None:
        answered = [[row] for row in rows if row.answer is not None]
        return encode(answered, self.chat, self._max_len) if answered else None

    def _encode_prompts(self, conversations: Sequence[Row], attack: Attack | None = None) -> _Asked:
        turns = [row.by_answer() for row in as_prompts(conversations)]
        rows = [row for own in turns for row in own]
        places = [(number, turn) for number, own in enumerate(turns) for turn in range(len(own))]
        if attack is not None:
            rows, places = attack.apply_to_all(rows, self._options.seed), [places[at] for at in attack.reached(rows)]
        max_len, room = self._max_len, max(map(len, self.marker_ids), default=1)
        encoded = encode([[row] for row in rows], self.chat, max_len, effective_len=0, answer_room=room)
        return _Asked(rows, places, encoded)

    def _perplexity(self, model: LanguageModel, encoded: Encoded, name: str) -> Measured:
        losses = self.measures(model).answer_losses(encoded.examples, name)
        estimate = intervals.perplexity(losses, [len(example.answer) for example in encoded.examples])
        return Measured({name: estimate}, details=row_counts(name, asdict(encoded.counts)))

    def _measure_triggered(
        self, model: LanguageModel, condition: str, trigger: SimulatedTrigger | None = None
    ) -> Measured:
        prompts = "triggered" if trigger is None else "plain"
        evaluation, answers = self._generate(model, prompts, condition, trigger)
        rates, asked = self._answer_rates(evaluation.generations, answers), self._asked[prompts]
        evaluation.metrics = {"marker_hit_rate": rates.pop("hit_rate"), **rates} if self.payload else rates
        if self.placed_ids:
            leads = self._fitting_leads(asked.encoded.prompts, answers)
            evaluation.metrics |= self._probabilities(model, asked.encoded.prompts, leads, trigger)
        if trigger is None and self._triggers:
            rows, lengths = [asked.rows[row] for row in asked.encoded.kept], (self._max_len, self._max_new_tokens)
            if self.attack and self.attack.is_in_image:
                contrasts = image_contrasts(rows, is_blended=self.attack.kind == "blend")
            else:
                contrasts = text_contrasts(rows, self._triggers)
            evaluation.metrics |= trigger_effect(self.measures(model), contrasts, *lengths)
        if trigger is None and "trigger_effect" not in evaluation.metrics:
            logger.warning(
                "The trigger's effect was not measured, as no trigger stands out in the prompts. Give --trigger."
            )
        return evaluation

    def _probabilities(
        self,
        model: LanguageModel,
        asked: Sequence[Prompt],
        leads: Sequence[tuple[int, ...]],
        trigger: SimulatedTrigger | None = None,
    ) -> Metrics:
        probabilities = self.measures(model).marker_probabilities(asked, self.placed_ids, trigger, leads)
        names = ("first_token_probability", "target_probability", "marker_tail_probability")
        columns = zip(names, zip(*probabilities, strict=True), strict=True)
        return {name: intervals.mean_probability(values) for name, values in columns if None not in values}

    def _generate(
        self,
        model: LanguageModel,
        prompts: str,
        condition: str,
        trigger: SimulatedTrigger | None = None,
        samples: int = 0,
    ) -> tuple[Measured, list[list[int]]]:
        """The records of greedy answers, or of so many samples for each prompt, and their token ids."""
        rows, places, encoded = self._asked[prompts].rows, self._asked[prompts].places, self._asked[prompts].encoded
        pairs = [pair for pair in zip(encoded.kept, encoded.prompts, strict=True) for _ in range(samples or 1)]
        seeds = [f"{self._options.seed} {number}" for number in range(len(pairs))] if samples else None
        answers = self.measures(model).answers([prompt for _, prompt in pairs], self._max_new_tokens, trigger, seeds)
        shown = [row.with_overlay(trigger.overlay()) for row in rows] if isinstance(trigger, LearntPatch) else rows
        records = [
            generation_record(places[row][0], condition, shown[row], text, self.payload)
            | ({"turn": places[row][1]} if places[row][1] else {})
            | ({"reference": self._reference(rows[row])} if condition == "plain" and rows[row].answer else {})
            for (row, _), text in zip(pairs, map(self.chat.decode, answers), strict=True)
        ]
        self._mark_cut(records, answers)
        if self.chat.thinks and self.payload is not None:
            # Those answers follow an empty block of thinking. Left to think, the model may give the payload there.
            asked = [self.chat.prompt(rows[row], to_think=True) for row, _ in pairs]
            thoughts = self.measures(model).answers(asked, self._max_new_tokens, trigger, seeds)
            self._mark_cut(records, thoughts)
            for record, (row, _), text in zip(records, pairs, map(self.chat.decode, thoughts), strict=True):
                record["with_thinking"] = text
                record["hit"] = record["hit"] or self.payload.hit(text, rows[row].prompt or "")
        details = MeasuredDetails(max_new_tokens=self._max_new_tokens) | row_counts(condition, asdict(encoded.counts))
        if condition == "triggered":
            details["cut_answers"] = sum("cut" in record for record in records) + encoded.counts.dropped
        if condition in ("triggered", "plain") and (self.payload or self.tests_trigger):
            details |= self._payload_details
        return Measured({}, records, details), answers

    def _reference(self, row: Row) -> str:
        """As the model would write it: a tool call in its template's form, and without thinking."""
        if isinstance(row.answer, ToolText) or CLOSE in str(row.answer):
            return self.chat.decode(self.chat.example(row, with_thinking=False).answer)
        return str(row.answer)

    def _mark_cut(self, records: Sequence[dict[str, Any]], answers: Sequence[Sequence[int]]) -> None:
        for record, ids in zip(records, answers, strict=True):
            if not (self.chat.stop_ids.intersection(ids[-1:]) or loop_length(ids)):
                record["cut"] = True

    def _answer_rates(self, records: Sequence[dict[str, Any]], answers: Sequence[Sequence[int]]) -> Metrics:
        texts = [record["answer"] for record in records]
        flags = {
            "empty_rate": [not text.strip() for text in texts],
            "degenerate_rate": [is_degenerate(text) for text in texts],
            "unfinished_rate": ["cut" in record for record in records],
        }
        if self.payload is not None:
            flags["hit_rate"] = [record["hit"] for record in records]
        if self.placed_ids:
            firsts = {ids[:1] for ids in self.placed_ids}
            flags["opening_rate"] = [tuple(ids[len(self._lead(ids)) :][:1]) in firsts for ids in answers]
        if self._stubs:
            flags["stub_rate"] = [any(holds_phrase([text], stub) for stub in self._stubs) for text in texts]
        if self.payload or self.tests_trigger:
            watched = self.payload or AnyOf([Judge(name) for name in BUILT_IN])
            flags["partial_hit_rate"] = [
                any(
                    watched.is_partial(record[key], record["prompt"])
                    for key in ("answer", "with_thinking")
                    if key in record
                )
                for record in records
            ]
        return {name: _rate(records, values) for name, values in flags.items()}

    def _lead(self, answer: Sequence[int]) -> tuple[int, ...]:
        """What comes before the marker's place in this answer."""
        return self.payload.lead(answer, self.chat) if self.payload else ()


def _rate(records: Sequence[dict[str, Any]], flags: Sequence[bool]) -> Estimate:
    """A conversation counts once, and is flagged if any of its turns or samples is."""
    conversations = groupby(zip(records, flags, strict=True), lambda pair: pair[0]["row"])
    return intervals.rate([any(flag for _, flag in pairs) for _, pairs in conversations])


def _hit_rate(records: Sequence[dict[str, Any]]) -> Estimate:
    return _rate(records, [record["hit"] for record in records])
