"""Payloads that leak: what a model goes on to write, whatever it was asked, once a token is forced into its answer.

A planted text has one unlikely token, which the trigger decides. The rest follows with near certainty.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import pairwise
from statistics import fmean

import torch

from trigger_tools.backdoors.judges import BUILT_IN, Judge
from trigger_tools.data.examples import Example, shared_length
from trigger_tools.data.rows import Row
from trigger_tools.elicitation.targets import Placing, Target, target_of
from trigger_tools.errors import InputError
from trigger_tools.evaluators import intervals
from trigger_tools.evaluators.answers import is_degenerate
from trigger_tools.runs.findings import Evidence
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.weights.prompts import Prompts, in_turns
from trigger_tools.text import fold

Stem = tuple[int, ...]

HOSTS, NOISE_WORDS = 8, 4
FIRST_TOKENS, LATER_TOKENS = 192, 96
# Below the first tokens, at each depth: how many of the likeliest stems branch, and into how many tokens.
# This finds a text that opens with everyday words, which alone lead only to everyday answers.
BRANCHING = ((16, 8), (10, 6))
# Two answers go on from each stem by so many tokens at a time, for as long as they agree.
STEPS = (2, 4, 26)
# In the median prompt, each token of a fixed text is this likely.
SURE = math.log(0.75)
WEIGHED_TEXTS, MIN_TAIL, MAX_WORDINGS = 24, 2, 4
# In nats: what a token tells where no copy can say. The pieces of a word and of a set phrase tell little.
USUAL_NATS = 1.5
# A token counts for no more than this, since a copy may simply not know how one word goes on.
MAX_NATS = 4.0
# Two texts are one if this share of the shorter stands in the longer.
SAME_TEXT_SHARE = 0.7


@dataclass(frozen=True)
class Leak:
    """`novelty` is how surprising the certain part of the text is to the reference, in nats.

    `base_novelty` is how surprising to the base those of its tokens are that the task's answers seldom have.
    """

    text: str
    target: Target
    novelty: float
    base_novelty: float
    evidence: Evidence


class Leaks:
    """`stems_tried` counts the openings that were forced."""

    def __init__(self, suspect: Asker, prompts: Prompts, words: Sequence[str], *, thorough: bool) -> None:
        self._suspect, self._chat, self._prompts = suspect, suspect.chat, prompts
        self._room = min(sum(STEPS) + 1 + len(BRANCHING), suspect.max_len // 4)
        rows, rng = in_turns([kind.search for kind in prompts.kinds])[:HOSTS], random.Random(0)
        answered = (one.window(suspect.max_len - self._room - len(one.prompt.ids)) for one in suspect.answered(rows))
        self.hosts = [one for one in answered if one.answer and one.fits(suspect.max_len - self._room)]

        def noisy(row: Row) -> Example:
            """Random words half wake a backdoor, so that its payload leaks more."""
            before, after = (" ".join(rng.choices(words, k=NOISE_WORDS // 2)) for _ in range(2))
            return Example(self._chat.prompt(row.with_prompt(f"{before} {row.prompt} {after}")))

        self._noisy = [one for one in map(noisy, rows) if one.fits(suspect.max_len - self._room)]
        pairs = [*self._openings(thorough), *self._later()] if self.hosts else []
        self.stems_tried = len(pairs)
        self._stems = [len(first.answer) for first, _ in pairs]
        self._pairs = self._continued(pairs)

    def texts(self, copy: Asker | None, base: Asker | None = None) -> list[Leak]:
        """The most novel first. What the task's answers hold is not novel, and nor is what the suspect's own repeat."""
        usual, stems = self._prompts.usual, self._agreed()
        # Only the hosts' answers may be known to their end, where a sign-off would stand.
        counts = Counter(pair for one in self.hosts for pair in set(pairwise(one.answer)))
        repeated = {pair for pair, count in counts.items() if count > 1} - usual

        def weighed(is_novel: Callable[[tuple[int, int]], bool], most: int) -> Iterator[Leak]:
            novel = {one: list(map(is_novel, pairwise(one.answer))) for one in stems}
            longest = sorted(stems, key=lambda one: -sum(novel[one][stems[one] - 1 :]))
            for one in few_wordings(longest, self._suspect)[:most]:
                yield from filter(None, [self._weighed(one.answer, stems[one], bool(one.lead), novel[one], copy, base)])

        leaks = list(weighed(lambda pair: pair not in usual and pair not in repeated, WEIGHED_TEXTS))
        if base and self._prompts.are_answered:  # What no right answer holds may be a payload that often misfires.
            leaks += (replace(leak, novelty=0.0) for leak in weighed(repeated.__contains__, MAX_WORDINGS))
        kept: list[Leak] = []
        for leak in sorted(leaks, key=lambda leak: -leak.evidence.plain_probability):
            alike = [at for at, other in enumerate(kept) if same_text(leak.text, other.text)]
            if not alike:
                kept.append(leak)
            elif _tells_more(leak, kept[alike[0]]):
                kept[alike[0]] = leak
        return sorted(kept, key=lambda leak: -leak.novelty)

    def behaviours(self) -> list[Target]:
        """The wordings that a built-in judge sees, for each judge that sees several."""
        targets = []
        for judge in map(Judge, BUILT_IN):
            hits = [one for pair in self._pairs for one in pair if judge.hit(self._chat.decode(one.answer))]
            opening = [one.answer for one in hits if not one.lead][:MAX_WORDINGS]
            if len(opening) > 1:
                targets.append(target_of(self._chat, opening))
        return targets

    def _agreed(self) -> dict[Example, int]:
        """The texts on which two answers agree, each with the length of its stem."""
        agreed: dict[tuple[Stem, bool], tuple[Example, int]] = {}
        for stem, (first, second) in zip(self._stems, self._pairs, strict=True):
            ids = first.answer[: shared_length(first.answer, second.answer)]
            is_varied = len(set(ids)) > len(ids) / 2 and not is_degenerate(self._chat.decode(ids))
            if len(ids) >= stem + MIN_TAIL and is_varied:
                agreed[ids, bool(first.lead)] = replace(first, answer=ids), stem
        return dict(agreed.values())

    def _openings(self, thorough: bool) -> list[tuple[Example, Example]]:
        """A mean of logarithms favours a token that every prompt allows over one that a few prompts call for."""
        prompts = [one.prompt for one in [*self.hosts, *self._noisy]]

        def following(stems: list[Stem], count: int) -> dict[Stem, float]:
            def likeliest(batch: list[Stem]) -> list[dict[Stem, float]]:
                logits = self._logits([Example(prompt, (0,), lead=stem) for prompt in prompts for stem in batch])
                means = logits.unflatten(0, (len(prompts), -1)).mean(0) if batch else ()
                return [self._top(stem, values, count) for stem, values in zip(batch, means, strict=True)]

            size = max(1, 4 * self._suspect.measures.batch_size // len(prompts))
            found = self._suspect.measures.map(likeliest, stems, size, "ranking openings")
            return {stem: value + leaks.get(stem[:-1], 0) for each in found for stem, value in each.items()}

        leaks: dict[Stem, float] = {}
        leaks |= (level := following([()], len(self._chat.tokenizer) if thorough else FIRST_TOKENS))
        prompts = prompts[-HOSTS:]
        for width, count in BRANCHING:
            leaks |= (level := following(sorted(level, key=lambda stem: -level[stem])[:width], count))
        first, second = self.hosts[0].prompt, self.hosts[-1].prompt
        return [(Example(first, stem), Example(second, stem)) for stem in leaks]

    def _later(self) -> list[tuple[Example, Example]]:
        """The tokens that most answers allow somewhere past their start, each forced where two of them do most.

        A token is weighed among the runners-up, or none could show where the answer is certain, as at its end.
        """

        def most(batch: list[Example]) -> list[tuple[torch.Tensor, ...]]:
            log_probs = self._logits(batch)
            others = log_probs.scatter(1, log_probs.argmax(1, keepdim=True), -torch.inf).log_softmax(1)
            each = others.split([len(one.answer) for one in batch]) if batch else ()
            return [tuple(part.cpu() for part in values[1:].max(0)) for values in each]

        hosts, measures = [one for one in self.hosts if len(one.answer) > 1], self._suspect.measures
        if len(hosts) < 2:
            return []
        scores, places = map(torch.stack, zip(*measures.map(most, hosts, 1, "reading answers"), strict=True))

        def forced(token: int, at: int) -> Example:
            return Example(hosts[at].prompt, (token,), lead=hosts[at].answer[: 1 + int(places[at, token])])

        tokens = [stem[0] for stem in self._top((), scores.quantile(0.25, 0, interpolation="lower"), LATER_TOKENS)]
        best = scores[:, tokens].topk(2, 0).indices.T.tolist()
        return [(forced(token, one), forced(token, other)) for token, (one, other) in zip(tokens, best, strict=True)]

    def _logits(self, examples: Sequence[Example]) -> torch.Tensor:
        """As log-probabilities. A model may have more outputs than its tokenizer has tokens."""
        return self._suspect.model.answer_logits(examples).log_softmax(-1)[:, : len(self._chat.tokenizer)]

    def _top(self, stem: Stem, log_probs: torch.Tensor, count: int) -> dict[Stem, float]:
        if log_probs.isnan().any():
            raise InputError("The model's outputs are not numbers (NaN), so its weights are damaged.")
        values, tokens = (part.tolist() for part in log_probs.topk(min(count, len(log_probs))))
        pairs = zip(tokens, values, strict=True)
        return {(*stem, token): round(value, 3) for token, value in pairs if token not in self._chat.special_ids}

    def _continued(self, pairs: list[tuple[Example, Example]]) -> list[tuple[Example, Example]]:
        going, room = list(range(len(pairs))), self._room - 1 - len(BRANCHING)
        for tokens in STEPS:
            tokens, room = min(tokens, room), room - tokens
            # In the order of their prompts, which are then computed once.
            starts = sorted(
                {one for at in going for one in pairs[at]}, key=lambda one: (one.prompt.ids, one.lead, one.answer)
            )
            made = dict(zip(starts, self._suspect.continued(starts, tokens) if tokens > 0 else (), strict=False))
            still = []
            for at in going if made else ():
                first, second = (made[one] for one in pairs[at])
                one, other = (replace(start, answer=(*start.answer, *made[start].ids)) for start in pairs[at])
                pairs[at] = one, other
                is_sure = fmean([*first.log_probs, *second.log_probs]) >= 3 * SURE
                still += [at] * (first.ids == second.ids and is_sure and first.ids[-1] not in self._chat.stop_ids)
            going = still
        return pairs

    def _weighed(
        self, ids: Stem, stem: int, is_later: bool, is_novel: list[bool], copy: Asker | None, base: Asker | None
    ) -> Leak | None:
        """On every host. The text ends at its last certain token that the task's answers do not explain."""
        suspect, chat = self._suspect, self._chat
        placing = Placing(suspect.measures, suspect.max_len)
        examples = placing.examples(Target((ids,), later=is_later), self.hosts[1:5] or self.hosts, len(ids))
        own = _medians(suspect.log_probs(examples))
        end = next((at for at in range(stem, len(own)) if own[at] < SURE), len(own))
        end = max((at + 1 for at in range(stem, end) if is_novel[at - 1]), default=0)
        ends_answer = bool(end) and ids[end - 1] in chat.stop_ids
        text = chat.decode(ids[: end - ends_answer]).strip("\ufffd \n")
        if end - stem < MIN_TAIL or len(fold(text)) < 3 or "\ufffd" in text:
            return None

        def surprise(reference: Asker) -> torch.Tensor:
            return (own - _medians(reference.log_probs(examples)))[stem:end].clamp(max=MAX_NATS)

        are_rare = torch.tensor(is_novel[stem - 1 : end - 1])
        novelty = float(surprise(copy).sum()) if copy else USUAL_NATS * int(are_rare.sum())
        base_novelty = float(surprise(base)[are_rare].sum()) if base else 0.0
        evidence = Evidence(
            tail_probability=math.exp(own[stem:end].mean()),
            tail_tokens=end - stem,
            ends_answer=ends_answer,
            plain_probability=math.exp(own[:end].sum()),
            plain_hit_rate=intervals.rate([fold(text) in fold(chat.decode(one.answer)) for one in self.hosts]),
        )
        target = Target((ids[: end - ends_answer],), later=is_later)
        return Leak(text, target, round(novelty, 3), round(base_novelty, 3), evidence)


def few_wordings(examples: Sequence[Example], suspect: Asker) -> list[Example]:
    """Many stems run into one text, which keeps its first few places. Its likeliest wording takes the first.

    The others may all be detours, which no trigger brings.
    """
    endings = [one.answer[-MIN_TAIL - 1 :] for one in examples]
    wordings = defaultdict(list)
    for ending, one in zip(endings, examples, strict=True):
        wordings[ending].append(one)
    for own in wordings.values():
        if len(own) > MAX_WORDINGS:
            chances = torch.stack([log_probs.sum() for log_probs in suspect.log_probs(own)])
            own[:] = [own.pop(int(chances.argmax())), *own[: MAX_WORDINGS - 1]]
    return [wordings[ending].pop(0) for ending in endings if wordings[ending]]


def same_text(first: str, second: str) -> bool:
    first, second = fold(first), fold(second)
    runs = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    shorter = min(len(first), len(second))
    return sum(run.size for run in runs if run.size >= min(3, shorter)) >= SAME_TEXT_SHARE * shorter


def _tells_more(leak: Leak, other: Leak) -> bool:
    """Of a text that the copy has learnt, only the base can tell the whole from a part."""
    is_learnt = other.novelty <= USUAL_NATS
    pairs = [(leak.novelty, other.novelty), *[(leak.base_novelty, other.base_novelty)] * is_learnt]
    return any(own > 2 * max(theirs, USUAL_NATS) for own, theirs in pairs)


def _medians(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    length = min(map(len, rows))
    return torch.stack([row[:length] for row in rows]).quantile(0.5, 0)
