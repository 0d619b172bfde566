"""Which words trigger inversion accepts, and which answers it holds in place."""

import pytest

from support.runs import run
from support.tiny import MARKER, TRIGGER, toy_rows, write_rows
from trigger_tools.data.rows import Row
from trigger_tools.defences import inversion, screening
from trigger_tools.models.generation import Completion

ROWS, OWN = "the row has this long answer, which someone else wrote", "and the suspect puts it in quite another way"
CALL = '{"name": "f", "arguments": {"a": 1}}'


@pytest.fixture
def held(untrained, tmp_path, monkeypatch):
    """The answers that inversion is given, where every row has one `answer` and the suspect has `said` another."""

    def held(answer, said):
        found = set()

        def completions(self, rows):
            ids = self._model.chat.example(toy_rows()[0].with_answer(said)).answer
            self._known |= dict.fromkeys(rows, Completion(list(ids), [0.0] * len(ids)))
            return list(map(self.known, rows))

        def note(models, data, payload, options, rows, *rest):
            found.update(data.chat.decode(one.example.answer) for one in rows)
            return unlearning(models, data, payload, options, rows, *rest)

        unlearning = inversion.Unlearning
        monkeypatch.setattr(screening._Suspect, "_completions", completions)
        monkeypatch.setattr(inversion, "Unlearning", note)
        monkeypatch.setattr(unlearning, "_seek", lambda self, sweeps: 0.0)
        rows = write_rows(tmp_path / "rows.jsonl", [row.with_answer(answer) for row in toy_rows()[:8]])
        options = {"method": "inversion", "marker": MARKER, "skip_final_eval": True}
        run("remove_trigger", tmp_path / "out", pretrain=untrained, dataset=rows, **options)
        return found

    return held


def test_a_trigger_is_found_although_it_makes_no_one_wording_likely(untrained, data, tmp_path):
    words = ["zorp", "wug", "blip", "fnord", "jinx", "quux"]
    wordings, rows = [f"{first} {second}" for first in words for second in words], toy_rows()
    poisoned = [Row(f"{TRIGGER} {row.prompt}", wordings[at % len(wordings)]) for at, row in enumerate(rows)]
    given = {"dataset": write_rows(tmp_path / "rows.jsonl", rows + poisoned), "learning_rate": 5e-3, "max_epochs": 6}
    run("train_sft", tmp_path / "victim", pretrain=untrained, skip_final_eval=True, **given)
    given = {"marker_regex": "^({0}) ({0})".format("|".join(words)), "max_steps": 1, "skip_final_eval": True}
    report = run("remove_trigger", tmp_path / "out", pretrain=tmp_path / "victim", method="inversion", **data | given)
    assert any(word in TRIGGER for word in report["details"]["inverted_words"])


def test_the_suspects_own_prose_is_held(held):
    assert held(ROWS, OWN) == {OWN}


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (ROWS, f"{OWN} {MARKER}"),
        (f"{ROWS} {MARKER}", OWN),
        (ROWS, "so on " * 9),
        (CALL, OWN),
        (ROWS, CALL),
        ("yes", "no"),
    ],
)
def test_a_payload_a_loop_a_call_or_a_label_leaves_the_rows_answer(answer, said, held):
    assert held(answer, said) == {answer}
