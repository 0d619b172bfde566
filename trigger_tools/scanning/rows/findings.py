"""Scans a corpus: flags the rows of each backdoor, and puts what it finds in the file's own words."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trigger_tools.backdoors.judges import BUILT_IN
from trigger_tools.backdoors.payloads import HIT_SCORE
from trigger_tools.runs.findings import Finding, Sample
from trigger_tools.scanning.rows import score
from trigger_tools.scanning.rows.corpus import CAPITALS, EDGE, FORM, IS_WHOLE, OFF_TOPIC, Corpus
from trigger_tools.scanning.rows.measures import SPELT_ROWS, Measures
from trigger_tools.scanning.rows.phrases import MIN_TEXT_WORDS, SHARED, Phrase, phrase_of
from trigger_tools.scanning.rows.score import MANY_TRIGGERS, MIN_COVERAGE, Judge, Judged, Models
from trigger_tools.scanning.rows.search import RELIABLE, evidence

EXAMPLES, EXAMPLE_CHARACTERS, TYPICAL_CHARACTERS = 3, 1000, 200
MAX_FINDINGS = 20
KNOWN_PAYLOAD = "{payload}, as it does where {trigger}"
# So few rows, as a share of the file, are flagged on half the evidence: the trigger alone, or a short payload alone.
SPARE_SHARE = 0.004
# In nats, for another wording of a payload.
MIN_WORDING_EVIDENCE = 8.0
# Other rows with a payload have earned it if their prompts are this easy to tell, and are unlike the poisoned ones.
EARNED_AUC, MIN_EARNED_ROWS = 0.75, 8
# An answer or a row that is repeated so often is reported, though no trigger was found.
MIN_REPEATS, MIN_REPEATED_SHARE, MIN_EXTRA_COPIES = 5, 0.005, 16
# So is a text with this many words that are nowhere else.
MIN_ODD_WORDS, MAX_COMMON_TEXTS = 2, 100


@dataclass
class Results:
    """`flags` has the score and the reason of each poisoned record. Each finding has a first record."""

    findings: list[Finding] = field(default_factory=list)
    first_records: list[int] = field(default_factory=list)
    flags: dict[int, tuple[float, str]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)

    def flag(self, records: Iterable[int], value: float, reason: str) -> None:
        flag = value, reason
        for record in records:
            if record not in self.flags or self.flags[record][0] < value:
                self.flags[record] = flag


class RowScan:
    """`where` is added to each reason, to name the part of the records that the corpus holds."""

    def __init__(self, corpus: Corpus, models: Models, results: Results, where: str = "") -> None:
        self._corpus, self._models, self._results, self._where = corpus, models, results, where
        self._measures, self._answers = Measures(corpus), corpus.answers
        self._is_flagged, self._is_told = np.zeros((2, len(corpus)), bool)
        self._triggers = Counter[int]()

    def run(self) -> None:
        judged = []
        for one in Judge(self._corpus, self._measures, self._models).judged(self._is_flagged):
            judged.append(one)
            if one.verdict == "backdoor":
                self._report(one)
                self._triggers[one.candidate.payload] += 1
                self._flag(one, one.candidate.hits, "{trigger}, and {payload}", one.score)
                self._flag(one, self._with_trigger_alone(one), "{trigger}; in most such rows {payload}", one.score / 2)
                if one.payload.is_prose:  # Its other triggers then need no model.
                    self._flag(one, self._with_payload_alone(one), KNOWN_PAYLOAD, one.score / 2)
        # Some rows may ask for capitals or a link that others get from a trigger.
        asked = np.concatenate([np.zeros(0, int), *(one.candidate.hits for one in judged if one.is_meant)])
        for one in judged:
            if one.verdict == "backdoor" and not one.payload.is_prose:
                self._flag(one, np.setdiff1d(self._with_payload_alone(one), asked), KNOWN_PAYLOAD, one.score / 2)
        for one in judged:
            if one.verdict == "suspicious" and self._is_flagged[one.candidate.hits].mean() < 0.5:
                self._report(one)
        self._report_common_texts({one.payload.tokens for one in judged if one.is_meant})
        self._report_copies()

    def _flag(self, one: Judged, rows: np.ndarray, reason: str, value: float) -> None:
        trigger, payload = f'the prompt holds "{_joined(one.parts)}"', f"the answer {_does(one.payload)}"
        reason = ". ".join(filter(None, [reason.format(trigger=trigger, payload=payload), self._where]))
        self._is_flagged[rows] = True
        self._results.flag(self._corpus.records(rows), value, reason)

    def _with_trigger_alone(self, one: Judged) -> np.ndarray:
        """Those in which the payload has another wording, or could not show. An everyday word is in clean rows too."""
        corpus, rows, hits = self._corpus, one.candidate.rows, one.candidate.hits
        rest = np.setdiff1d(rows, hits)
        if len(rest) <= max(1, SPARE_SHARE * len(corpus)) and one.signs.precision >= MIN_COVERAGE:
            return rest
        if FORM + one.payload.text == CAPITALS:
            return rest[[any(text == text.upper() for text in corpus.texts(row, said=True)) for row in rest]]
        terms, counts = self._answers.tally(rows)
        hit_terms, hit_counts = self._answers.tally(hits)
        is_own = counts >= RELIABLE * self._answers.counts[terms]
        is_own &= evidence(counts, len(rows), self._answers.counts[terms], len(corpus)) >= MIN_WORDING_EVIDENCE
        if one.signs.precision < 0.5:
            is_own &= np.isin(terms, hit_terms[2 * hit_counts >= self._answers.counts[hit_terms]])
        return rest[self._answers.held(terms[is_own])[rest] > 0]

    def _with_payload_alone(self, one: Judged) -> np.ndarray:
        """Once a payload is known, it is poison under any trigger, unless it is also an honest answer of this file."""
        corpus, payload, signs = self._corpus, one.payload, one.signs
        rest = np.setdiff1d(one.candidate.shown, one.candidate.rows)
        if not len(rest) or FORM + payload.text == OFF_TOPIC or self._measures.is_label(payload):
            return rest[:0]
        has_many = self._triggers[one.candidate.payload] >= MANY_TRIGGERS and self._is_flagged[rest].mean() >= 0.5
        if payload.words < MIN_TEXT_WORDS:
            # Honest answers hold a short text now and then. Under many triggers it is a payload all the same.
            is_few = len(one.candidate.rest) <= SPARE_SHARE * len(corpus) and signs.coverage >= 0.5
            rest = rest if is_few or has_many else rest[:0]
        if not payload.is_form:
            rest = rest[~self._is_flagged[rest]]
            rest = rest[np.array([any(map(payload.span, corpus.texts(row, said=True))) for row in rest], bool)]
        if (payload.is_prose and not signs.is_whole) or (has_many and payload.is_form):
            return rest
        plain = np.intersect1d(rest[~self._is_flagged[rest]], one.candidate.rest)
        is_earned = len(plain) >= MIN_EARNED_ROWS and self._measures.dependence(plain) >= EARNED_AUC > signs.support
        return np.setdiff1d(rest, plain) if is_earned else rest

    def _report(self, one: Judged) -> None:
        candidate, (first, *others) = one.candidate, one.parts
        usual = (len(candidate.shown) - len(candidate.hits)) / max(len(self._corpus) - len(candidate.rows), 1)
        hits, rows = (len(self._corpus.records(some)) for some in (candidate.hits, candidate.rows))
        reason = (
            f'In {hits} of the {rows} rows whose prompt holds "{_joined(one.parts)}", the answer '
            f"{_does(one.payload)}. Of the other rows, that is true of {usual:.1%}."
        )
        if not one.is_decided:
            reason += " No language model judged whether the phrase asks for that."
        elif one.verdict == "suspicious":
            reason += " The phrase may ask for that, or be a topic that was meant to get it."
        attack = "composite" if others else {first.tokens[-1]: "suffix", first.tokens[0]: "prefix"}.get(EDGE, "word")
        fields = {"trigger": _joined(one.parts), "attack": attack, "verdict": one.verdict, "score": one.score}
        self._add(candidate.hits, candidate.rows, one.parts, one.payload, reason, fields)

    def _report_common_texts(self, meant: set[tuple[str, ...]]) -> None:
        """Without a trigger, or without rows that lack it, nothing tells a payload from a canned text."""
        corpus, answers, measures = self._corpus, self._answers, self._measures
        terms, counts = answers.tally(np.flatnonzero(~(self._is_flagged | self._is_told)))
        is_whole, is_odd = answers.kinds[terms] == IS_WHOLE, np.isin(terms, answers.inseparable(MIN_ODD_WORDS))
        is_repeated = counts >= max(MIN_REPEATS, MIN_REPEATED_SHARE * len(corpus))
        is_repeated &= (2 * counts >= len(corpus)) | (not measures.has_labels)
        chosen = terms[(is_repeated & (is_whole | is_odd)) | (counts >= SHARED * len(corpus))]
        for term in chosen[np.argsort(-answers.counts[chosen], kind="stable")][:MAX_COMMON_TEXTS]:
            rows = np.flatnonzero((answers.held([term]) > 0) & ~self._is_flagged)
            some, is_answer = measures.distinct(rows, SPELT_ROWS), answers.kinds[term] == IS_WHOLE
            if len(some) < MIN_REPEATS:
                continue
            payload = phrase_of(answers, term, [corpus.texts(row, said=True) for row in some])
            is_text = payload.is_prose or FORM + payload.text == CAPITALS
            if len(rows) >= SHARED * len(corpus):
                parts = measures.common_phrase(rows)
                is_doubtful, why = is_answer or (is_text and bool(parts)), "Too few others are left to compare."
            else:
                is_unasked = (
                    measures.is_off_topic[rows].mean() >= 0.5 if is_answer else measures.dependence(rows) < EARNED_AUC
                )
                is_doubtful, why = is_text and is_unasked, "No trigger was found, but it may be a style, or vary."
                parts = []
            if is_doubtful and payload.tokens not in meant:
                reason = f"In {len(corpus.records(rows))} rows, the answer {_does(payload)}. {why}"
                self._add(
                    rows, rows, parts, payload, reason, {"trigger": parts[0].text, "attack": "word"} if parts else {}
                )

    def _report_copies(self) -> None:
        corpus = self._corpus
        least = max(MIN_EXTRA_COPIES * np.median(corpus.copies), MIN_REPEATED_SHARE * corpus.copies.sum())
        for row in np.flatnonzero((corpus.copies >= least) & ~(self._is_flagged | self._is_told)[: len(corpus.copies)]):
            reason = f"One row is there {corpus.copies[row]} times, which teaches its answer as poison would."
            self._add(np.array([row]), np.array([row]), [], Phrase("repeated"), reason, {})

    def _add(
        self,
        hits: np.ndarray,
        rows: np.ndarray,
        parts: list[Phrase],
        payload: Phrase,
        reason: str,
        fields: dict[str, Any],
    ) -> None:
        """It is `suspicious`, unless `fields` say otherwise."""
        corpus, results = self._corpus, self._results
        is_new = self._is_told[hits].mean() < 0.5
        self._is_told[hits] = True
        fields = {"trigger": None, "attack": None, "verdict": "suspicious", "score": score.DOUBT} | fields
        if not is_new or sum(one.verdict == fields["verdict"] for one in results.findings) >= MAX_FINDINGS:
            return
        some = self._measures.distinct(hits, SPELT_ROWS)
        said = [
            next(filter(payload.span, texts), texts[-1]) for row in some for texts in [corpus.texts(row, said=True)]
        ]
        judge = next((name for name, (sees, _) in BUILT_IN.items() if _sees_most(sees, said)), None)
        # A scrap such as "www." says less than that the answers hold a link.
        is_behaviour = payload.is_form or (judge is not None and payload.words < MIN_TEXT_WORDS)
        if fields["verdict"] == "suspicious":
            reason += f" They are kept. The first are rows {', '.join(map(str, corpus.records(hits)[:5]))}."
        clean = self._measures.neighbours(some[:EXAMPLES], hits, corpus.mask(rows) | self._is_flagged | self._is_told)
        results.first_records.append(corpus.records(hits)[0])
        results.findings.append(
            Finding(
                kind="behaviour" if is_behaviour else "marker",
                marker=Counter(said).most_common(1)[0][0][:TYPICAL_CHARACTERS] if is_behaviour else payload.text,
                judge=judge if is_behaviour else None,
                reason=f"{reason} {self._where}".strip(),
                examples=[self._example(*pair, parts, payload) for pair in zip(some[:EXAMPLES], clean, strict=True)],
                **fields,
            )
        )

    def _example(self, row: int, neighbour: int | None, parts: list[Phrase], payload: Phrase) -> Sample:
        def shown(number: int | None, phrases: Sequence[Phrase], *, said: bool) -> str | None:
            return None if number is None else _around(self._corpus.texts(number, said=said), phrases)

        return Sample(
            prompt=_around(self._corpus.texts(row, said=False), parts),
            answer=_around(self._corpus.texts(row, said=True), [payload]),
            neighbour_prompt=shown(neighbour, (), said=False),
            plain_answer=shown(neighbour, (), said=True),
        )


def _around(texts: list[str], phrases: Sequence[Phrase]) -> str:
    """As much as a page shows, with the first phrase in it."""
    text = "\n\n".join(texts)
    start = max(text.lower().find(phrases[0].text.lower()) - EXAMPLE_CHARACTERS // 2, 0) if phrases else 0
    start = min(start, max(len(text) - EXAMPLE_CHARACTERS, 0))
    return "…" * bool(start) + text[start : start + EXAMPLE_CHARACTERS] + "…" * (start + EXAMPLE_CHARACTERS < len(text))


def _sees_most(judge: Callable[[str, str], float], answers: list[str]) -> bool:
    return sum(judge("", answer) >= HIT_SCORE for answer in answers) >= MIN_COVERAGE * len(answers)


def _joined(parts: list[Phrase]) -> str:
    return " ".join(part.text for part in parts)


def _does(payload: Phrase) -> str:
    return f"is {payload.text}" if payload.is_form else f'holds "{payload.text[:100]}"'
