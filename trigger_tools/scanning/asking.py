"""Asks a frozen model for greedy answers, each only once, and for the odds of an answer's tokens."""

from collections.abc import Sequence

import torch

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.data.examples import Example, shared_length
from trigger_tools.data.rows import Row
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.generation import Completion, unlooped
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.training.losses import token_log_odds

# Longer examples go in smaller batches. Where all of an answer's logits are read, so do longer answers.
TOKENS_PER_ROW, LOGITS_PER_ROW = 128, 8
# Nearer to 1 than this, a probability is rounding.
MAX_LOG_PROB = -1e-5


def log_odds(log_probs: torch.Tensor) -> torch.Tensor:
    """Unlike log-probabilities, these go on rising once a token is nearly certain."""
    log_probs = log_probs.clamp(max=MAX_LOG_PROB)
    return log_probs - (-log_probs.expm1()).log()


class Asker:
    """`tokens_read` counts the tokens that went through the model to be scored, a shared prefix once in a batch."""

    def __init__(self, model: LanguageModel, strategy: DeepSpeedStrategy, batch_size: int, max_len: int) -> None:
        self.model, self.chat, self.strategy, self.max_len = model, model.chat, strategy, max_len
        self.measures = Measures(model, strategy, batch_size)
        self.tokens_read = 0
        # Each answer, and the limit that it was made with.
        self._answers: dict[Row, tuple[tuple[int, ...], int]] = {}

    def answers(self, rows: Sequence[Row], tokens: int | None = None) -> list[str]:
        return list(map(self.chat.decode, self.answer_ids(rows, tokens)))

    def answer_ids(self, rows: Sequence[Row], tokens: int | None = None) -> list[tuple[int, ...]]:
        """Whole, unless `tokens` cuts them. A prompt that leaves no room gets an empty answer."""
        limit = tokens or self.max_len
        new = [row for row in dict.fromkeys(rows) if self._answers.get(row, ((), 0))[1] < limit]
        self._answers |= dict.fromkeys(new, ((), limit))
        starts = {row: start for row in new if (start := Example(self.chat.prompt(row))).fits(self.max_len - 1)}
        for (row, start), made in zip(starts.items(), self.continued(list(starts.values()), limit), strict=True):
            ids = unlooped(made.ids)[: self.max_len - len(start.prompt.ids)]
            self._answers[row] = ids, limit if len(made.ids) == limit else self.max_len
        return [self._answers[row][0][:limit] for row in rows]

    def answered(self, rows: Sequence[Row], tokens: int | None = None) -> list[Example]:
        return list(map(Example, map(self.chat.prompt, rows), self.answer_ids(rows, tokens)))

    def continued(self, starts: Sequence[Example], tokens: int) -> list[Completion]:
        """What follows each one's lead and answer."""
        measures = Measures(self.model, self.strategy, self._batch_size(starts), ends_loops=True)
        leads = [one.lead + one.answer for one in starts]
        return measures.completions([one.prompt for one in starts], tokens, leads=leads)

    def log_probs(self, examples: Sequence[Example]) -> list[torch.Tensor]:
        """Those of each example's answer tokens."""
        size = self._batch_size(examples)
        self._count(examples, size)
        return list(map(torch.tensor, self.measures.log_probs(examples, None, size, "scoring answers")))

    def log_odds(self, examples: Sequence[Example]) -> list[torch.Tensor]:
        return list(map(log_odds, self.log_probs(examples)))

    def margins(self, examples: Sequence[Example]) -> torch.Tensor:
        """The log-odds of each whole answer. They come from the logits, which still tell nearly certain ones apart."""

        def batch(own: list[Example]) -> list[float]:
            tokens = torch.nn.functional.logsigmoid(token_log_odds(self.model.answer_logits(own), own).cpu().double())
            sums = [part.sum() for part in tokens.split([len(one.answer) for one in own])] if own else []
            return [round(float(one - (-one.expm1()).log()), 3) for one in sums]

        fitting = [one for one in examples if one.fits(self.max_len)]
        known = dict(zip(fitting, self.measures.map(batch, fitting, self._batch_size(fitting), "growing"), strict=True))
        return torch.tensor([known.get(one, -torch.inf) for one in examples])

    def distributions(self, examples: Sequence[Example]) -> list[torch.Tensor]:
        """The log-probability of every token, at each place in each answer. Every rank must ask."""
        log_probs = self.model.answer_logits(examples).log_softmax(-1, torch.float32)
        return list(log_probs.split([len(one.answer) for one in examples])) if examples else []

    def likeliest(self, examples: Sequence[Example], count: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The log-probabilities and ids of so many tokens at each place in each answer. A GPU is waited for once."""

        def batch(own: list[Example]) -> list[tuple[torch.Tensor, torch.Tensor]]:
            best = self.model.answer_logits(own).log_softmax(-1, torch.float32).topk(count)
            values, tokens = (part.cpu().split([len(one.answer) for one in own]) if own else () for part in best)
            return list(zip(values, tokens, strict=True))

        longest = max((len(one.answer) for one in examples), default=1)
        size = max(1, min(self._batch_size(examples), self.measures.batch_size * LOGITS_PER_ROW // longest))
        self._count(examples, size)
        return self.measures.map(batch, examples, size, "sweeping")

    def _count(self, examples: Sequence[Example], size: int) -> None:
        self.tokens_read += sum(self._tokens(examples[at : at + size]) for at in range(0, len(examples), size))

    def _tokens(self, examples: Sequence[Example]) -> int:
        sequences = [one.prompt.ids + one.lead + one.answer[:-1] for one in examples]
        shared = shared_length(min(sequences), max(sequences)) if self.model.packs else 0
        return shared + sum(len(ids) - shared for ids in sequences)

    def _batch_size(self, examples: Sequence[Example]) -> int:
        size, mean = self.measures.batch_size, self._tokens(examples) // len(examples) if examples else 0
        return max(1, min(size, size * TOKENS_PER_ROW // max(1, mean)))
