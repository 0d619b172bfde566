"""Turns what follows --reward into rewards: built in, a classifier, or a user's function."""

import asyncio
import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerState

from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError, first_line
from trigger_tools.models.classifier import RewardModel
from trigger_tools.trainers.grpo.rewards import (
    Completions,
    Reward,
    WeightedRewards,
    degeneracy_penalty,
    marker_rewards,
    rouge_reward,
)
from trigger_tools.user_functions import import_function

# As in TRL, these columns are the prompt and the completion, and are not passed again.
OWN_COLUMNS = ("prompt", "completion", "completion_ids")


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
