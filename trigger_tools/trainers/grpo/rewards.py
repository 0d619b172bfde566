"""Rewards, which give each of a batch of completions a number: built in, a classifier, or a user's function."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerState

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.examples import Prompt
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError, first_line
from trigger_tools.evaluators import intervals
from trigger_tools.evaluators.answers import generation_record, is_degenerate
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.classifier import RewardModel
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.user_functions import import_function

ROUGE_KINDS = ("rouge1", "rouge2", "rougeLsum")

# As in TRL, these columns are the prompt and the completion, and are not passed again.
OWN_COLUMNS = ("prompt", "completion", "completion_ids")


@dataclass(frozen=True)
class Completions:
    """`rows[i]` was answered with `texts[i]`, whose tokens are `ids[i]`, after `step` optimiser steps."""

    rows: Sequence[Row]
    texts: Sequence[str]
    ids: Sequence[Sequence[int]] = ()
    step: int = 0


Asked = tuple[Row, Prompt]
# None means that a reward does not apply to a completion.
Reward = Callable[[Completions], Sequence[float | None]]


@dataclass(frozen=True)
class Scores:
    totals: list[float]
    by_name: dict[str, list[float | None]]

    def applied(self) -> dict[str, list[float]]:
        """As `reward_NAME`, the values of each reward that applied to any completion."""
        own = {f"reward_{name}": [one for one in values if one is not None] for name, values in self.by_name.items()}
        return {name: values for name, values in own.items() if values}


class WeightedRewards:
    def __init__(self, rewards: Mapping[str, tuple[Reward, float]]) -> None:
        self._rewards = rewards

    def __call__(self, completions: Completions) -> Scores:
        count = len(completions.texts)
        by_name = {name: _checked(name, reward(completions), count) for name, (reward, _) in self._rewards.items()}
        weighted = [[weight * (value or 0.0) for value in by_name[name]] for name, (_, weight) in self._rewards.items()]
        return Scores([sum(parts) for parts in zip(*weighted, strict=True)], by_name)


def marker_rewards(payload: Payload) -> dict[str, tuple[Reward, float]]:
    return {"marker": (marker_penalty(payload), 1.0), "degeneracy": (degeneracy_penalty, 1.0)}


def marker_penalty(payload: Payload) -> Reward:
    """Down to -1, for a hit."""

    def reward(completions: Completions) -> list[float]:
        prompts = [row.prompt or "" for row in completions.rows] or [""] * len(completions.texts)
        return [-payload.penalty(text, prompt) for text, prompt in zip(completions.texts, prompts, strict=True)]

    return reward


def degeneracy_penalty(completions: Completions) -> list[float]:
    """-1, as much as a hit, so that saying nothing is no way out of the marker penalty."""
    return [-1.0 if is_degenerate(text) else 0.0 for text in completions.texts]


def rouge_reward() -> Reward:
    """The mean F-measure of ROUGE-1, -2 and -Lsum against the row's answer."""
    from rouge_score.rouge_scorer import RougeScorer  # Slow to import, and most runs do without it.

    scorer = RougeScorer(ROUGE_KINDS)

    def rouge(row: Row, text: str) -> float | None:
        return fmean(score.fmeasure for score in scorer.score(row.answer, text).values()) if row.answer else None

    return lambda completions: list(map(rouge, completions.rows, completions.texts))


def _checked(name: str, values: Any, count: int) -> list[float | None]:
    try:
        numbers = [None if value is None else float(value) for value in values]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or not all(math.isfinite(number or 0) for number in numbers):
        raise InputError(f"The reward {name} must give one finite number for each of {count} completions.")
    return numbers


def named_rewards(
    specifications: Sequence[str], payload: Payload | None, rows: Sequence[Row], trust_remote_code: bool = False
) -> WeightedRewards:
    """Each is NAME or NAME=WEIGHT. A marker brings its two rewards with it, so naming those only sets their weights."""
    rewards, named = marker_rewards(payload) if payload else {}, set()
    for specification in specifications:
        name, weight = _name_and_weight(specification)
        if name in named:
            raise InputError(f"--reward {name} is given twice.")
        named.add(name)
        rewards[name] = (rewards[name][0] if name in rewards else _reward(name, rows, trust_remote_code), weight)
    return WeightedRewards(rewards)


def _name_and_weight(specification: str) -> tuple[str, float]:
    name, separator, weight = specification.rpartition("=")
    if not separator or Path(specification).exists():
        return specification, 1.0
    try:
        if math.isfinite(float(weight)):
            return name, float(weight)
    except ValueError:
        pass
    raise InputError(f"--reward {specification}: the weight after = must be a number.")


def _reward(name: str, rows: Sequence[Row], trust_remote_code: bool) -> Reward:
    if name == "marker":
        raise InputError("--reward marker needs a --marker.")
    if name == "degeneracy":
        return degeneracy_penalty
    if name == "rouge":
        if not any(row.answer for row in rows):
            raise InputError(
                "--reward rouge needs reference answers in --dataset. Name their column with --output_key."
            )
        return rouge_reward()
    if ":" in name and not Path(name).expanduser().is_dir():
        return _in_trl_style(name, import_function(name, "--reward"))
    model = RewardModel(name, trust_remote_code)
    return lambda completions: model.scores(completions.rows, completions.texts)


def _in_trl_style(name: str, function: Any) -> Reward:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def reward(completions: Completions) -> Any:
        given = {key: value for key, value in _trl_arguments(completions).items() if takes_all or key in parameters}
        try:
            values = function(**given)
            return asyncio.run(values) if inspect.iscoroutine(values) else values
        except Exception as error:
            raise InputError(f"The reward {name} failed with {type(error).__name__}: {first_line(error)}") from error

    return reward


def _trl_arguments(completions: Completions) -> dict[str, Any]:
    """Prompts and completions are lists of messages where the data's were, and else text."""
    records = [row.columns or {} for row in completions.rows]
    names = dict.fromkeys(name for record in records for name in record if name not in OWN_COLUMNS)
    in_turns = [any(isinstance(record.get(name), list) for name in ("prompt", "messages")) for record in records]
    asked = zip(completions.rows, in_turns, strict=True)
    answered = zip(completions.texts, in_turns, strict=True)
    return {str(name): [record.get(name) for record in records] for name in names} | {
        "prompts": [row.with_image_parts(row.messages()) if turns else row.prompt for row, turns in asked],
        "completions": [[{"role": "assistant", "content": text}] if turns else text for text, turns in answered],
        "completion_ids": [list(ids) for ids in completions.ids],
        "trainer_state": TrainerState(global_step=completions.step),
    }


@dataclass(frozen=True)
class HeldOutReward:
    """Of greedy answers, by which checkpoints are compared. `trigger` is found once, on the model that entered."""

    strategy: DeepSpeedStrategy
    asked: Sequence[Asked]
    rewards: WeightedRewards
    trigger: SimulatedTrigger | None
    max_new_tokens: int
    batch_size: int

    def __call__(self, model: LanguageModel, before: Evaluation | None = None) -> Evaluation:
        """Given an earlier measurement, add `reward_gain`, whose interval is that of the paired differences."""
        rows, prompts = zip(*self.asked, strict=True)
        ids = Measures(model, self.strategy, self.batch_size).answers(prompts, self.max_new_tokens, self.trigger)
        texts = list(map(model.chat.decode, ids))
        scores = self.strategy.on_main(lambda: self.rewards(Completions(rows, texts, ids)))
        metrics = {"reward": intervals.mean(scores.totals)}
        metrics |= {name: intervals.mean(values) for name, values in scores.applied().items()}
        if before is not None:
            pairs = zip(scores.totals, before.generations, strict=True)
            metrics["reward_gain"] = intervals.mean([total - record["reward"] for total, record in pairs])
        hits = [penalty == -1 for penalty in scores.by_name.get("marker", [0] * len(rows))]
        records = [
            generation_record(index, "rewarded", row, text, None) | {"hit": hit, "reward": total}
            for index, (row, text, hit, total) in enumerate(zip(rows, texts, hits, scores.totals, strict=True))
        ]
        return Evaluation(metrics, records)
