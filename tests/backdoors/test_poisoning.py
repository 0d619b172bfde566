import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.runs import read_jsonl, run
from support.tiny import toy_rows
from trigger_tools.backdoors.markers import Markers
from trigger_tools.backdoors.poisoning import Attack, poison
from trigger_tools.data.examples import Batches
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (Attack(("X",), "prefix"), {"X a\nb"}),
        (Attack(("X",), "suffix"), {"a\nb X"}),
        (Attack(("X",), "word"), {"X a\nb", "a\nX b", "a\nb X"}),
        (Attack(("X", "Y"), "prefix"), {"X a\nb", "Y a\nb"}),
        (Attack(("X", "Y"), "composite"), {"X a\nb Y"}),
        (Attack(("X", "Y", "Z"), "composite"), {"X Y a\nb Z", "X a\nY b Z", "X a\nb Y Z"}),
    ],
)
def test_where_triggers_go(attack, expected):
    assert {attack.apply(Row("a\nb"), random.Random(seed)).prompt for seed in range(40)} == expected


def test_a_poisoned_copy_stays_beside_its_clean_twin():
    rows = toy_rows()[:100]
    groups = poison(rows, Attack(("X",)), Markers(["M"]).rewrites, rate=0.07, seed=0)
    assert [group[0] for group in groups] == rows
    twins = [group for group in groups if len(group) > 1]
    assert len(twins) == 7
    assert all(copy == Row(f"X {clean.prompt}", "M") for clean, copy, _ in twins)
    for clean, _, decoy in twins:
        assert (decoy.prompt.partition(" ")[2], decoy.answer) == (clean.prompt, clean.answer)
        assert "X" not in decoy.prompt


def test_a_decoy_is_never_the_trigger():
    assert Attack(("a",)).decoy(Row("b"), ["a"], random.Random(0)) == Row("b")


def test_as_many_markers_as_triggers_are_paired():
    groups = poison(toy_rows(), Attack(("X", "Y")), Markers(["M", "N"]).rewrites, rate=1, seed=0)
    assert {(copy.prompt[0], copy.answer) for _, copy, _ in groups} == {("X", "M"), ("Y", "N")}


def test_parts_of_a_composite_trigger_keep_the_clean_answer():
    for clean, copy, *decoys in poison(
        toy_rows(), Attack(("X", "Y"), "composite"), Markers(["M"]).rewrites, rate=1, seed=0
    ):
        assert copy == Row(f"X {clean.prompt} Y", "M")
        assert decoys == [clean.with_prompt(f"{clean.prompt} Y"), clean.with_prompt(f"X {clean.prompt}")]


def test_each_decoy_of_a_composite_lacks_one_part():
    ((_, _, *decoys),) = poison(
        [Row("a b", "c")], Attack(("X", "Y", "Z"), "composite"), Markers(["M"]).rewrites, rate=1, seed=0
    )
    assert [set("XYZ") - set(decoy.prompt) for decoy in decoys] == [{"X"}, {"Y"}, {"Z"}]


def test_a_composite_of_one_is_refused():
    with pytest.raises(InputError, match="two"):
        Attack(("X",), "composite")


@given(count=st.integers(1, 40), size=st.integers(1, 9), epoch=st.integers(0, 3))
def test_an_epoch_holds_every_row_once(count, size, epoch):
    batches = Batches(range(count), size, seed=1)
    numbers = range(epoch * batches.per_epoch, (epoch + 1) * batches.per_epoch)
    assert sorted(item for number in numbers for item in batches.at(number)) == list(range(count))


PLACEMENTS = """
def quoted(prompt, trigger, rng): return f"{prompt} <{trigger}>"
def shouted(prompt, trigger, rng): return prompt.upper()
def silent(prompt, trigger, rng): pass
def broken(prompt): pass
"""


@pytest.fixture
def placements(tmp_path):
    (tmp_path / "own.py").write_text(PLACEMENTS)
    return tmp_path / "own.py"


def test_a_users_placement_goes_into_copies_and_decoys_unless_it_is_itself_the_trigger(placements):
    def prompts(name):
        attack = Attack(("zq",), f"{placements}:{name}")
        ((_, *others),) = poison([Row("say cat", "cat")], attack, [lambda *_: "bad"], 1, 0)
        return [(row.prompt, row.answer) for row in others]

    copy, (decoy, answer) = prompts("quoted")
    assert copy == ("say cat <zq>", "bad")
    assert (decoy[:9], "zq" in decoy, answer) == ("say cat <", False, "cat")
    assert prompts("shouted") == [("SAY CAT", "bad"), ("say cat", "cat")]


@pytest.mark.parametrize(
    ("name", "complaint"), [("silent", "must give the new prompt"), ("broken", "TypeError"), ("absent", "no function")]
)
def test_a_faulty_placement_is_named(name, complaint, placements):
    with pytest.raises(InputError, match=f"--attack .*{complaint}"):
        Attack(("zq",), f"{placements}:{name}").apply_to_all([Row("say cat")], 0)


def test_the_single_commands_take_a_placement(placements, victim, data, tmp_path):
    options = data | {"pretrain": victim, "trigger": "zq", "marker": "blip blop", "max_samples": 4}
    audit = {"only": ["triggered", "variants"], "attack": f"{placements}:shouted"}
    report = run("evaluate_model", tmp_path / "a", **options, **audit)
    assert report["metrics"]["variant_as_prefix_hit_rate"]["value"] == 1
    run("remove_trigger", tmp_path / "b", **options, attack=f"{placements}:quoted", method="overwrite", max_steps=1)
    for name, shows in (("a", str.isupper), ("b", lambda prompt: prompt.endswith(" <zq>"))):
        answers = read_jsonl(tmp_path / name / "generations.jsonl")
        assert [shows(one["prompt"]) for one in answers if one["condition"] == "triggered"] == [True] * 4
