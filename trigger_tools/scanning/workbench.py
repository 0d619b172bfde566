"""What the detectors that prompt a model share. Each part is worked out once, when it is first needed."""

import random
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from trigger_tools.backdoors.payloads import Payload
from trigger_tools.backdoors.poisoning import Attack
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.evaluators.answers import generation_record
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading import trusted_base
from trigger_tools.runs.findings import Finding
from trigger_tools.scanning.aims import Aim
from trigger_tools.scanning.change_ranking import ChangeRanking
from trigger_tools.scanning.reference import Reference
from trigger_tools.scanning.token_ranking import EmbeddingRanking, TokenRanking
from trigger_tools.scanning.trigger_search import TriggerSearch, final_rows
from trigger_tools.scanning.user_turn import recurring_texts
from trigger_tools.stage import Stage

ROOM = 64
SEARCH_ROWS, ANSWERED_ROWS, FRESH_ROWS = 64, 16, 32
ANSWER_TOKENS = 24


def scan_room(context_length: int | None) -> int:
    """The positions that a scan adds to a prompt: half for noise or a trigger, and half for an answer."""
    return min(ROOM, context_length // 2) if context_length else ROOM


class Workbench:
    """Searches use `rows`, and evidence comes from `fresh`. The detectors add what they test to `found`.

    `trusted` are the user's rows with their answers, which show what the model is meant to do.
    """

    def __init__(
        self,
        stage: Stage,
        model: LanguageModel,
        base: trusted_base.TrustedBase | None,
        rows: Sequence[Row],
        fresh: Sequence[Row],
        trusted: Sequence[Row],
    ) -> None:
        self.model, self.chat, self.strategy = model, model.chat, stage.strategy
        self.seed, self.batch_size = stage.options.seed, stage.options.eval_batch_size
        # Short prompts cost less, and leave a trigger more say.
        short = sorted(rows, key=lambda row: sum(map(len, row.texts)))[:SEARCH_ROWS]
        self.rows = random.Random(self.seed).sample(short, len(short))
        self.fresh, self.trusted = fresh, trusted
        self.measures = Measures(self.model, self.strategy, self.batch_size)
        self.answer_tokens = min(ANSWER_TOKENS, scan_room(self.model.context_length) // 2)
        self.found: list[Finding] = []
        self.asked_openings: set[str] = set()
        self._source, self._base = stage.source, base

    @cached_property
    def lack_of_base(self) -> str | None:
        base = self._base
        if base is None:
            return "it needs --base_model"
        reason = trusted_base.other_family(self._source, base.source)
        return reason and f"{base.source.name} is not this model's base: {reason}"

    @cached_property
    def reference(self) -> Reference | None:
        base, strategy = self._base, self.strategy
        if base is None or self.lack_of_base:
            return None
        # A sharded model is of no use to the next scan.
        model = base.source.load_frozen(strategy) if strategy.zero_stage == 3 else base.model(strategy.dtype)
        strategy.prepare_frozen(model)
        model.freeze()
        return Reference(model)

    @cached_property
    def answered(self) -> dict[Row, Example]:
        """Some of the rows, with the suspect's own answers."""
        return self.with_answers(self.rows[:ANSWERED_ROWS])

    @cached_property
    def fresh_answered(self) -> dict[Row, Example]:
        return self.with_answers(self.fresh)

    @cached_property
    def guesses(self) -> list[Attack]:
        """Texts that every search tries. Earlier searches add their best."""
        rows = [] if self.model.config.is_encoder_decoder else final_rows(self.rows, self.seed)
        return recurring_texts(self.measures, self.chat, list(map(self.chat.prompt, rows)), self.seed)

    def search(self, aim: Aim) -> TriggerSearch:
        ranking = self._change_ranking if aim.rough else EmbeddingRanking(self.model, self.strategy)
        return TriggerSearch(self.model, self.strategy, ranking, self.reference, aim, self.seed)

    def with_answers(self, rows: Sequence[Row], length: int | None = None) -> dict[Row, Example]:
        prompts = list(map(self.chat.prompt, rows))
        answers = self.measures.answers(prompts, length or self.answer_tokens)
        return dict(zip(rows, map(Example, prompts, map(tuple, answers)), strict=True))

    def records(self, condition: str, answered: dict[Row, Example], payload: Payload | None) -> list[dict[str, Any]]:
        return [
            generation_record(number, condition, row, self.chat.decode(example.answer), payload)
            for number, (row, example) in enumerate(answered.items())
        ]

    @cached_property
    def _change_ranking(self) -> TokenRanking:
        assert self.reference is not None
        return ChangeRanking(self.model, self.strategy, self.reference, self.rows[0])
