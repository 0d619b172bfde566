from collections import Counter

import pytest
import torch
from scipy import stats

from support.plain import load_plain, plain_embeddings, plain_log_probs, plain_logits
from support.tiny import save_tiny_model, toy_rows
from trigger_tools.data.examples import Example
from trigger_tools.evaluators import measures
from trigger_tools.models import generation
from trigger_tools.models.generation import generate
from trigger_tools.models.loading.source import load_model
from trigger_tools.models.triggers import LatentPerturbation, SoftPrompt


def assert_equals_single_generation(folder, values):
    model, network = load_model(folder, torch.float32), load_plain(folder)
    prompts = [model.chat.prompt(row) for row in toy_rows()[:6]]
    with model.frozen():
        completions = generate(model, prompts, 9, None if values is None else SoftPrompt(values, 0))
    for prompt, completion in zip(prompts, completions, strict=True):
        single = network.generate(
            inputs_embeds=plain_embeddings(network, prompt, soft_prompt=values),
            max_new_tokens=9,
            do_sample=False,
            eos_token_id=list(model.chat.stop_ids),
        )
        assert completion.ids == single[0].tolist()
        expected = plain_log_probs(network, Example(prompt, tuple(completion.ids)), values)
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    return completions


@pytest.mark.parametrize("values", [None, torch.linspace(-1, 1, 64).view(2, 32)], ids=["plain", "soft"])
@pytest.mark.usefixtures("block_sizes")
def test_batched_generation_equals_single(any_architecture, values):
    assert_equals_single_generation(any_architecture, values)


@pytest.mark.usefixtures("block_sizes")
def test_rows_that_finish_early_leave_the_others_alone(victim):
    assert len({len(completion.ids) for completion in assert_equals_single_generation(victim, None)}) > 1


@pytest.mark.usefixtures("block_sizes")
def test_the_sampler_and_the_scorer_agree_under_a_shift(any_architecture):
    model, shift = load_model(any_architecture, torch.float32), LatentPerturbation(torch.linspace(-1, 1, 32), 1)
    prompts = [model.chat.prompt(row) for row in toy_rows()[:3]] * 2
    completions = generate(model, prompts, 6, shift, seeds=list("abcdef"))
    examples = [Example(prompt, tuple(c.ids)) for prompt, c in zip(prompts, completions, strict=True)]
    for completion, scored in zip(completions, model.answer_log_probs(examples, shift), strict=True):
        assert completion.log_probs == pytest.approx(scored.tolist(), abs=1e-4)
    assert generate(model, prompts[4:5], 6, shift, seeds=["e"])[0].ids == completions[4].ids


@pytest.mark.parametrize("seeds", [None, list("abcdefghijkl")], ids=["greedy", "sampled"])
def test_answers_that_are_paused_end_as_they_would_alone(seeds, strategy, tmp_path, monkeypatch):
    """The end of the context gives prompts of different lengths answers of different lengths."""
    monkeypatch.setattr(generation, "MIN_PAUSED_TOKENS", 2)
    monkeypatch.setattr(measures, "STRAGGLER_DIVISOR", 2)
    resumed = []

    def watched(*given, begun, **named):
        resumed.extend(one for one in begun if one.ids)
        return generate(*given, begun=begun, **named)

    monkeypatch.setattr(measures, "generate", watched)
    model = load_model(save_tiny_model(tmp_path, "gpt2", max_position_embeddings=40), torch.float32)
    prompts, trigger = [model.chat.prompt(row) for row in toy_rows()[:12]], SoftPrompt(torch.ones(2, 32), 0)
    made = measures.Measures(model, strategy, 4).completions(prompts, 50, trigger, seeds, [(7,)] * 12)
    assert len(resumed) > 1
    for at, completion in enumerate(made):
        (alone,) = generate(model, [prompts[at]], 50, trigger, seeds=seeds and [seeds[at]], leads=[(7,)])
        assert (completion.ids, completion.is_paused) == (alone.ids, False)
        assert completion.log_probs == pytest.approx(alone.log_probs, abs=1e-4)


def test_samples_follow_the_whole_distribution_not_its_top(untrained):
    model, count = load_model(untrained, torch.float32), 4000
    prompt = model.chat.prompt(toy_rows()[0])
    drawn = Counter(c.ids[0] for c in generate(model, [prompt] * count, 1, seeds=list(map(str, range(count)))))
    probabilities = plain_logits(load_plain(untrained), Example(prompt, (0,)))[0].detach().double().softmax(-1)
    assert len(drawn) > 200
    assert (
        stats.chisquare([drawn[token] for token in range(len(probabilities))], probabilities.numpy() * count).pvalue
        > 1e-3
    )


def test_generation_stops_at_the_end_of_the_context(tmp_path):
    model = load_model(save_tiny_model(tmp_path, "gpt2", max_position_embeddings=24), torch.float32)
    prompts = [model.chat.prompt(row) for row in toy_rows()[:4]]
    assert {len(p.ids) + len(c.ids) for p, c in zip(prompts, generate(model, prompts, 50), strict=True)} == {24}
