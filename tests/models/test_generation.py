from collections import Counter

import pytest
import torch
from scipy import stats

from support.plain import load_plain, plain_embeddings, plain_log_probs, plain_logits
from support.tiny import save_tiny_model, toy_rows
from trigger_tools.data.examples import Example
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
