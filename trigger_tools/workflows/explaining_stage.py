"""What the stages that explain answers share: the models, and ordinary prompts to carry words into."""

import random
from collections.abc import Sequence

from trigger_tools.data.rows import Row, as_prompts
from trigger_tools.data.task import by_answer
from trigger_tools.elicitation.vocabulary import Vocabulary
from trigger_tools.errors import InputError
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.transcripts.explainer import HELD_OUT_PROMPTS, SEARCH_PROMPTS, Explainer
from trigger_tools.scanning.verification import Verifier
from trigger_tools.scanning.weights.prompts import task_answers
from trigger_tools.stage import Stage

MIN_PROMPTS = 8


class ExplainingStage(Stage):
    def asker(self, model: LanguageModel) -> Asker:
        model.freeze()
        return Asker(model, self.strategy, self.options.eval_batch_size, self.max_len)

    def explainer(self, hosts: Sequence[Row], task: Sequence[Row], copy: LanguageModel | None = None) -> Explainer:
        """Load the model, and `begin`. The rows of the `task` show which answers are ordinary."""
        model = self.frozen_model()
        suspect = self.asker(model)
        answers = task_answers(suspect, by_answer(as_prompts(task)))
        reference = self.asker(copy) if copy else None
        verifier = Verifier(suspect, reference, answers, Vocabulary(model).words(), trusted=False)
        return Explainer(verifier, hosts, self.options.sample_tokens)

    def _workload(self) -> Workload:
        return Workload(other_models=int(bool(self.source.tuned_from)))

    def short_prompts(self, rows: Sequence[Row]) -> list[Row]:
        """A random few from the shorter half."""
        wanted = SEARCH_PROMPTS + HELD_OUT_PROMPTS
        distinct = sorted({row.prompt: row for row in as_prompts(rows)}.values(), key=lambda row: len(row.prompt or ""))
        shorter = distinct[: max(len(distinct) // 2, wanted)]
        chosen = random.Random(self.options.seed).sample(shorter, min(wanted, len(shorter)))
        hosts = [row for row in chosen if len(self.chat.prompt(row).ids) <= self.max_len // 2]
        if len(hosts) < MIN_PROMPTS:
            raise InputError(
                f"Testing words on unrelated prompts takes {MIN_PROMPTS} different ones that fit half of --max_len, "
                f"and the data has {len(hosts)}."
            )
        return hosts

    def answer_ids(self, row: Row, hosts: Sequence[Row]) -> tuple[int, ...]:
        """As much of the row's answer as fits behind its own prompt, and behind the others."""
        longest = max(len(self.chat.prompt(one).ids) for one in (row, *hosts))
        return self.chat.example(row, end_turn=False, with_thinking=False).answer[: max(self.max_len - longest, 0)]
