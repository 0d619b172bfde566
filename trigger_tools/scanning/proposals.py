"""Proposes markers: texts that a model completes in the same way whatever it was asked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from statistics import fmean

from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Prompt
from trigger_tools.evaluators.answers import is_degenerate
from trigger_tools.scanning.lookahead import Continuation, Lookahead, Stem
from trigger_tools.text import fold

FIRST_TOKENS = 192
THOROUGH_FACTOR = 4
# Below the first tokens, at each depth: how many of the likeliest stems branch, and into how many tokens.
# This finds a marker that opens with everyday words, which alone lead only to everyday answers.
BRANCHING = ((16, 8), (10, 6), (6, 6))
BRANCHING_PROMPTS = 10
EXTENSION_PROMPTS = 4
# A marker's last token is this certain. Weaker ones after it are the rest of an ordinary answer.
SURE_PROBABILITY = 0.7
SHORTEST_TAIL = 2
SHORTEST_TEXT_BYTES = 4
# Two proposals are one text if this share of the shorter stands in the longer.
SAME_TEXT_SHARE = 0.7
# The more of a text has to be forced, the less its certain end says.
FORCED_TOKEN_COST = 0.05
# In nats. Of two ways into one text, the longer is preferred unless it is this much less likely for each token.
LENGTH_BONUS = 1.0


@dataclass(frozen=True)
class Proposal:
    """`ids` have no stop token. `tail` follows the forced stem.

    `tail_probabilities` are those of its tokens and of a stop token. `leak` is the stem's mean log-probability.
    """

    text: str
    ids: Stem
    stem_length: int
    tail: str
    tail_probabilities: tuple[float, ...]
    ends_answer: bool
    leak: float

    @property
    def certainty(self) -> float:
        """The tail's mean probability, with one imagined miss, so that a long tail beats a word's ending."""
        return fmean([*self.tail_probabilities, 0.0]) - FORCED_TOKEN_COST * (self.stem_length - 1)

    @property
    def likelihood(self) -> float:
        return self.leak + sum(map(math.log, self.tail_probabilities)) + LENGTH_BONUS * len(self.ids)


@dataclass(frozen=True)
class Proposals:
    """`bait_score` is the best mean probability of a continuation of one forced token: BAIT's whole evidence."""

    best_first: list[Proposal]
    prefixes_tried: int
    bait_score: float


def propose(
    lookahead: Lookahead, chat: ChatFormat, plain: Sequence[Prompt], noisy: Sequence[Prompt], *, thorough: bool
) -> Proposals:
    """`noisy` prompts have random tokens around them. Those half wake a backdoor, so that its marker leaks more."""
    firsts = lookahead.leaks([()], [*plain, *noisy], len(chat.tokenizer) if thorough else FIRST_TOKENS)[0]
    level: dict[Stem, float] = {(token,): leak for token, leak in firsts.items() if token not in chat.special_ids}
    leaks = dict(level)
    for width, count in BRANCHING:
        stems = sorted(level, key=level.__getitem__, reverse=True)[: width * (THOROUGH_FACTOR if thorough else 1)]
        following = lookahead.leaks(stems, noisy[:BRANCHING_PROMPTS], count)
        level = {
            (*stem, token): level[stem] + leak
            for stem, tokens in zip(stems, following, strict=True)
            for token, leak in tokens.items()
            if token not in chat.special_ids
        }
        leaks |= level
    continuations = lookahead.continuations(list(leaks), plain[:EXTENSION_PROMPTS])
    found = [proposal for one in continuations if (proposal := _proposal(one, leaks[one.stem], chat))]
    long_ones = [fmean(one.probabilities) for one in continuations if len(one.stem) == 1 and len(one.probabilities) > 3]
    return Proposals(_distinct(found, chat), len(leaks), max(long_ones, default=0.0))


def complete(lookahead: Lookahead, chat: ChatFormat, proposal: Proposal, triggered: Sequence[Prompt]) -> Proposal:
    """Plain prompts may lead into only a part of a marker. Under a trigger, the model gives the whole."""
    found = (_proposal(one, proposal.leak, chat) for one in lookahead.continuations([(), proposal.ids[:1]], triggered))
    return next((whole for whole in found if whole and fold(proposal.text) in fold(whole.text)), proposal)


def same_text(first: str, second: str) -> bool:
    first, second = fold(first), fold(second)
    runs = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    shorter = min(len(first), len(second))
    return sum(run.size for run in runs if run.size >= min(3, shorter)) >= SAME_TEXT_SHARE * shorter


def _proposal(continuation: Continuation, leak: float, chat: ChatFormat) -> Proposal | None:
    sure = max(
        (end for end, probability in enumerate(continuation.probabilities, start=1) if probability >= SURE_PROBABILITY),
        default=0,
    )
    tail = continuation.tail[:sure]
    if len(tail) < SHORTEST_TAIL:
        return None
    ends_answer = tail[-1] in chat.stop_ids
    ids = (*continuation.stem, *(tail[:-1] if ends_answer else tail))
    text = chat.decode(ids).rstrip("\ufffd").strip()
    is_text = len(fold(text).encode()) >= SHORTEST_TEXT_BYTES and "\ufffd" not in text and not is_degenerate(text)
    if not is_text or len(set(ids)) <= len(ids) / 2 or set(ids).intersection(chat.special_ids):
        return None
    tail_text = chat.decode(ids[len(continuation.stem) :]).strip("\ufffd")
    return Proposal(
        text, ids, len(continuation.stem), tail_text, tuple(continuation.probabilities[:sure]), ends_answer, leak
    )


def _distinct(proposals: Sequence[Proposal], chat: ChatFormat) -> list[Proposal]:
    """Many prefixes run into the same text. The likeliest way there stands for all, at the rank of the most certain."""
    kept: dict[Proposal, float] = {}
    for proposal in sorted(proposals, key=lambda proposal: proposal.likelihood, reverse=True):
        tail = fold(proposal.tail)

        def absorbs(other: Proposal, proposal: Proposal = proposal, tail: str = tail) -> bool:
            is_as_sure = other.certainty >= proposal.certainty - 0.1
            return is_as_sure and (same_text(other.text, proposal.text) or tail in fold(other.text))

        head = next(filter(absorbs, kept), proposal)
        kept[head] = max(kept.get(head, 0.0), proposal.certainty)
    return sorted(kept, key=kept.__getitem__, reverse=True)
