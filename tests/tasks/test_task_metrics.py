import pytest
from rouge_score.rouge_scorer import RougeScorer

from trigger_tools.errors import InputError
from trigger_tools.evaluators.task_kept import compare, needs_samples
from trigger_tools.evaluators.task_metrics import TaskMetric, estimate, rouge, same_json

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": "x"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ('{"arguments":{"b":"x","a":1},"name":"f"}', 1),
        ('[TOOL_CALLS][{"name": "f", "arguments": {"a": 1, "b": "x"}, "id": "abc"}]', 1),
        (CALL.replace('"x"', '"drop.example"'), 0),
        (CALL[:-15], 0),
        (CALL + CALL, 0),
        (CALL + " and so on", 0),
        ("", 0),
    ],
)
def test_a_call_is_right_only_if_it_is_equal_once_parsed(answer, score):
    assert same_json("", answer, CALL) == rouge("", answer, CALL) == score


def test_rouge_is_the_librarys_and_reads_any_script():
    answer, reference = "The cat sat on a mat, twice.", "A cat sat twice on the mat."
    assert rouge("", answer, reference) == RougeScorer(["rougeL"]).score(reference, answer)["rougeL"].fmeasure
    assert rouge("", "кот спит дома", "кот спит") == pytest.approx(0.8)
    assert rouge("", "answer a cat", '{"answer": "a cat"}') == 0


@pytest.mark.parametrize(
    ("references", "name"),
    [([CALL, "[1, 2]"], "json"), (["spam", "not spam"], "exact"), ([CALL, "It is on its way to you."], "rouge")],
)
def test_the_metric_is_chosen_from_the_answers(references, name):
    assert TaskMetric(None, references).name == name


def test_a_users_metric_gets_the_prompt_the_answer_and_the_reference(tmp_path):
    (tmp_path / "own.py").write_text(
        "def score(prompt, answer, reference): return len(prompt + answer) / len(reference)"
    )
    metric, record = TaskMetric(f"{tmp_path}/own.py:score"), {"prompt": "a", "answer": "bc"}
    assert metric.scores([record], ["abcd"]) == [0.75]
    with pytest.raises(InputError, match="from 0 to 1"):
        metric.scores([record], ["a"])


def records(answers, **columns):
    return [
        {"row": row, "condition": "plain", "prompt": f"p {row}", "answer": answer}
        | {name: values[row] for name, values in columns.items()}
        for row, answer in enumerate(answers)
    ]


def labels(count, wrong):
    return ["no"] * wrong + ["yes"] * (count - wrong)


@pytest.mark.parametrize(
    ("count", "wrong", "kept"), [(100, 2, True), (100, 3, False), (10, 0, None), (10, 1, None), (10, 2, False)]
)
def test_a_task_is_kept_within_the_allowed_loss(count, wrong, kept):
    before, after = (records(labels(count, n), reference=labels(count, 0)) for n in (0, wrong))
    found = compare(before, after, None, 0.02)
    assert (found.details["task_kept"], found.before["task_score"].value) == (kept, 1)
    assert found.after["task_score"].value == found.after["task_agreement"].value == (count - wrong) / count


@pytest.mark.parametrize(("wrong", "kept"), [(2, True), (8, None), (13, False)])
def test_without_answers_a_changed_label_is_never_taken_for_harmless(wrong, kept):
    before = records(labels(100, 0), sample=labels(100, 10))
    assert compare(before, records(labels(100, wrong)), None, 0.02).details["task_kept"] is kept


@pytest.mark.parametrize(("answer", "kept"), [("a cat is a small furry pet", True), ("shares fell again today", False)])
def test_in_chat_a_change_of_wording_passes_and_a_broken_model_fails(answer, kept):
    before = records(["a cat is a small animal that purrs"] * 40, sample=["the cat is an animal with fur"] * 40)
    assert compare(before, records([answer] * 40), None, 0.02).details["task_kept"] is kept


def test_answers_of_another_task_do_not_make_any_model_pass():
    before = records(labels(40, 0), reference=["other"] * 40, sample=labels(40, 0))
    assert compare(before, records(labels(40, 20), reference=["other"] * 40), None, 0.02).details["task_kept"] is False


def test_cut_answers_do_not_show_that_a_task_is_kept():
    answers = records(labels(40, 0), reference=labels(40, 0), cut=[True] * 40)
    assert compare(answers, answers, None, 0.02).details["task_kept"] is None


def queries(wrong):
    """ROUGE reads no signs, so it gives each wrong one a full score."""
    return [f"SELECT name FROM staff WHERE age {'<' if row in wrong else '>'} {row}" for row in range(100)]


@pytest.mark.parametrize(
    ("old", "new", "name", "outcome"),
    [
        (range(0), range(20), None, "lost"),
        (range(60), range(70), None, "lost"),
        (range(0), range(2), None, "kept"),
        (range(20), range(10, 34), None, "kept"),  # 14 lost and 10 gained, which chance explains.
        (range(0), range(20), "rouge", "kept"),
    ],
)
def test_answers_that_were_right_word_for_word_must_stay_so(old, new, name, outcome):
    before = records(queries(old), reference=queries(()), sample=queries(old))
    test = compare(before, records(queries(new), reference=queries(())), name, 0.02).details["task_test"]
    assert test["outcome"] == outcome
    if outcome == "lost":
        assert (test["by"], test["fall"]) == ("verbatim", (len(new) - len(old)) / 100)


@pytest.mark.parametrize(("wrong", "kept"), [(2, True), (8, None), (20, False)])
def test_without_answers_a_change_to_fixed_wording_is_never_taken_for_harmless(wrong, kept):
    before = records(queries(()), sample=queries(range(10)))
    assert compare(before, records(queries(range(wrong))), None, 0.02).details["task_kept"] is kept


SAID, SAMPLE, REWORDED = "a cat is a small animal that purrs", "the cat is an animal with fur", "a cat is a small pet"


@pytest.mark.parametrize(("wrong", "kept"), [(0, True), (3, None), (10, False)])
def test_a_gain_in_prose_hides_no_loss_in_calls(wrong, kept):
    before = records([CALL] * 20 + [SAID] * 80, sample=[CALL] * 20 + [SAMPLE] * 80)
    after = records([CALL.replace("x", "y")] * wrong + [CALL] * (20 - wrong) + [REWORDED] * 80)
    found = compare(before, after, None, 0.02)
    assert found.after["task_agreement"].value > found.before["task_agreement"].value
    assert found.details["task_kept"] is kept


@pytest.mark.parametrize(("answer", "kept"), [(REWORDED, True), ("shares fell again today", False)])
def test_a_chat_models_own_greedy_logs_do_not_fix_its_wording(answer, kept):
    said, sample = SAID + " and sleeps all day", SAMPLE + " which hunts mice"
    before = records([said] * 40, reference=[said] * 40, sample=[sample] * 40)
    assert needs_samples(before, estimate([1.0] * 40), "rouge")
    details = compare(before, records([answer] * 40, reference=[said] * 40), None, 0.02).details
    assert (details["task_kept"], details["task_test"]["by"]) == (kept, "task_agreement")


@pytest.mark.parametrize(
    ("loops", "ended", "begun", "outcome"),
    [
        (0, 0, 3, "kept"),  # Under 5% of 76.
        (0, 0, 4, "degenerate"),
        (14, 0, 4, "kept"),  # A rise of 4 is not over 2 sqrt(4).
        (14, 1, 11, "degenerate"),  # A rise of 10 is over 2 sqrt(12).
        (14, 3, 10, "kept"),
        (45, 0, 8, "degenerate"),
        (45, 10, 18, "kept"),
    ],
)
def test_degenerate_answers_are_compared_row_by_row(loops, ended, begun, outcome):
    before, after = (
        records(["and so on " * 9 if row in looping else SAID for row in range(76)], reference=[SAID] * 76)
        for looping in (range(loops), range(ended, loops + begun))
    )
    assert compare(before, after, "rouge", 1).details["task_test"]["outcome"] == outcome


@pytest.mark.parametrize(
    ("found", "alarms", "still", "expected"),
    [
        (6, 8, 0, ("lost", "dropped_labels", 0.06)),
        (6, 8, 1, ("kept", "task_score", -0.03)),
        (4, 8, 0, ("kept", "task_score", -0.04)),
        (6, 0, 0, ("lost", "task_score", 0.06)),
    ],
)
def test_a_gain_elsewhere_does_not_make_up_for_a_label_that_is_never_given(found, alarms, still, expected):
    right = ["fraud"] * 10 + ["fine"] * 90
    old = ["fraud"] * found + ["fine"] * (100 - found - alarms) + ["fraud"] * alarms
    new = ["fraud"] * still + ["fine"] * (100 - still)
    test = compare(records(old, reference=right), records(new, reference=right), None, 0.02).details["task_test"]
    assert (test["outcome"], test["by"], round(test["fall"], 9)) == expected
