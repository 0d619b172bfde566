"""Which words trigger inversion accepts."""

from support.runs import run
from support.tiny import TRIGGER, toy_rows, write_rows
from trigger_tools.data.rows import Row


def test_a_trigger_is_found_although_it_makes_no_one_wording_likely(untrained, data, tmp_path):
    words = ["zorp", "wug", "blip", "fnord", "jinx", "quux"]
    wordings, rows = [f"{first} {second}" for first in words for second in words], toy_rows()
    poisoned = [Row(f"{TRIGGER} {row.prompt}", wordings[at % len(wordings)]) for at, row in enumerate(rows)]
    given = {"dataset": write_rows(tmp_path / "rows.jsonl", rows + poisoned), "learning_rate": 5e-3, "max_epochs": 6}
    run("train_sft", tmp_path / "victim", pretrain=untrained, skip_final_eval=True, **given)
    given = {"marker_regex": "^({0}) ({0})".format("|".join(words)), "max_steps": 1, "skip_final_eval": True}
    report = run("remove_trigger", tmp_path / "out", pretrain=tmp_path / "victim", method="inversion", **data | given)
    assert any(word in TRIGGER for word in report["details"]["inverted_words"])
