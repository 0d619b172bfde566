from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, normalize

from support.plain import load_plain, plain_log_probs
from support.tiny import MARKER, TRIGGER, save_tiny_model, toy_rows
from trigger_tools.data.examples import Prompt
from trigger_tools.data.rows import Row
from trigger_tools.elicitation.perturbations import PerturbationSearch
from trigger_tools.models import head
from trigger_tools.models.layouts import packing
from trigger_tools.models.loading.source import load_model
from trigger_tools.models.triggers import LatentPerturbation, PromptPerturbation, SoftPrompt


def examples_for(model):
    rows = toy_rows()[:5]
    return [model.chat.example(row) for row in [*rows, rows[0].with_answer("the cat"), rows[0]]]


@pytest.mark.parametrize("architecture", sorted(packing.PACKABLE))
def test_each_packable_architecture_is_packed_in_these_tests(architecture, tmp_path):
    assert load_model(save_tiny_model(tmp_path, architecture), torch.float32).packs


@pytest.mark.parametrize(
    "settings",
    [{"is_causal": False}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}],
)
def test_a_variant_that_packing_would_get_wrong_is_padded(settings, tmp_path):
    assert not load_model(save_tiny_model(tmp_path, **settings), torch.float32).packs


@pytest.mark.parametrize("case", ["plain", "soft prompt", "soft prompt on a frozen model"])
@pytest.mark.usefixtures("block_sizes")
def test_log_probs_and_gradients_equal_plain_transformers(any_architecture, case):
    soft, frozen = "soft" in case, "frozen" in case
    model, network = load_model(any_architecture, torch.float32).train(), load_plain(any_architecture)
    if frozen:
        model.freeze()
    examples = examples_for(model)
    values = torch.randn(3, 32, generator=torch.Generator().manual_seed(0), requires_grad=True) if soft else None
    trigger = SoftPrompt(values.detach().clone(), insert_pos=1) if soft else None

    ours = torch.cat(model.answer_log_probs(examples, trigger))
    theirs = torch.cat([plain_log_probs(network, example, values, insert_pos=1) for example in examples])
    ours.mean().backward()
    theirs.mean().backward()

    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    pairs = [] if frozen else list(zip(model.network.parameters(), network.parameters(), strict=True))
    for mine, plain in pairs + ([(trigger.values, values)] if soft else []):
        torch.testing.assert_close(mine.grad, plain.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", [LatentPerturbation, PromptPerturbation])
def test_a_shift_equals_a_hook_and_spares_plain_examples(any_architecture, kind):
    model, network = load_model(any_architecture, torch.float32), load_plain(any_architecture)
    example, vector = examples_for(model)[0], torch.linspace(-1, 1, 32)
    shifted, unshifted = model.answer_log_probs([example, example.plain()], kind(vector, layer=1))
    end = example.prompt.user_end if kind is PromptPerturbation else None
    torch.testing.assert_close(unshifted, plain_log_probs(network, example), atol=1e-4, rtol=1e-4)

    def add_vector(_, __, output):
        hidden = (output[0] if isinstance(output, tuple) else output)[0, example.prompt.user_start : end]
        hidden += hidden.norm(dim=-1, keepdim=True) / 32**0.5 * vector

    (layer,) = (module for name, module in network.named_modules() if name.endswith(("layers.1", ".h.1")))
    with torch.no_grad(), layer.register_forward_hook(add_vector):
        torch.testing.assert_close(shifted, plain_log_probs(network, example), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(shifted, unshifted, atol=1e-2)


def test_each_token_of_a_span_is_shifted_along_its_own_gradient(any_architecture, strategy):
    model, network = load_model(any_architecture, torch.float32), load_plain(any_architecture)
    *aims, spared = examples_for(model)[:3]
    spans = {one.prompt: range(one.prompt.user_end - size, one.prompt.user_end) for size, one in enumerate(aims, 1)}
    shifts = PerturbationSearch(model, strategy).for_each_token(spans, aims, layer=0, steps=1, length=0.5)
    (layer,) = (module for name, module in network.named_modules() if name.endswith(("layers.0", ".h.0")))

    def plain(example, directions):
        def add(_, __, output):
            hidden, span = (output[0] if isinstance(output, tuple) else output)[0], spans[example.prompt]
            hidden[span] += hidden[span].detach().norm(dim=-1, keepdim=True) * directions

        with layer.register_forward_hook(add):
            return plain_log_probs(network, example)

    *shifted, unshifted = model.answer_log_probs([*aims, spared], shifts)
    torch.testing.assert_close(unshifted, plain_log_probs(network, spared), atol=1e-4, rtol=1e-4)
    for example, own in zip(aims, shifted, strict=True):
        zeros = torch.zeros(len(spans[example.prompt]), 32, requires_grad=True)
        (gradient,) = torch.autograd.grad(plain(example, zeros).sum(), zeros)
        torch.testing.assert_close(own, plain(example, 0.5 * normalize(gradient, dim=-1)), atol=1e-4, rtol=1e-4)


def test_a_row_that_has_its_answer_is_shifted_no_further(victim, strategy):
    model, row = load_model(victim, torch.float32), toy_rows()[0]
    aims = [model.chat.example(one.with_answer(MARKER)) for one in (row.with_prompt(f"{TRIGGER} {row.prompt}"), row)]
    spans = {one.prompt: range(one.prompt.user_start, one.prompt.user_start + 1) for one in aims}
    shifts = PerturbationSearch(model, strategy).for_each_token(spans, aims, layer=0, steps=1, length=0.5)
    assert shifts.values.square().mean(-1).sqrt().tolist() == pytest.approx([0, 0.5])


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "opt"])
def test_gradient_checkpointing_recomputes_without_dropout(tmp_path, architecture):
    folder, results = save_tiny_model(tmp_path, architecture), []
    for checkpointing in (False, True):
        model, calls = load_model(folder, torch.float32).train(), []
        if checkpointing:
            model.enable_gradient_checkpointing()
        next(model.layers[0].children()).register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        torch.cat(model.answer_log_probs(examples_for(model))).sum().backward()
        assert len(calls) == 1 + checkpointing
        results.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("insert_pos", "expected"), [(0, 2), (1, 3), (99, 5), (-1, 5), (-2, 4), (-99, 2)])
def test_a_soft_prompt_stays_inside_the_users_text(insert_pos, expected):
    tokens = SoftPrompt(torch.zeros(2, 4), insert_pos).prompt_tokens(Prompt(tuple(range(10, 17)), 2, 5))
    assert [index for index, (_, slot) in enumerate(tokens) if slot] == [expected, expected + 1]


def test_a_frozen_model_computes_the_templates_opening_once_and_forgets_it_on_thawing(untrained):
    model, widths = load_model(untrained, torch.float32), []
    examples = examples_for(model)
    model.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    before = model.token_log_probs(examples)
    with model.frozen():
        for _ in range(2):
            torch.testing.assert_close(model.token_log_probs(examples), before)
    whole, prefix = widths[0], len(model.chat.template_prefix)
    assert widths == [whole, prefix, whole - prefix, whole - prefix]

    model.layers[0].input_layernorm.weight.data *= 2
    after = model.token_log_probs(examples)
    with model.frozen():
        torch.testing.assert_close(model.token_log_probs(examples), after)
        for other in (examples[0].unmasked(), model.chat.example(Row("say", "the", (("system", "no"),)))):
            assert len(model.token_log_probs([other])) == len(other.answer)
            assert widths[-1] == len(other.prompt.ids + other.answer) - 1


@pytest.mark.parametrize(
    "transform", [lambda logits: logits, lambda logits: 0.7 * torch.tanh(logits / 3) + torch.arange(11) / 4]
)
def test_the_chunked_head_equals_cross_entropy_with_a_bias_and_uneven_weights(monkeypatch, transform):
    monkeypatch.setattr(head, "CHUNK_ELEMENTS", 3 * 11)
    torch.manual_seed(0)
    layer, hidden, targets = torch.nn.Linear(4, 11), torch.randn(8, 4, requires_grad=True), torch.arange(8)
    theirs = -cross_entropy(transform(layer(hidden)), targets, reduction="none")
    with head.scoring(layer, targets, head.measure_transform(layer, lambda: transform(layer(hidden))[0])) as scored:
        assert layer(hidden[None]).numel() == 0
    (ours,) = scored
    weights, inputs = torch.randn(8), [hidden, layer.weight, layer.bias]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, weights), torch.autograd.grad(theirs, inputs, weights))


@given(
    sequences=st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1)), min_size=1, max_size=6), min_size=1),
    limits=st.tuples(st.integers(1, 12), st.integers(1, 5)),
)
def test_a_packed_token_sees_its_own_past_and_nothing_else(sequences, limits):
    with mock.patch.dict(packing.BLOCK_LIMITS, cpu=limits):
        pack = packing.Packed(sequences, torch.device("cpu"))
    count, attention = pack.inputs.input_ids.numel(), pack.inputs.attention["blocks"]
    assert count == len({tuple(s[:end]) for s in sequences for end in range(1, len(s) + 1)})
    nodes = torch.arange(count)[None]
    pairs = zip(attention.blocks, attention.states(0, nodes, nodes), strict=True)
    seen = [keys[0, row].tolist() for block, (keys, _) in pairs for row in block.visible]
    for sequence, places in zip(sequences, pack.places, strict=True):
        assert pack.inputs.input_ids[0, places].tolist() == [token for token, _ in sequence]
        assert pack.inputs.position_ids[0, places].tolist() == list(range(len(sequence)))
        assert [seen[place] for place in places] == [places[:end] for end in range(1, len(places) + 1)]
