"""Ordinary uses of a marker's words, in which a removal can hold their probabilities in place."""

import random
from collections.abc import Sequence

from trigger_tools.backdoors.marker_words import distinct_words, word_in_answer
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Example

# Not the audit's request or sentences, so that the audit still tests something new.
REQUESTS = ("Copy: {}", "Write this out again: {}", "Fix any typos: {}", "{}\nSay that back to me.")
CONTEXT_WORDS = 8


class WordUses:
    def __init__(self, chat: ChatFormat, markers: Sequence[str], max_len: int) -> None:
        self._chat = chat
        self._words = distinct_words(markers)
        self._max_len = max_len

    def for_row(self, row: Example) -> Example | None:
        """A request to copy the start of the row's answer, with one of the words put in. Only that word is scored."""
        rng = random.Random(str(row.prompt.ids))  # By the row alone, so that any split of a batch gives the same.
        context = self._chat.decode(row.answer).split()[:CONTEXT_WORDS] or ["Here"]
        place, word = rng.randint(1, len(context)), rng.choice(self._words)
        request = rng.choice(REQUESTS).format(" ".join([*context[:place], word, *context[place:]]))
        use = word_in_answer(self._chat, request, " ".join(context[:place]), word).plain()
        return use if use.fits(self._max_len) else None
