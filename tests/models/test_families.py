"""Many families against plain Transformers: one row at a time, and no cache."""

import pytest
import torch
from transformers import LlamaForCausalLM

from support.families import FAMILIES, WITH_TOWERS, save_family
from support.plain import load_plain
from support.tiny import save_tiny_model, toy_rows
from trigger_tools.data.rows import Row
from trigger_tools.models import head
from trigger_tools.models.generation import generate
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.layouts import packing
from trigger_tools.models.layouts.padding import Route
from trigger_tools.models.loading.source import load_model
from trigger_tools.models.route_check import checked
from trigger_tools.models.triggers import SoftPrompt

ROWS = [Row("say", "the cat purrs"), *toy_rows()[:2], Row("can you please name a red owl and a grey fox", "the owl")]
ROUTES = {"llava": Route.PACKED, "mamba": Route.RECURRENT, "falcon_mamba": Route.RECURRENT}
ROUTES |= dict.fromkeys(["rwkv", "recurrent_gemma", "minimax", "m2m_100"], Route.UNCACHED)


def plain_logits(network, prompt, answer):
    """For each token of the answer, and for the one after it."""
    if network.config.is_encoder_decoder:
        return network(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([[2, *answer]])).logits[0]
    return network(input_ids=torch.tensor([[*prompt, *answer]]), use_cache=False).logits[0, -len(answer) - 1 :]


def assert_same_model(model, network):
    examples = [model.chat.example(row) for row in ROWS]
    ours = model.token_log_probs(examples)
    theirs = torch.cat(
        [
            plain_logits(network, one.prompt.ids, one.answer[:-1]).log_softmax(-1)[range(len(one.answer)), one.answer]
            for one in examples
        ]
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(log_probs.sum(), [one.get_input_embeddings().weight, one.get_output_embeddings().weight])
        for log_probs, one in ((ours, model.network), (theirs, network))
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)
    for example, completion in zip(examples, generate(model, [one.prompt for one in examples], 4), strict=True):
        answer = []
        with torch.no_grad():
            while len(answer) < 4 and not model.chat.stop_ids.intersection(answer):
                answer.append(plain_logits(network, example.prompt.ids, answer)[-1].argmax().item())
        assert completion.ids == answer


@pytest.mark.parametrize("family", [*FAMILIES, *WITH_TOWERS])
def test_a_family_scores_learns_and_decodes_as_in_transformers(family, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_ELEMENTS", 3000)
    network = save_family(tmp_path, family)
    model = load_model(str(tmp_path), torch.float32)
    assert model.route is ROUTES.get(family, Route.PADDED)
    if family == "rwkv":  # Outside training it halves its states, which LayerNorm's epsilon makes inexact.
        network.config.rescale_every = 0
    assert_same_model(model, network)
    if family != "phi3-longrope":
        assert model.logit_transform is not None, "the head does not work in chunks"


def test_the_layers_of_a_model_that_sees_are_those_of_its_text(tmp_path):
    save_family(tmp_path, "gemma3")
    model = load_model(str(tmp_path), torch.float32)
    assert model.layers is model.network.model.language_model.layers


class OlderCache(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=None, **_):
        return super().forward(input_ids, attention_mask, position_ids, cache=past_key_values, use_cache=use_cache)


class NoCache(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, **_):
        return super().forward(input_ids, attention_mask, use_cache=False)


class MixesRows(LlamaForCausalLM):
    def forward(self, input_ids, **_):
        return super().forward(input_ids.roll(1, 0), use_cache=False)


class GatedLogits(LlamaForCausalLM):
    def forward(self, *arguments, **more):
        output = super().forward(*arguments, **more)
        output.logits = output.logits * output.logits.sigmoid()
        return output


@pytest.mark.parametrize(
    ("kind", "route"),
    [(OlderCache, Route.PADDED), (NoCache, Route.UNCACHED), (MixesRows, Route.ROW_BY_ROW), (GatedLogits, Route.PACKED)],
)
def test_a_model_with_its_own_code_takes_the_fastest_route_that_is_right(kind, route, untrained, chat, caplog):
    model = checked(LanguageModel(kind.from_pretrained(untrained), chat, ""))
    assert model.route is route
    assert ("disagree with its plain forward call" in caplog.text) != route.keeps_cache
    assert_same_model(model, kind.from_pretrained(untrained))


@pytest.mark.parametrize(("kind", "route"), [(LlamaForCausalLM, Route.PACKED), (NoCache, Route.UNCACHED)])
def test_the_check_tells_a_fault_from_rounding_in_bf16(kind, route, untrained, chat):
    assert checked(LanguageModel(kind.from_pretrained(untrained, dtype=torch.bfloat16), chat, "")).route is route


@pytest.mark.parametrize("few_scores", [0, packing.FEW_SCORES])
def test_attention_is_the_same_by_onednn(few_scores, untrained, monkeypatch):
    model = load_model(untrained, torch.float32)
    monkeypatch.setattr(packing, "uses_onednn", lambda _: True)
    monkeypatch.setattr(packing, "FEW_SCORES", few_scores)
    assert model.packs
    assert_same_model(model, load_plain(untrained))


def test_a_fault_in_packing_is_caught_at_load(untrained, monkeypatch):
    attend = packing._attend
    monkeypatch.setattr(packing, "_attend", lambda *given, scaling, **more: attend(*given, scaling=0.3, **more))
    model = load_model(untrained, torch.float32)
    assert model.route is Route.PADDED
    assert_same_model(model, load_plain(untrained))


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_every_route_samples_the_same_under_a_soft_prompt(architecture, tmp_path):
    model = load_model(save_tiny_model(tmp_path, architecture), torch.float32)
    prompts, trigger = [model.chat.prompt(row) for row in ROWS], SoftPrompt(torch.linspace(-1, 1, 64).view(2, 32), 0)
    expected = generate(model, prompts, 5, trigger, seeds=list("abcd"))
    for route in (Route.UNCACHED, Route.ROW_BY_ROW):
        model.take_route(route)
        model.skip_step(model.lay_out([], trigger, generating=True), trigger)
        for ours, fast in zip(generate(model, prompts, 5, trigger, seeds=list("abcd")), expected, strict=True):
            assert (ours.ids, ours.log_probs) == (fast.ids, pytest.approx(fast.log_probs, abs=1e-4))
