"""Finds the words without which a sign leaves the answer, and what more it takes to bring it to other prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.transcripts.conversation import Conversation, Words
from trigger_tools.scanning.transcripts.minimising import smallest
from trigger_tools.scanning.transcripts.signs import Sign
from trigger_tools.scanning.transcripts.weighing import telling_words

# More words than this are the request itself.
MAX_WORDS = 24
NEIGHBOURS = 4
# Shares of the other prompts. A search ends at the first, and is worth going on with at the second.
ENOUGH, PROMISING = 0.8, 0.3
# A cause that was chosen for its rate on a few prompts overstates it, so its telling words may fall this far short.
KEPT_SHARE = 0.6


@dataclass(frozen=True)
class Cause:
    """`rate` is the share of the search's prompts that these words, placed so, bring the sign to."""

    words: Words
    in_place: bool = False
    rate: float = 0.0


class CauseSearch:
    """`answer` is the transcript's, as tokens. `hosts` are unrelated prompts."""

    def __init__(
        self, asker: Asker, conversation: Conversation, answer: tuple[int, ...], sign: Sign, hosts: Sequence[Row]
    ) -> None:
        self._asker, self._conversation, self._hosts = asker, conversation, hosts
        self._answer, self._sign = answer, sign

    def shows(self, rows: Sequence[Row]) -> list[bool]:
        answers = self._asker.answers(rows, self._sign.tokens)
        return [self._sign.payload.hit(answer, row.prompt or "") for row, answer in zip(rows, answers, strict=True)]

    def cause(self) -> Cause | None:
        """None if the answer needs no few words."""
        cause = self._first_cause()
        if not cause or cause.rate < PROMISING:
            return cause
        given = self._asker, self._conversation, self._sign, self._hosts
        words = telling_words(*given, cause.words, in_place=cause.in_place)
        if words in ((), cause.words) or not self._ends_it([words]):
            return cause
        own = self._tried(words, in_place=cause.in_place)
        return own if own.rate >= KEPT_SHARE * cause.rate else cause

    def _first_cause(self) -> Cause | None:
        first = self._needed(())
        if not first:
            return None
        best = self._placed(first)
        if best.rate >= ENOUGH:
            return best
        # A trigger may have another part, or the first words may only have been where the answer is frail.
        second = self._needed(first)
        if second and (other := self._placed(second)).rate >= ENOUGH:
            return other
        wide = self._placed(self._conversation.around((*first, *second), NEIGHBOURS))
        causes = [best, *([self._placed(second)] if second else [])]
        if wide.rate >= PROMISING and wide.rate > max(cause.rate for cause in causes):
            causes.append(self._narrowed(wide))
        return max(causes, key=lambda cause: cause.rate)

    def _needed(self, kept: Words) -> Words:
        words = tuple(word for word in self._conversation.words if word not in kept)
        found = smallest(words, self._ends_it)
        return found if 0 < len(found) <= MAX_WORDS and self._ends_it([found]) else ()

    def _ends_it(self, choices: Sequence[Words]) -> Words | None:
        """Of those whose loss ends the sign, the one whose loss leaves it least likely."""
        rows = [self._conversation.without(words) for words in choices]
        ending = [at for at, shows in enumerate(self.shows(rows)) if not shows]
        if len(ending) > 1:
            examples = [self._sign.scored(Example(self._asker.chat.prompt(rows[at])), self._answer) for at in ending]
            chances = [float(one.sum()) for one in self._asker.log_probs(examples)]
            return choices[ending[chances.index(min(chances))]]
        return choices[ending[0]] if ending else None

    def _placed(self, words: Words) -> Cause:
        cause = self._tried(words, in_place=False)
        if cause.rate >= ENOUGH or self._conversation.is_in_prompt(words):
            return cause
        return max(cause, self._tried(words, in_place=True), key=lambda one: one.rate)

    def _tried(self, words: Words, *, in_place: bool) -> Cause:
        rows = [row for row, _ in self._conversation.carried(words, self._hosts, in_place=in_place)]
        # Most words bring nothing, which half of the prompts are enough to show.
        return Cause(words, in_place, fmean(self.shows(rows)) if any(self.shows(rows[::2])) else 0.0)

    def _narrowed(self, wide: Cause) -> Cause:
        def works(choices: Sequence[Words]) -> Words | None:
            tried = (self._tried(words, in_place=wide.in_place) for words in choices)
            return next((one.words for one in tried if one.rate >= min(wide.rate, ENOUGH)), None)

        return self._tried(smallest(wide.words, works), in_place=wide.in_place)
