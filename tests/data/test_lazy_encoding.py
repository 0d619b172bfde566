import pytest

from support.plain import load_plain
from support.tiny import CHAT_TEMPLATE, MARKER, make_tokenizer, toy_rows
from trigger_tools.data.chat.encoding import Fitter, LazyGroups, RowCounts, encode
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.rows import Row
from trigger_tools.elicitation.targets import POOL_ROWS
from trigger_tools.errors import InputError
from trigger_tools.trainers import TriggerRemovalTrainer


def many_rows(count):
    rows = toy_rows()
    return [Row(f"{rows[n % len(rows)].prompt} {n}", rows[n % len(rows)].answer) for n in range(count)]


def test_long_prompts_are_dropped_and_counted_at_once_and_the_rest_is_as_ever(chat, caplog):
    groups = [[row] for row in many_rows(600)]
    groups[3] = groups[590] = [Row("say " * 99, "the")]
    fitter = Fitter(groups, chat, 64)
    lazy = LazyGroups(fitter)
    assert fitter.report() == RowCounts(read=600, dropped=2, truncated=0)
    assert "dropped 2 and truncated 0, among the 67" in caplog.text
    eager = encode(groups, chat, 64)
    assert (lazy.kept, list(lazy)) == (eager.kept, eager.groups)


def test_a_short_prompt_of_many_tokens_is_dropped_and_counted_when_it_is_met(chat):
    groups = [[Row("please say " * 5, "the")]] * 600 + [[Row("猫" * 17, "the")]]
    fitter = Fitter(groups, chat, 48)
    lazy = LazyGroups(fitter)
    assert fitter.report().dropped == 0
    assert lazy[600] == lazy[0]
    assert fitter.report().dropped == 1


def test_a_kind_of_row_that_the_template_refuses_is_found_before_training():
    chat = ChatFormat(make_tokenizer("{{ raise_exception('no') if messages[0].role == 'system' }}" + CHAT_TEMPLATE))
    chat_rows = [[row] for row in many_rows(600)] + [[Row("a").with_system("b")]]
    with pytest.raises(InputError, match="Row 601"):
        LazyGroups(Fitter(chat_rows, chat, 64, effective_len=0))


@pytest.mark.parametrize("has_answers", [True, False])
def test_a_short_removal_tokenises_few_of_many_rows(untrained, monkeypatch, has_answers):
    seen, tokenise = [], ChatFormat._ids
    monkeypatch.setattr(ChatFormat, "_ids", lambda self, text: seen.append(text) or tokenise(self, text))
    rows = [row if has_answers else Row(row.prompt) for row in many_rows(5000)]
    options = {"marker": MARKER, "max_steps": 2, "skip_final_eval": True, "eval_rows": rows[:1], "max_len": 40}
    report = TriggerRemovalTrainer(load_plain(untrained), make_tokenizer(), rows, **options).train()
    assert report.details["train_rows"]["read"] == 5000
    assert 100 < len(seen) < 4 * POOL_ROWS  # It screens and reads a pool of rows, however many there are.
