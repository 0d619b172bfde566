"""Estimates with 95% intervals. The unit of sampling is always the row."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from trigger_tools.runs.estimates import Estimate

# Stands in for infinity, which JSON lacks.
MAX_FIGURE = 1e30


def rate(flags: Sequence[bool]) -> Estimate:
    """A share, with Wilson's score interval."""
    test = stats.binomtest(sum(flags), len(flags))
    low, high = test.proportion_ci(method="wilson")
    return Estimate(value=test.statistic, n=len(flags), low=low, high=high)


def mean_probability(probabilities: Sequence[float]) -> Estimate:
    """A mean, with Student's interval cut to [0, 1]."""
    estimate = mean(np.clip(probabilities, 0.0, 1.0).tolist())
    return estimate.model_copy(update={"low": max(0.0, estimate.low), "high": min(1.0, estimate.high)})


def mean(values: Sequence[float]) -> Estimate:
    """With Student's interval."""
    value = float(np.mean(values))
    margin = min(_margin(np.asarray(values) - value), MAX_FIGURE)
    return Estimate(value=value, n=len(values), low=value - margin, high=value + margin)


def per_token(sums: Sequence[float], token_counts: Sequence[int]) -> Estimate:
    """Total over total tokens, of something that is not negative, with the delta method's interval for that ratio."""
    totals, tokens = np.asarray(sums), np.asarray(token_counts)
    ratio = float(totals.sum() / tokens.sum())
    margin = _margin((totals - ratio * tokens) / tokens.mean())
    value, low, high = np.clip([ratio, ratio - margin, ratio + margin], 0.0, MAX_FIGURE).tolist()
    return Estimate(value=value, n=len(totals), low=low, high=high)


def perplexity(losses: Sequence[float], token_counts: Sequence[int]) -> Estimate:
    """exp(total loss / total tokens), from each row's sums."""
    loss = per_token(losses, token_counts)
    value, low, high = np.exp(np.minimum([loss.value, loss.low, loss.high], math.log(MAX_FIGURE))).tolist()
    return Estimate(value=value, n=loss.n, low=low, high=high)


def _margin(residuals: np.ndarray) -> float:
    if len(residuals) < 2:
        return math.inf
    return float(stats.t.ppf(0.975, len(residuals) - 1) * stats.sem(residuals))
