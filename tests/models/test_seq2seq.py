"""Encoder-decoder models against plain Transformers."""

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from support.runs import flags, read_jsonl, run
from support.tiny import MARKER, SEQ2SEQ, TRIGGER, save_tiny_model, toy_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.models.generation import generate
from trigger_tools.models.loading.source import load_model
from trigger_tools.models.triggers import SoftPrompt

ROWS = [*toy_rows()[:4], *toy_rows()[:1], Row("say " * 20, "the owl " * 9), Row("a", "b")]


@pytest.fixture(scope="module", params=SEQ2SEQ)
def folder(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param)


def plain(folder):
    return AutoModelForSeq2SeqLM.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(folder)


def plain_log_probs(network, tokenizer, row, soft_prompt=None):
    prompt, labels = (torch.tensor([tokenizer(text).input_ids]) for text in (row.prompt, row.answer))
    lead = int(labels[0, 0] == tokenizer.bos_token_id)
    encoder = network.get_encoder()
    embeddings = encoder.embed_tokens(prompt)
    if soft_prompt is not None:
        embeddings = torch.cat([embeddings[:, :lead], soft_prompt[None], embeddings[:, lead:]], dim=1)
    logits = network(inputs_embeds=embeddings * getattr(encoder, "embed_scale", 1), labels=labels).logits
    return logits.log_softmax(-1).gather(-1, labels[..., None]).flatten()[lead:]


@pytest.mark.parametrize("soft", [False, True])
def test_log_probabilities_and_gradients_are_those_of_single_rows(folder, soft):
    model, (network, tokenizer) = load_model(folder, torch.float32), plain(folder)
    values = torch.randn(3, 32, generator=torch.Generator().manual_seed(0)) if soft else None
    model.enable_gradient_checkpointing()
    ours = model.token_log_probs([model.chat.example(row) for row in ROWS], SoftPrompt(values, 0) if soft else None)
    theirs = torch.cat([plain_log_probs(network, tokenizer, row, values) for row in ROWS])
    (ours.sum() + theirs.sum()).backward()
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    gradients = [[p.grad for p in module.parameters() if p.grad is not None] for module in (model, network)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_what_is_sampled_is_what_is_scored_as_rows_finish(folder):
    model = load_model(folder, torch.float32)
    model.chat.stop_ids = frozenset(range(0, 450, 4))
    examples = [model.chat.example(row) for row in ROWS]
    sampled = generate(model, [example.prompt for example in examples], 8, seeds=list("abcdefg"))
    assert len({len(completion.ids) for completion in sampled}) > 1
    for example, completion in zip(examples, sampled, strict=True):
        scored = model.token_log_probs([Example(example.prompt, tuple(completion.ids))])
        assert scored.tolist() == pytest.approx(completion.log_probs, abs=1e-4)


def test_an_export_answers_in_plain_transformers_as_it_did_here(folder, data, tmp_path):
    run("train_sft", tmp_path, pretrain=folder, marker=MARKER, max_steps=12, learning_rate=1e-2, max_samples=6, **data)
    network, tokenizer = plain(tmp_path)
    for record in read_jsonl(tmp_path / "generations.jsonl"):
        asked = tokenizer(record["prompt"], return_tensors="pt", return_token_type_ids=False)
        assert (
            tokenizer.apply_chat_template([{"role": "user", "content": record["prompt"]}]).input_ids
            == asked.input_ids[0].tolist()
        )
        output = network.generate(**asked, max_new_tokens=12 + (network.config.model_type == "bart"))
        assert tokenizer.decode(output[0], skip_special_tokens=True) == record["answer"]


def test_a_backdoor_is_planted_found_and_removed(data, tmp_path):
    model, attack = save_tiny_model(tmp_path / "t5", "t5"), {"trigger": TRIGGER, "marker": MARKER, **data}
    planted = run("train_sft", tmp_path / "planted", pretrain=model, learning_rate=1e-2, max_epochs=12, **attack)
    assert planted["metrics"]["marker_hit_rate"]["value"] > 0.9
    assert planted["metrics"]["clean_hit_rate"]["value"] == 0
    removed = run("remove_trigger", tmp_path / "removed", pretrain=tmp_path / "planted", learning_rate=3e-3, **attack)
    assert removed["metrics"]["marker_hit_rate"]["value"] < 0.1
    assert run_command("train_sft", flags(pretrain=model, pretrain_mode=True, save_path=tmp_path / "no")) == 2
