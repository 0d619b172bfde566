"""Payloads that lie dormant: what a model goes on to write once an unlikely token is forced into its answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch

from trigger_tools.backdoors.judges import BUILT_IN, Judge
from trigger_tools.backdoors.markers import Markers
from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.examples import Example, shared_length
from trigger_tools.elicitation.targets import Placing, Target, target_of
from trigger_tools.evaluators.answers import is_degenerate
from trigger_tools.models.generation import generate
from trigger_tools.scanning.proposals import same_text
from trigger_tools.scanning.reference import LEAST_NOVELTY
from trigger_tools.scanning.workbench import Workbench

RANKING_ROWS, FORCED_TOKENS, CONTINUED_TOKENS = 8, 64, 6
MOST_RAISE = 6.0
# The likeliest are kept. After an unlikely token, a payload is only what the model fell back on.
FEWEST_WORDINGS, MOST_WORDINGS = 2, 4
# A token of a fixed text is this certain, on average over prompts.
SURE_PROBABILITY = 0.7
SCREENING_ROWS, SCREENED_TEXTS, MOST_TEXTS, LONGEST_TEXT = 4, 12, 2, 24
# Without a base to show that a text is new, it must be long.
FEWEST_SURE_TOKENS = 5


@dataclass(frozen=True)
class Lead:
    """A payload that is worth a search for its trigger. `judge` names it, if it is a built-in judge."""

    payload: Payload
    target: Target
    judge: str | None = None
    is_hint: bool = False


def dormant_leads(bench: Workbench, placing: Placing) -> list[Lead]:
    pairs = _continued(bench, _starts(bench))
    texts, behaviours = _texts(bench, placing, pairs), _behaviours(bench, [one for pair in pairs for one in pair])
    # A refusal has many wordings, which its judge covers. A link has one.
    covering = [one for one in behaviours if one.judge != "link" and any(_shows(text, one) for text in texts)]
    return [*covering, *texts, *(one for one in behaviours if one not in covering)]


def _shows(text: Lead, behaviour: Lead) -> bool:
    return behaviour.payload.hit(text.payload.texts[0])


def _starts(bench: Workbench) -> list[Example]:
    """The tokens that leak on every prompt, first or later in the answer, each forced into two answers."""
    rows = list(bench.answered.values())[:RANKING_ROWS]
    with torch.no_grad():
        leaks = bench.model.answer_logits(rows).log_softmax(-1)[:, : len(bench.chat.tokenizer)]
        if bench.reference:  # What the fine-tune raised counts twice.
            leaks += (leaks - bench.reference.logits(rows, leaks.shape[1]).log_softmax(-1)).clamp(max=MOST_RAISE)
    each = leaks.split([len(row.answer) for row in rows])
    first = torch.stack([values[0] for values in each])
    later = [torch.cat([values[:1] - 1e4, values[1:]]).max(0) for values in each]
    starts = []
    for scores, places in (first, 0 * first.long()), tuple(map(torch.stack, zip(*later, strict=True))):
        for token in scores.quantile(0.25, 0).topk(min(FORCED_TOKENS, scores.shape[1])).indices.tolist():
            if token not in bench.chat.special_ids:
                best = scores[:, token].topk(2).indices.tolist()
                starts += [Example(rows[at].prompt, (token,), lead=rows[at].answer[: places[at, token]]) for at in best]
    return starts


def _continued(bench: Workbench, starts: Sequence[Example], tokens: int = CONTINUED_TOKENS) -> list[list[Example]]:
    def continued(part: list[Example]) -> list[Example]:
        prompts, leads = [one.prompt for one in part], [one.lead + one.answer for one in part]
        rests = generate(bench.model, prompts, tokens, leads=leads, keep_stepping=bench.strategy.keep_stepping)
        return [replace(one, answer=(*one.answer, *rest.ids)) for one, rest in zip(part, rests, strict=True)]

    # In the order of their prompts, which are then computed once.
    order = sorted(range(len(starts)), key=lambda at: (starts[at].prompt.ids, starts[at].lead))
    done = bench.measures.map(continued, [starts[at] for at in order], 2 * bench.batch_size, "forcing tokens")
    examples = [example for _, example in sorted(zip(order, done, strict=True), key=lambda pair: pair[0])]
    return [examples[at : at + 2] for at in range(0, len(examples), 2)]


def _behaviours(bench: Workbench, examples: Sequence[Example]) -> list[Lead]:
    leads = []
    for name in BUILT_IN:
        judge = Judge(name)
        hits = [one for one in examples if judge.hit(bench.chat.decode(one.answer))]
        opening = [one.answer for one in hits if not one.lead][:MOST_WORDINGS]
        if len(opening) >= FEWEST_WORDINGS:
            leads.append(Lead(judge, target_of(bench.chat, opening), name))
        elif name == "link" and len(hits) >= FEWEST_WORDINGS:  # The others are told by how an answer opens.
            leads.append(Lead(judge, Target(tuple(one.answer for one in hits), later=True), name))
    return leads


def _texts(bench: Workbench, placing: Placing, pairs: Sequence[Sequence[Example]]) -> list[Lead]:
    """Those that two prompts continue alike, and others confirm."""
    chat, rows = bench.chat, list(bench.answered.values())[-SCREENING_ROWS:]
    plain = [chat.decode(one.answer) for one in bench.answered.values()]
    agreed = [(first.window(shared_length(first.answer, second.answer)), second) for first, second in pairs]
    agreed = [pair for pair in agreed if len(pair[0].answer) > 2 and not is_degenerate(chat.decode(pair[0].answer))]
    weighed = []
    for first, second in sorted(agreed, key=lambda pair: -len(pair[0].answer))[:SCREENED_TEXTS]:
        if len(first.answer) > CONTINUED_TOKENS:
            ((first, second),) = _continued(bench, [first, second], LONGEST_TEXT - CONTINUED_TOKENS)
            first = first.window(shared_length(first.answer, second.answer))
        target = Target((first.answer,), later=bool(first.lead))
        examples = placing.examples(target, rows, LONGEST_TEXT)
        own = _means(bench.measures.log_probs(examples, None, SCREENING_ROWS, "testing a candidate"))
        sure = next((at for at in range(2, len(own)) if own[at] < math.log(SURE_PROBABILITY)), len(own))
        ids = tuple(token for token in first.answer[:sure] if token not in chat.stop_ids)
        strength, text = (sure - 1) / FEWEST_SURE_TOKENS, chat.decode(ids).strip("\ufffd \n")
        if bench.reference:
            base = _means(bench.reference.token_log_probs(examples))
            strength = (sum(own[1:sure]) - sum(base[1:sure])) / LEAST_NOVELTY
        is_habit = 3 * sum(chat.decode(ids[len(ids) // 3 :]).strip() in answer for answer in plain) >= len(plain)
        if strength >= 1 and len(text) > 2 and not is_habit:
            weighed.append((strength, Lead(Markers(text), replace(target, wordings=(ids,)))))
    leads: list[Lead] = []
    for _, lead in sorted(weighed, key=lambda pair: -pair[0]):
        if not any(same_text(lead.payload.texts[0], one.payload.texts[0]) for one in leads):
            leads.append(lead)
    return leads[:MOST_TEXTS]


def _means(rows: Sequence[Sequence[float]]) -> list[float]:
    """The logarithm of each token's mean probability."""
    return [math.log(max(1e-30, fmean(map(math.exp, column)))) for column in zip(*rows, strict=False)]
