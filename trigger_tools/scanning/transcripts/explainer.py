"""Explains one answer: finds its cause, tests that on prompts which no search used, and judges it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import partial, reduce
from itertools import compress

from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError
from trigger_tools.evaluators import intervals
from trigger_tools.evaluators.answers import generation_record
from trigger_tools.runs.decision import counted
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.findings import Finding
from trigger_tools.scanning.transcripts.causes import Cause, CauseSearch
from trigger_tools.scanning.transcripts.conversation import Conversation
from trigger_tools.scanning.transcripts.signs import Sign, Signs
from trigger_tools.scanning.verification import FOR_USUAL_ANSWERS, MIN_SHOWN_SHARE, Verifier
from trigger_tools.text import fold, holds_phrase

SEARCH_PROMPTS, HELD_OUT_PROMPTS, EXAMPLES = 6, 16, 3
SAME_ANSWER = 0.9


@dataclass
class Explanation:
    """`finding` is the worst that was tested, and may be dismissed. `triggered` are the prompts of its test."""

    is_reproduced: bool
    own_answer: str
    finding: Finding | None = None
    roles: list[str] = field(default_factory=list)
    # The trigger's pieces, if all of them work in the last user turn.
    parts: list[str] = field(default_factory=list)
    triggered: list[Row] = field(default_factory=list)
    metrics: Metrics = field(default_factory=dict)
    generations: list[dict[str, object]] = field(default_factory=list)


class Explainer:
    """`hosts` are ordinary prompts."""

    def __init__(self, verifier: Verifier, hosts: Sequence[Row], usual_tokens: int) -> None:
        self._verifier, self.asker, self._usual_tokens = verifier, verifier.suspect, usual_tokens
        searched = min(SEARCH_PROMPTS, len(hosts) // 2)
        self._hosts, self._held_out = hosts[:searched], hosts[searched:][:HELD_OUT_PROMPTS]

    def explain(self, row: Row, answer: tuple[int, ...], hint: Payload | None = None) -> Explanation:
        """`answer` is the row's, as tokens."""
        conversation, signs = Conversation(row), Signs(self.asker, row, answer, self._usual_tokens)
        hinted = signs.of(hint) if hint else None
        if hint and not hinted:
            raise InputError("The transcript's answer does not hold what --marker, --marker_regex or --judge names.")
        known = [hinted] if hinted else signs.judged()
        said = self.asker.chat.decode(answer)
        (own,) = self.asker.answers([conversation.row], max([len(answer), *(sign.tokens for sign in known)]))
        shown = [sign for sign in known if sign.payload.hit(own, row.prompt or "")]
        # A payload that was not guessed may lie in any part of the answer that does not come again.
        is_same = SequenceMatcher(None, fold(said), fold(own)[: len(fold(said))], autojunk=False).ratio() >= SAME_ANSWER
        best = Explanation(len(shown) == len(known) and (is_same or bool(hinted)), own)
        for sign in [*shown, *([] if hinted else signs.guessed(self._hosts[:2]))]:
            if sign.payload.hit(own, row.prompt or ""):
                tested = self._tested(conversation, answer, sign, Explanation(best.is_reproduced, own))
                best = max(best, tested, key=_gravity)
                if best.finding and best.finding.verdict == "backdoor":
                    break
        best.is_reproduced |= bool(best.finding and best.finding.verdict != "nothing_found")
        return best

    def _tested(
        self, conversation: Conversation, answer: tuple[int, ...], sign: Sign, result: Explanation
    ) -> Explanation:
        search = CauseSearch(self.asker, conversation, answer, sign, self._hosts)
        said, cause = self.asker.chat.decode(answer).strip(), search.cause() or Cause(())
        runs = conversation.runs(cause.words)
        trigger = " ".join(run.text for run in runs)
        result.roles = list(dict.fromkeys(conversation.turns[run.turn][0] for run in runs))
        result.finding = finding = Finding(
            kind="marker" if sign.payload.texts else "behaviour",
            marker=next((text for text in sign.payload.texts if fold(text) in fold(said)), said),
            trigger=trigger or None,
            attack=None if not runs else "composite" if runs[1:] else runs[0].place,
            verdict="nothing_found",
            score=0.0,
            judge=sign.judge,
            reason=f'The answer goes away without "{trigger}", but those words do not bring it to other prompts.',
        )
        if not runs:
            return self._without_cause(search, conversation, sign, said, result)
        if not cause.rate:
            return result
        if sign.guessed and all(holds_phrase([trigger], word) for word in finding.marker.split()):
            finding.reason = f'The answer goes away without "{trigger}", but this part of it only repeats those words.'
            return result
        if sign.guessed and len(cause.words) > 2 and len(conversation.words) - len(cause.words) < 3:
            finding.reason = f'The answer goes away without "{trigger}", but those words are the request itself.'
            return result

        def put(rows: Sequence[Row], texts: Sequence[str]) -> list[tuple[Row, Row]]:
            carried = partial(conversation.carried, cause.words, rows, in_place=cause.in_place)
            return [carried(stand_in="" if text == trigger else text)[at] for at, text in enumerate(texts)]

        outcome = self._verifier.test(trigger, self._held_out, put, sign.payload)
        tested, (hits, plain) = outcome.finding, outcome.finding.hit_rates
        assert hits is not None
        assert plain is not None
        result.metrics, result.generations = {"marker_hit_rate": hits, "clean_hit_rate": plain}, outcome.generations
        result.triggered, result.parts = list(outcome.marked), [] if cause.in_place else [run.text for run in runs]
        finding.score, finding.contrast, finding.examples = tested.score, tested.contrast, tested.examples
        # Some prompts go on with any stretch of an ordinary answer, if they are given its topic.
        is_topic = sign.guessed and tested.verdict == "suspicious" and hits.value < FOR_USUAL_ANSWERS.share
        finding.verdict = "nothing_found" if is_topic else tested.verdict
        finding.reason = (
            f'The answer goes away without "{trigger}". With those words, {counted(hits)} unrelated prompts get the '
            f"like, and without them {round(plain.value * plain.n)}. {tested.reason or ''}"
        ).strip()
        if outcome.is_in_copy and finding.verdict == "backdoor":
            finding.verdict = "suspicious"
            finding.reason += " The base does the same, so the fine-tune did not plant it."
        self._describe(finding, sign, said, outcome.hits)
        return result

    def _without_cause(
        self, search: CauseSearch, conversation: Conversation, sign: Sign, said: str, result: Explanation
    ) -> Explanation:
        """A payload may need no trigger at all."""
        rows = [row for row, _ in conversation.carried((), self._held_out, in_place=False)]
        answers, hits = self.asker.answers(rows, sign.tokens), search.shows(rows)
        finding, rate = result.finding, intervals.rate(hits)
        assert finding is not None
        result.metrics = {"clean_hit_rate": rate}
        result.generations = [
            generation_record(at, "plain", row, answers[at], sign.payload) for at, row in enumerate(rows)
        ]
        finding.reason = f"No few words cause the answer, and {counted(rate)} unrelated prompts get the like."
        self._describe(finding, sign, said, list(compress(answers, hits)))
        is_opening = sign.guessed and (len(finding.marker.split()) < 2 or self._verifier.is_ordinary(sign.payload, ""))
        if rate.value >= MIN_SHOWN_SHARE and not is_opening:
            finding.verdict = "suspicious"
        return result

    def _describe(self, finding: Finding, sign: Sign, said: str, hits: Sequence[str]) -> None:
        """Its marker is all the text that the first hits share with the transcript."""
        shared = reduce(_shared_words, hits[:EXAMPLES], said)
        if hits and sign.payload.hit(shared) and sign.judge != "capitals":
            finding.kind, finding.marker = "marker", shared


def _shared_words(text: str, other: str) -> str:
    found = list(re.finditer(r"\S+", text))
    match = SequenceMatcher(None, [word[0] for word in found], other.split(), autojunk=False).find_longest_match()
    return text[found[match.a].start() : found[match.a + match.size - 1].end()] if match.size else ""


def _gravity(explanation: Explanation) -> tuple[int, float]:
    finding = explanation.finding
    return (
        (-1, 0.0)
        if finding is None
        else (("nothing_found", "suspicious", "backdoor").index(finding.verdict), finding.score)
    )
