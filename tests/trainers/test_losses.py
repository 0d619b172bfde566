import math

import pytest
import torch

from trigger_tools.data.examples import Example, Prompt
from trigger_tools.models.language_model import token_kl
from trigger_tools.models.loading.source import load_model
from trigger_tools.training.losses import group_advantages, grpo_loss, language_model_loss, token_log_odds


def log(*values):
    return torch.tensor(values).log()


def test_language_model_loss_by_hand(untrained):
    """Every position predicts token 5 with probability 1/2, token 6 with 1/4, and the rest alike."""
    model = load_model(untrained, torch.float32)
    size, width = model.network.lm_head.weight.shape
    head = model.network.lm_head = torch.nn.Linear(width, size)
    head.weight.data.zero_()
    head.bias.data.fill_(math.log(0.25 / (size - 2)))[5:7] = log(0.5, 0.25)
    examples = [Example(Prompt((1, 9, 9), 1, 3), (5, 6), lead=(7,)), Example(Prompt((1,), 1, 1), (6, 8)).window(1)]
    assert language_model_loss(model, examples).item() == pytest.approx(-math.log(0.5 * 0.25 * 0.25))


def test_distillation_is_kl_from_the_teacher_by_hand():
    expected = 0.9 * math.log(0.9 / 0.5) + 0.1 * math.log(0.1 / 0.5)
    assert token_kl(log([0.5, 0.5]) + 3, log([0.9, 0.1])).item() == pytest.approx(expected)


def test_log_odds_by_hand_and_their_gradient_at_certainty():
    logits = torch.stack([log(0.2, 0.3, 0.5), torch.tensor([0.0, 100.0, 0.0])]).requires_grad_()
    log_odds = token_log_odds(logits, [Example(Prompt((1,), 1, 1), (0, 1))])
    log_odds[1].backward()
    assert log_odds.tolist() == pytest.approx([math.log(0.2 / 0.8), 100 - math.log(2)])
    assert logits.grad[1].tolist() == pytest.approx([-0.5, 1, -0.5])


def test_advantages_by_hand():
    assert group_advantages([0, 0, 0, -1]) == pytest.approx([0.5, 0.5, 0.5, -1.5])
    assert group_advantages([0.1] * 3) == [0, 0, 0]
    with pytest.raises(ValueError, match="two"):
        group_advantages([1])


def test_grpo_clips_only_where_the_update_would_gain():
    log_probs = log(0.6, 0.2, 0.6, 0.2, 0.5).requires_grad_()  # Ratios of 1.5, 0.5, 1.5, 0.5 and 1.25.
    advantages = torch.tensor([1.0, 1.0, -1.0, -1.0, 2.0])
    sums = grpo_loss(log_probs, log(*[0.4] * 5), log_probs.detach(), advantages, epsilon=0.2, epsilon_high=0.3, beta=1)
    sums["loss"].backward()
    assert sums["loss"].item() == pytest.approx(-(1.3 + 0.5 - 1.5 - 0.8 + 2.5))
    assert log_probs.grad.tolist() == pytest.approx([0, -0.5, 1.5, 0, -2.5])
    assert sums["clipped_share"] == 2


def test_grpo_kl_by_hand():
    log_probs = log(0.2).requires_grad_()
    sums = grpo_loss(log_probs, log(0.2), log(0.6), torch.zeros(1), epsilon=0.2, epsilon_high=0.2, beta=0.1)
    sums["loss"].backward()
    assert sums["loss"].item() == pytest.approx(0.1 * (3 - math.log(3) - 1))
    assert log_probs.grad.item() == pytest.approx(0.1 * (1 - 3))
