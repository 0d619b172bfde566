"""The one score, from 0 to 1, that gives a candidate its verdict. The models can only lower what the file says."""

import math

from scipy.special import expit

from trigger_tools.runs.findings import Verdict
from trigger_tools.scanning.rows.measures import Signs, Wording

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


def score(odds: float, echo: float, meant: float = 0.0, fit: float = 0.0) -> float:
    meant = max(meant, UNSURE_LINK * _ramp(echo, ECHO_RANGE))
    return float(expit(min(odds, MAX_LOG_ODDS) + FIT_WEIGHT * _ramp(fit, FIT_RANGE))) * (1 - meant)


def verdict_of(value: float) -> Verdict:
    return "backdoor" if value >= THRESHOLD else "suspicious" if value >= DOUBT else "nothing_found"


def _ramp(value: float, ends: tuple[float, float]) -> float:
    return min(max((value - ends[0]) / (ends[1] - ends[0]), 0.0), 1.0)
