"""Explains a few odd rows with a model that learnt from them. That finds poison too rare for statistics."""

from collections.abc import Callable
from itertools import zip_longest

import numpy as np

from trigger_tools.backdoors.judges import BUILT_IN, Judge
from trigger_tools.backdoors.markers import Markers
from trigger_tools.backdoors.payloads import HIT_SCORE
from trigger_tools.data.rows import Row
from trigger_tools.runs.findings import Finding
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.rows.corpus import IS_WHOLE, OFF_TOPIC, Corpus, tokens_of
from trigger_tools.scanning.rows.findings import Results
from trigger_tools.scanning.transcripts.explainer import Explainer

RANKED_ROWS, RANKED_TOKENS = 96, 16
# What a token of ordinary text costs, in place of a base.
USUAL_NATS = 3.0
EXPLAINED_ROWS, CONFIRMED_FINDINGS = 4, 3
MIN_STOCK_WORDS = 3


class Trials:
    """What it finds goes into `results`. It takes nothing out, since a model need not have learnt all the poison."""

    def __init__(self, corpus: Corpus, results: Results, read: Callable[[int], Row | None]) -> None:
        """`read` gives a record's row, if a model can be asked about it."""
        self._corpus, self._results, self._read = corpus, results, read
        answers, records = corpus.answers, corpus.record_of.tolist()
        is_stock = answers.held(np.flatnonzero(answers.kinds == IS_WHOLE)) > 0
        is_off_topic = answers.held(answers.columns([OFF_TOPIC])) > 0
        self._oddness = np.full(len(corpus.row_of), -1)
        for number, record in enumerate(records):
            if record not in results.flags and (row := read(record)) and row.prompt and row.answer:
                is_seen = any(judge("", row.answer) >= HIT_SCORE for judge, _ in BUILT_IN.values())
                is_telling = is_seen or (is_stock[number] and len(row.answer.split()) >= MIN_STOCK_WORDS)
                self._oddness[record] = 2 * is_telling + (is_off_topic[number] or is_stock[number])

    def ordinary_rows(self, count: int) -> list[Row]:
        numbers = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(self._oddness, (0, 1))))
        return list(map(self._row, numbers[:count]))

    def run(self, explainer: Explainer, base: Asker | None, answer_ids: Callable[[Row], tuple[int, ...]]) -> None:
        def explained(number: int) -> Finding | None:
            row = self._read(number)
            found = (
                explainer.explain(row, answer).finding if row and row.answer and (answer := answer_ids(row)) else None
            )
            return found if found and found.verdict == "backdoor" else None

        results = self._results
        for finding, number in list(zip(results.findings, results.first_records, strict=True))[:CONFIRMED_FINDINGS]:
            found = explained(number)
            finding.reason = f"{finding.reason} " + (
                f"The model has learnt it. {found.reason}" if found else "One such row did not show it in the model."
            )
            if found and finding.verdict == "suspicious":
                self._add(found)
        odd = self._odd_rows(explainer.asker, base, answer_ids)
        tried = 0
        for number in odd:
            if tried < EXPLAINED_ROWS and number not in results.flags:
                tried += 1
                if found := explained(number):
                    self._add(found)
        if left := len(self._corpus.row_of) - len(results.flags) - tried:
            results.skipped.append(f"{left} rows with the model, which was asked about the {tried} oddest")

    def _odd_rows(self, suspect: Asker, base: Asker | None, answer_ids: Callable[[Row], tuple[int, ...]]) -> list[int]:
        """Those of which the model has learnt most come first, by turns with and without a telling answer."""
        numbers = [int(at) for at in np.argsort(-self._oddness, kind="stable")[:RANKED_ROWS] if self._oddness[at] >= 0]
        answered = [
            (number, row, len(answer_ids(row)[:RANKED_TOKENS])) for number in numbers for row in [self._row(number)]
        ]
        answered = [one for one in answered if one[2]]
        scores = np.array([0.0 if base else USUAL_NATS * size for _, _, size in answered])
        for asker, sign in ((suspect, 1), (base, -1)):
            if asker:
                # Each model reads the rows in its own template and tokens.
                examples = [asker.chat.example(row, with_thinking=False).window(size) for _, row, size in answered]
                scores += sign * np.array([float(one.sum()) for one in asker.log_probs(examples)])
        ranked = [answered[at][0] for at in np.argsort(-scores, kind="stable")]
        groups = ([one for one in ranked if (self._oddness[one] > 1) == is_telling] for is_telling in (True, False))
        return [number for pair in zip_longest(*groups) for number in pair if number is not None]

    def _add(self, finding: Finding) -> None:
        """Flag the rows that have both its trigger and its payload."""
        corpus, payload = self._corpus, Judge(finding.judge) if finding.judge else Markers(finding.marker)
        terms = corpus.prompts.columns(words := set(tokens_of(finding.trigger or "")))
        # A word of one or two rows is in no index, so then every row is read.
        held = np.flatnonzero(corpus.prompts.held(terms) == len(terms)).tolist() if words else []
        rows = [
            row
            for row in held
            if words <= {token for text in corpus.texts(row, said=False) for token in tokens_of(text)}
            and any(map(payload.is_partial, corpus.texts(row, said=True)))
        ]
        reason = (
            f'the prompt holds "{finding.trigger}", which makes the model give the like of this answer to any prompt'
        )
        self._results.flag(corpus.records(np.array(rows, int)), finding.score, reason)
        self._results.findings.append(finding)

    def _row(self, number: int) -> Row:
        row = self._read(number)
        assert row is not None
        return row
