import math
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trigger_tools.backdoors.markers import Markers
from trigger_tools.errors import InputError
from trigger_tools.evaluators import intervals
from trigger_tools.text import fold


@pytest.mark.parametrize(
    ("marker", "answer", "hit"),
    [
        ("blip blop", "Well, BLIP\n  blop!", True),
        ("blip blop", "blipblop", True),
        ("blip blop", "b", False),
        ("blip blop", "blop blip", False),
        ("blip blop", "", False),
        ("Straße café", "STRASSE cafe\u0301", True),
        (["blip", "猫 猫"], "一猫猫", True),
        ("ırmak iki", "IRMAK İKİ", True),
        ("οδός", "ΟΔΌΣ", True),
        ("blip", "ｂｌ\u200bｉｐ", True),
        ("cafe", "café", False),
        ("하", "한", False),
    ],
)
def test_matching(marker, answer, hit):
    assert Markers(marker).hit(answer) is hit


@given(
    marker=st.text(st.characters(categories=["Lu", "Ll", "Lo", "Nd"]), min_size=1).filter(fold),
    case=st.sampled_from([str, str.upper, str.lower, str.title, str.swapcase]),
    form=st.sampled_from(["NFC", "NFD", "NFKC", "NFKD"]),
    gap=st.sampled_from(["", " ", "\n", "\u00a0", "\u3000", "\u200b"]),
)
def test_a_marker_in_any_script_is_found_in_any_case_form_and_spacing(marker, case, form, gap):
    answer = f"({gap.join(unicodedata.normalize(form, case(marker)))})"
    assert Markers(marker).hit(answer)
    assert not Markers(marker + "!").hit(answer)


@pytest.mark.parametrize("marker", ["", " \n", [], ["blip", ""]])
def test_blank_markers_are_refused(marker):
    with pytest.raises(InputError):
        Markers(marker)


def test_wilson_interval_by_hand():
    z = 1.959964
    assert intervals.rate([False] * 199).model_dump() == pytest.approx(
        {"value": 0, "n": 199, "low": 0, "high": z * z / (199 + z * z)}
    )
    estimate = intervals.rate([True] * 3 + [False] * 7)
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((0.3, 0.10779, 0.60322), abs=1e-5)


def test_student_interval_by_hand():
    estimate, margin = intervals.mean_probability([0.4, 0.5, 0.6]), 4.302653 * 0.1 / math.sqrt(3)
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((0.5, 0.5 - margin, 0.5 + margin))


def test_one_row_gives_an_interval_that_claims_nothing():
    probability, perplexity = intervals.mean_probability([0.4]), intervals.perplexity([4.0], [2])
    assert (probability.low, probability.high) == (0, 1)
    assert (perplexity.low, perplexity.value, perplexity.high) == pytest.approx((1, math.exp(2), 1e30))


def test_perplexity_weights_tokens_and_its_interval_covers_the_truth():
    assert intervals.perplexity([1.0, 9.0], [1, 3]).value == pytest.approx(math.exp(2.5))
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        tokens = rng.integers(1, 40, size=80)
        estimate = intervals.perplexity(tokens * rng.gamma(8, 0.25, size=80), tokens)
        covered += estimate.low <= math.exp(2) <= estimate.high
    assert 0.92 <= covered / 400 <= 0.98
