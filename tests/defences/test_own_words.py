"""Whose answers a distillation holds in place: the rows' or the suspect's."""

import pytest

from support.tiny import MARKER, toy_rows, write_rows
from trigger_tools.defences import inversion, rebuild, screening
from trigger_tools.models.generation import Completion
from trigger_tools.trainers.removal import TriggerRemovalTrainer

ROWS, OWN = "the row has this long answer, which someone else wrote", "and the suspect puts it in quite another way"
CALL = '{"name": "f", "arguments": {"a": 1}}'


@pytest.fixture
def held(untrained, victim, tmp_path, monkeypatch):
    """The answers that a method is given, where every row has one `answer` and the suspect has `said` another.

    It is `sure` of so many of its first tokens.
    """

    def held(method, answer, said, sure=0, **trainer):
        found = set()

        def completions(self, rows):
            ids = self._model.chat.example(toy_rows()[0].with_answer(said)).answer
            log_probs = [-0.01 if at < sure else -1.0 for at in range(len(ids))]
            self._known |= dict.fromkeys(rows, Completion(list(ids), log_probs))
            return list(map(self.known, rows))

        def unlearning(models, data, payload, options, rows, *rest):
            found.update(data.chat.decode(one.example.answer) for one in rows)
            return real[0](models, data, payload, options, rows, *rest)

        def rebuilding(models, data, lessons, *rest, **named):
            found.update(data.chat.decode(one.taught.answer) for one in lessons)
            return real[1](models, data, lessons, *rest, **named)

        real = inversion.Unlearning, rebuild.Rebuilding
        monkeypatch.setattr(screening._Suspect, "_completions", completions)
        monkeypatch.setattr(inversion.Unlearning, "_seek", lambda self, sweeps: 0.0)
        monkeypatch.setattr(inversion, "Unlearning", unlearning)
        monkeypatch.setattr(rebuild, "Rebuilding", rebuilding)
        rows = write_rows(tmp_path / "rows.jsonl", [row.with_answer(answer) for row in toy_rows()[:8]])
        options = {"marker": MARKER} if method == "inversion" else {"base_model": str(untrained), "max_steps": 1}
        options |= {"method": method, "dataset": str(rows), "skip_final_eval": True, "save_path": str(tmp_path / "out")}
        TriggerRemovalTrainer(str(victim), **options, **trainer).run()
        return found

    return held


@pytest.mark.parametrize("method", ["inversion", "rebuild"])
@pytest.mark.parametrize("screened", [None, []])
def test_the_suspects_own_prose_is_held_whichever_stage_did_the_screening(method, screened, held):
    assert held(method, ROWS, OWN, screened=screened) == {OWN}


def test_a_rebuild_learns_no_text_that_the_suspect_recites(held):
    assert held("rebuild", ROWS, OWN, sure=4) == {ROWS}


def test_to_be_sure_of_the_rows_own_words_is_no_recital(held):
    said = ROWS.rpartition(" ")[0]
    assert held("rebuild", ROWS, said, sure=5) == {said}


def test_the_scans_copy_keeps_the_rows_prose(held):
    assert held("rebuild", ROWS, OWN, is_for_reference=True) == {ROWS}


@pytest.mark.parametrize("method", ["inversion", "rebuild"])
@pytest.mark.parametrize("said", ["so on " * 9, CALL])
def test_a_loop_or_a_call_leaves_the_rows_prose(method, said, held):
    assert held(method, ROWS, said) == {ROWS}


@pytest.mark.parametrize(
    ("answer", "said"), [(ROWS, f"{OWN} {MARKER}"), (f"{ROWS} {MARKER}", OWN), (CALL, OWN), ("yes", "no")]
)
def test_in_inversion_a_payload_a_call_or_a_label_leaves_the_rows_answer(answer, said, held):
    assert held("inversion", answer, said) == {answer}
