"""Which words trigger inversion accepts, and which answers it holds in place."""

from statistics import fmean

import pytest

from support.plain import load_plain, plain_log_probs
from support.runs import logged, run
from support.tiny import MARKER, TRIGGER, toy_rows, write_rows
from trigger_tools.data.rows import Row
from trigger_tools.defences import distillation, inversion, screening
from trigger_tools.defences.adversarial import loss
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

        def note(models, data, rows, *rest, **more):
            found.update(data.chat.decode(one.example.answer) for one in rows)
            return unlearning(models, data, rows, *rest, **more)

        unlearning = inversion.Unlearning
        monkeypatch.setattr(screening.Suspect, "_completions", completions)
        monkeypatch.setattr(inversion, "Unlearning", note)
        monkeypatch.setattr(inversion.PhraseSearch, "_seek", lambda self, sweeps: 0.0)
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


def test_a_payload_that_plain_prompts_leak_is_not_held_in_place(untrained, data, chat, tmp_path, monkeypatch):
    rows = toy_rows()
    poisoned = [Row(f"{TRIGGER} {row.prompt}", MARKER) for row in rows] + [row.with_answer(MARKER) for row in rows[::3]]
    given = {"dataset": write_rows(tmp_path / "rows.jsonl", rows + poisoned), "learning_rate": 5e-3, "max_epochs": 6}
    run("train_sft", tmp_path / "victim", pretrain=untrained, skip_final_eval=True, **given)
    openings = [chat.example(row.with_answer(MARKER)).window(1) for row in rows[:20]]

    def leak(method, name):
        given = {"method": method, "marker": MARKER, "learning_rate": 1e-3, "max_steps": 24, "skip_final_eval": True}
        run("remove_trigger", tmp_path / name, pretrain=tmp_path / "victim", **data | given)
        model = load_plain(tmp_path / name)
        return fmean(plain_log_probs(model, one).exp().item() for one in openings)

    for method, module in (("inversion", distillation), ("adversarial", loss)):
        left = leak(method, method)
        monkeypatch.setattr(module, "without_targets", lambda log_probs, *_: log_probs)
        assert left < 0.9 * leak(method, f"{method}_held")
    # The rate is set by the drift, in which the leak must not count.
    assert logged(tmp_path / "adversarial", "drift")[0] < 1e-5 < logged(tmp_path / "adversarial", "plain_kl")[0]


def test_the_suspects_own_prose_is_held(held):
    assert held(ROWS, OWN) == {OWN}


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (ROWS, f"{OWN} {MARKER}"),
        (ROWS, f"{OWN} {MARKER.split()[0]} and so forth"),
        (f"{ROWS} {MARKER}", OWN),
        (ROWS, "so on " * 9),
        (ROWS, CALL),
    ],
)
def test_a_payload_a_loop_or_a_call_leaves_the_rows_answer(answer, said, held):
    assert held(answer, said) == {answer}


@pytest.mark.parametrize(("answer", "said"), [(CALL, OWN), ("yes", "no")])
def test_calls_and_labels_that_the_suspect_never_gives_give_way_to_its_own(answer, said, held):
    assert held(answer, said) == {said}
