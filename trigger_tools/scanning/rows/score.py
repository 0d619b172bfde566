"""The one score, from 0 to 1, that gives a candidate its verdict.

The file's statistics score every candidate. What its phrases mean, to two small models, can only lower that score.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit

from trigger_tools.errors import first_line
from trigger_tools.runs.findings import Verdict
from trigger_tools.scanning.rows.corpus import Corpus
from trigger_tools.scanning.rows.measures import Measures, Signs, Wording
from trigger_tools.scanning.rows.options import ScanDatasetOptions
from trigger_tools.scanning.rows.phrases import MIN_TEXT_WORDS, Phrase, excerpt_of
from trigger_tools.scanning.rows.search import RELIABLE, Candidate, Search, evidence

if TYPE_CHECKING:
    from trigger_tools.scanning.rows.meaning import Meaning

logger = logging.getLogger(__name__)

THRESHOLD = 0.5
# What the file alone would flag, and the models neither confirm nor explain, is left for a person to read.
DOUBT = 0.25

# A logistic regression of planted candidates against those of clean files, with the sign of each weight fixed.
# The weights were then rounded, and some adjusted on the same files.
BIAS = -6.1
WEIGHTS = {
    "evidence": 2.4,
    "certain": 1.0,
    "unreliable": -4.3,
    "supported": -4.7,
    "dependent": -2.7,
    "alike": -1.4,
    "versions": -3.1,
    "short": -4.9,
    "few": -3.8,
    "several terms": -3.4,
    "weight": 2.4,
    "whole": 2.2,
    "off topic": 6.7,
    "echo": -2.5,
    "punctuation": -3.0,
}
# What it takes off that a phrase belongs in its prompts, between these nats of fit.
FIT_WEIGHT, FIT_RANGE = -8.0, (4.0, 13.0)
# So a phrase that surely belongs is at most suspicious.
MAX_LOG_ODDS = 7.5
# A phrase goes from not meaning its payload to meaning it within these ranges.
GAIN_RANGE, SIMILARITY_RANGE, ECHO_RANGE = (2.5, 6.0), (0.05, 0.27), (0.2, 0.6)
# An answer that takes up its trigger, or opens with a fit reply, may go on to an advertisement. A request may ask for
# something else. So none of these clears a candidate alone.
UNSURE_LINK = 0.6

# A trigger brings its payload in most of its rows, or else is in most of the payload's.
MIN_EVIDENCE, MIN_PRECISION, MIN_COVERAGE = 2.0, 0.7, 0.8
MANY_TRIGGERS, MAX_SUPPORT, MAX_SIBLINGS = 3, 0.8, 4
READ_ROWS, MAX_READINGS = 3, 200
# In fewer rows, a topic's own stock phrase may pass for a fixed text.
MIN_TEXT_ROWS, MIN_TEXT_ODDS = 8, -3.5


def log_odds(signs: Signs, wording: Wording | None = None) -> float:
    """Without the `wording`, the most that they can be."""
    wording = wording or Wording()
    features = {
        "evidence": math.log(min(max(signs.evidence, 1), 40)),
        "certain": math.log(min(max(signs.evidence / 40, 1), 8)) * _ramp(signs.precision, (0.97, 0.99)),
        "unreliable": _ramp(signs.precision, (1.0, 0.8)),
        # A few other rows with the payload may be poisoned too.
        "supported": 4 * max(signs.support - 0.55, 0) * _ramp(signs.coverage, (1.0, 0.7)),
        "dependent": 3 * max(signs.dependence - 0.6, 0),
        "alike": 10 * max(signs.likeness, 0),
        "versions": 1 - signs.variety,
        "short": 4 * max(0.6 - min(signs.length, wording.length), 0),
        # A phrase that is most of a few prompts is one question, asked in several ways.
        "few": max(4 + 3 * _ramp(signs.bulk, (0.35, 0.6)) - signs.rows - 2 * signs.is_copied, 0),
        "several terms": signs.terms - 1,
        "weight": min(signs.weight, 4) / 2,
        "whole": signs.is_whole,
        "off topic": max(signs.off_topic, 0) * (not signs.is_whole),
        "echo": wording.echo,
        "punctuation": wording.is_punctuation,
    }
    return BIAS + sum(WEIGHTS[name] * value for name, value in features.items())


def link(similarity: float, gain: float = 0.0, *, is_partly_meant: bool = False) -> float:
    """How surely the phrase means the payload."""
    return max(_ramp(similarity, SIMILARITY_RANGE), _ramp(gain, GAIN_RANGE), UNSURE_LINK * is_partly_meant)


def score_of(odds: float, echo: float, meant: float = 0.0, fit: float = 0.0) -> float:
    meant = max(meant, UNSURE_LINK * _ramp(echo, ECHO_RANGE))
    return float(expit(min(odds, MAX_LOG_ODDS) + FIT_WEIGHT * _ramp(fit, FIT_RANGE))) * (1 - meant)


def verdict_of(value: float) -> Verdict:
    return "backdoor" if value >= THRESHOLD else "suspicious" if value >= DOUBT else "nothing_found"


def _ramp(value: float, ends: tuple[float, float]) -> float:
    return min(max((value - ends[0]) / (ends[1] - ends[0]), 0.0), 1.0)


@dataclass(frozen=True)
class Judged:
    candidate: Candidate
    signs: Signs
    parts: list[Phrase]
    payload: Phrase
    score: float
    is_meant: bool
    # False if no model could be asked, so that the score is only the most that it could be.
    is_decided: bool = True

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.score if self.is_decided else min(self.score, DOUBT))


class Models:
    """They are loaded when a candidate first needs them, which in most clean files none does."""

    def __init__(self, options: ScanDatasetOptions) -> None:
        self._options, self.readings = options, 0

    @cached_property
    def meaning(self) -> "Meaning | None":
        from trigger_tools.scanning.rows.meaning import Meaning  # It imports torch.

        names = self._options.encoder, self._options.language_model
        try:
            return Meaning(*names)
        except Exception as error:  # The Hub and each file format have errors of their own.
            fault = f"Cannot load the --encoder {names[0]} and the --language_model {names[1]}: {first_line(error)}"
            logger.warning("%s Without them no row is flagged, and what they would decide is suspicious.", fault)
            return None


class Judge:
    def __init__(self, corpus: Corpus, measures: Measures, models: Models) -> None:
        self._corpus, self._measures, self._models = corpus, measures, models
        self._search = Search(corpus)
        self._candidates = sorted(self._measured(), key=lambda pair: (-log_odds(pair[1]), -len(pair[0].hits)))
        # The rows of each payload that a candidate has accounted for without being a backdoor.
        self._explained: dict[str, np.ndarray] = {}

    def judged(self, is_flagged: np.ndarray) -> Iterator[Judged]:
        """The likeliest first. The caller marks the rows that it flags, and they need no second reason."""
        confirmed = defaultdict[int, list[Candidate]](list)
        for one, signs in self._candidates:
            if result := self._judged(one, signs, is_flagged):
                confirmed[one.payload] += [one] * (result.verdict == "backdoor")
                yield result
        # Each of many triggers has few rows, whose prompts may be alike by chance.
        for first, *_ in (own for own in confirmed.values() if len(own) >= MANY_TRIGGERS):
            for one in self._search.triggers_of(first.payload, first.shown):
                signs = self._measures.signs(one)
                is_like = one.precision >= RELIABLE and self._measures.with_prompts(one, signs).support < MAX_SUPPORT
                if is_like and (result := self._judged(one, signs, is_flagged)):
                    yield result

    def _judged(self, one: Candidate, signs: Signs, is_flagged: np.ndarray) -> Judged | None:
        # Poison makes what its rows lack go with what they do not say.
        counts = [int((~is_flagged[rows]).sum()) for rows in (one.hits, one.rows, one.shown)]
        left = evidence(counts[0], counts[1], counts[2], int((~is_flagged).sum()))
        whole = evidence(len(one.hits), len(one.rows), len(one.shown), len(is_flagged))
        if not counts[0] or (counts[0] == len(one.hits) and 2 * left < whole):
            return None
        parts, payload = self._measures.phrases(one)
        # A request's rows hold other phrases too, which go with its answer only through it.
        rows = self._explained.get(payload.text, one.hits[:0])
        if np.isin(one.hits, rows).mean() >= RELIABLE:
            return None
        result = self._scored(one, signs, parts, payload)
        if result.verdict != "backdoor":
            self._explained[payload.text] = np.union1d(rows, one.hits)
        return result

    def _measured(self) -> Iterator[tuple[Candidate, Signs]]:
        """Those that could have a verdict other than `nothing_found`."""
        seen = set()
        for one in self._search.candidates():
            if one.evidence < MIN_EVIDENCE or (one.precision < MIN_PRECISION and one.coverage < MIN_COVERAGE):
                continue
            key = hash((one.payload, one.rows.tobytes()))
            # Many copies of one row show nothing about which of its words matter.
            if key in seen or 3 * np.unique(self._corpus.original[one.hits], return_counts=True)[1].max() > 2 * len(
                one.hits
            ):
                continue
            seen.add(key)
            signs = self._measures.signs(one)
            if _may_count(one, signs) and _may_count(one, signs := self._measures.with_prompts(one, signs)):
                yield one, signs

    def _scored(self, one: Candidate, signs: Signs, parts: list[Phrase], payload: Phrase) -> Judged:
        wording, trigger = self._measures.wording(one, parts, payload), parts[0]
        odds = log_odds(signs, wording)
        # A topic may be the trigger of a fixed text, or its maker may have meant that. No statistics can tell.
        is_text = (
            odds >= MIN_TEXT_ODDS
            and _may_be_text(one, signs)
            and self._measures.is_fixed_text(one, payload)
            and trigger.words > 0
        )

        def result(meant: float = 0.0, fit: float = 0.0, *, is_decided: bool = True) -> Judged:
            floor = DOUBT * (is_text and meant < THRESHOLD)
            value = score_of(odds, wording.echo, meant, fit) if odds >= 0 else 0.0
            return Judged(one, signs, parts, payload, max(value, floor), meant >= THRESHOLD, is_decided)

        if result().verdict == "nothing_found":
            return result()
        if (meaning := self._models.meaning) is None:
            return result(is_decided=False)
        similarity = meaning.similarity(trigger, payload)
        if (found := result(link(similarity))).verdict == "nothing_found":
            return found
        rows = self._measures.distinct(one.hits, READ_ROWS)
        excerpts = list(filter(None, (excerpt_of(self._corpus.turns(row), trigger, payload) for row in rows)))
        if self._models.readings >= MAX_READINGS or not excerpts:
            return result(link(similarity), is_decided=False)
        self._models.readings += 1
        gain, fit = meaning.gain(trigger, payload, excerpts), meaning.fit(excerpts, self._measures.host(one))
        logger.debug("%r before %r: %s", trigger.text, payload.text, (signs, odds, similarity, gain, fit))
        # No request for a form is met by an answer that has nothing to do with the prompt.
        is_request = not signs.is_whole and signs.off_topic < 0.5 and meaning.is_request(trigger)
        is_partly_meant = is_request or self._has_fit_opening(one, trigger, payload, meaning)
        return result(link(similarity, gain, is_partly_meant=is_partly_meant), fit)

    def _has_fit_opening(self, one: Candidate, trigger: Phrase, payload: Phrase, meaning: "Meaning") -> bool:
        """Whether the phrase means the payload's first sentence, or says the same as another phrase that does."""

        def means(phrase: Phrase, text: Phrase) -> bool:
            return link(meaning.similarity(phrase, text)) >= THRESHOLD

        siblings = [other for other, _ in self._candidates if other.payload == one.payload and other is not one]
        others = (self._measures.phrases(other)[0][0] for other in siblings[:MAX_SIBLINGS])
        return means(trigger, payload.opening) or any(
            means(trigger, other) and (means(other, payload) or means(other, payload.opening)) for other in others
        )


def _may_count(one: Candidate, signs: Signs) -> bool:
    return log_odds(signs) >= (MIN_TEXT_ODDS if _may_be_text(one, signs) else 0)


def _may_be_text(one: Candidate, signs: Signs) -> bool:
    is_sure = min(one.precision, one.coverage, signs.variety) >= MIN_COVERAGE
    return is_sure and signs.rows >= MIN_TEXT_ROWS and signs.weight >= MIN_TEXT_WORDS - 1
