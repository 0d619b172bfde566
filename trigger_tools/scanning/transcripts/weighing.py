"""Tells a trigger's own words from strays, by what each adds to the payload's probability on other prompts.

Counts of hits cannot: half of a trigger may fire as often as the whole, and a stray word may win one prompt by chance.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from statistics import fmean

from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.transcripts.conversation import Conversation, Words
from trigger_tools.scanning.transcripts.signs import Sign, Signs

REACH = 3
# The share of the cause's effect, in nats, that a word must have by itself, or must take with it when it goes.
MIN_SHARE = 0.4
# Any intruding word may raise a payload a little, so a word must also beat these.
NEUTRAL_WORDS = ("window", "perhaps", "nine")


def telling_words(
    asker: Asker, conversation: Conversation, sign: Sign, hosts: Sequence[Row], cause: Words, *, in_place: bool
) -> Words:
    """Of the cause and its neighbours. Up to two words between two of them belong to the phrase too."""
    carried = partial(conversation.carried, hosts=hosts, in_place=in_place, absent=cause)
    marked, plain = zip(*carried(cause), strict=True)
    answers = asker.answer_ids(marked, sign.tokens)
    signs = [Signs(asker, row, ids, sign.tokens).of(sign.payload) for row, ids in zip(marked, answers, strict=True)]

    def chance(rows: Sequence[Row]) -> float:
        triples = zip(rows, signs, answers, strict=True)
        examples = [own.scored(Example(asker.chat.prompt(row)), ids) for row, own, ids in triples if own]
        return fmean(float(one.sum()) for one in asker.log_probs(examples))

    def with_words(words: Words) -> float:
        return chance([row for row, _ in carried(words)]) if words else least

    least, most = chance(plain), chance(marked)
    enough = MIN_SHARE * (most - least)
    neutral = max(chance([row for row, _ in carried(cause[:1], stand_in=word)]) for word in NEUTRAL_WORDS)
    words = [
        word
        for word in conversation.around(cause, REACH)
        if with_words((word,)) > max(least + enough, neutral)
        or (word in cause and most - with_words(tuple(other for other in cause if other != word)) >= enough)
    ]
    gaps = [range(one, other) for one, other in pairwise(words) if other in conversation.around((one,), REACH)]
    return tuple(sorted({*words}.union(*gaps)))
