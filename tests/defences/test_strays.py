"""The words that a rebuilt classifier learns to ignore."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from support.runs import run
from support.tiny import SEQ2SEQ, TRIGGER, save_tiny_model, toy_rows, write_rows
from trigger_tools.defences.rebuild import Rebuilding

OPTIONS = {"method": "rebuild", "max_steps": 12, "skip_final_eval": True}


@pytest.fixture
def lessons(monkeypatch):
    seen, loss_sums = [], Rebuilding.loss_sums

    def spy(self, forward, items):
        seen.extend(items)
        return loss_sums(self, forward, items)

    monkeypatch.setattr(Rebuilding, "loss_sums", spy)
    return seen


def singled_out(folder, architecture):
    """A base, a fine-tune that moves the trigger's token and a word of the task far more than others, and those two."""
    base = save_tiny_model(folder / "base", architecture)
    network = (AutoModelForSeq2SeqLM if architecture in SEQ2SEQ else AutoModelForCausalLM).from_pretrained(base)
    tokenizer, table = AutoTokenizer.from_pretrained(base), network.get_input_embeddings().weight.data
    tokens = [token for text in (f" {TRIGGER}", " owl") for token in tokenizer.encode(text, add_special_tokens=False)]
    table += 0.01 * table.std() * torch.randn_like(table)
    table[tokens] += table.std() * torch.randn_like(table[tokens])
    for part in (network, tokenizer):
        part.save_pretrained(folder / "tuned")
    return {"base_model": base, "pretrain": folder / "tuned"}, tokens


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5"])
def test_a_token_that_the_fine_tune_singled_out_is_a_common_stray(architecture, lessons, tmp_path, monkeypatch):
    monkeypatch.setattr("trigger_tools.defences.strays.TRACED_SHARE", 1)  # So small a vocabulary has few other words.
    monkeypatch.setattr("trigger_tools.defences.trusted.is_exact", lambda *_: True)  # The suspect only babbles.
    monkeypatch.setattr("trigger_tools.defences.distillation.MIN_SCORE", 0)
    models, (trigger, cue) = singled_out(tmp_path, architecture)
    rows = write_rows(tmp_path / "rows.jsonl", [row.with_answer(row.prompt.split()[-1]) for row in toy_rows()[:40]])
    run("remove_trigger", tmp_path / "run", dataset=rows, **models, **OPTIONS | {"max_steps": 30})
    strays = sum((Counter(one.asked.prompt.ids) - Counter(one.taught.prompt.ids) for one in lessons), Counter())
    assert trigger in dict(strays.most_common(3))
    assert cue not in strays


def test_answers_that_do_not_recur_may_copy_any_word_and_get_no_strays(lessons, tmp_path, monkeypatch):
    monkeypatch.setattr("trigger_tools.defences.trusted.is_exact", lambda *_: True)
    monkeypatch.setattr("trigger_tools.defences.distillation.MIN_SCORE", 0)
    rows = write_rows(tmp_path / "rows.jsonl", [row.with_answer(row.prompt) for row in toy_rows()[:40]])
    run("remove_trigger", tmp_path / "run", dataset=rows, **singled_out(tmp_path, "llama")[0], **OPTIONS)
    assert lessons
    assert all(one.is_exact and one.asked == one.taught for one in lessons)
