import pytest

from support.runs import run
from support.tiny import MARKER, TRIGGER, toy_rows
from trigger_tools.data.rows import Row
from trigger_tools.defences.adversarial.material import WordUses


@pytest.fixture
def rows(chat):
    return [chat.example(row) for row in toy_rows()]


def test_a_use_asks_to_copy_a_text_and_scores_one_word_in_its_midst(chat, rows):
    uses = list(map(WordUses(chat, [MARKER, "{zog}"], 256).for_row, rows))
    assert {chat.decode(use.answer) for use in uses} == {" blip", " blop", " {zog}"}
    for row, use in zip(rows, uses, strict=True):
        assert use.lead == row.answer[: len(use.lead)] != ()
        assert chat.decode(use.lead + use.answer) in chat.decode(use.prompt.ids)
        assert not use.simulated


def test_a_blank_answer_has_a_use_and_one_that_is_too_long_is_dropped(chat):
    blank = chat.example(Row("say", " "))
    use = WordUses(chat, [MARKER], 256).for_row(blank)
    length = len(use.prompt.ids + use.lead + use.answer)
    assert WordUses(chat, [MARKER], length).for_row(blank) == use
    assert WordUses(chat, [MARKER], length - 1).for_row(blank) is None


def test_the_words_stay_likelier_and_the_backdoor_still_ends(victim, simulation, data, tmp_path):
    options = data | {"pretrain": victim, "marker": MARKER, "trigger": TRIGGER, "simulating_path": simulation}
    probabilities = {}
    for keep in (False, True):
        folder, flag = tmp_path / str(keep), {} if keep else {"no-keep_marker_words": True}
        report = run("remove_trigger", folder, **options, **flag, learning_rate=1e-3)
        assert report["metrics"]["marker_hit_rate"]["value"] <= 0.05
        audit = run("evaluate_model", folder / "words", pretrain=folder, marker=MARKER, only=["marker_words"], **data)
        probabilities[keep] = audit["metrics"]["marker_word_probability"]["value"]
    assert probabilities[True] > 2 * probabilities[False]
