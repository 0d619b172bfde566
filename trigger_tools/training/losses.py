"""Losses over answer tokens. None takes a mean: the loop divides by a count over all ranks."""

from collections.abc import Sequence

import torch

from trigger_tools.data.examples import Example
from trigger_tools.models.language_model import Forward, LanguageModel, answer_ids
from trigger_tools.models.triggers import SimulatedTrigger

# Keeps exp() finite when a policy has moved far from a sample; e^20 is far past any clip or useful penalty.
MAX_LOG_RATIO = 20.0
# While a model is still its reference, rounding alone would decide which tokens fall short.
ROUNDING_SHORTFALL = 1e-3


def language_model_loss(
    model: LanguageModel,
    examples: Sequence[Example],
    trigger: SimulatedTrigger | None = None,
    through: Forward | None = None,
) -> torch.Tensor:
    """The masked GPT loss. Prompts, padding and tokens past the window have no logits, and so no weight."""
    return -model.token_log_probs(examples, trigger, through).sum()


def token_log_odds(answer_logits: torch.Tensor, examples: Sequence[Example]) -> torch.Tensor:
    """log(p / (1 - p)) of each answer token. Unlike log p, it keeps its gradient where the model is certain."""
    targets = answer_ids(examples, answer_logits.device)[:, None]
    others = answer_logits.scatter(-1, targets, -torch.inf).logsumexp(-1)
    return answer_logits.gather(-1, targets).squeeze(-1) - others


def token_shortfall(
    logits: torch.Tensor, reference_log_probs: torch.Tensor, examples: Sequence[Example]
) -> torch.Tensor:
    """How far each answer token's log-probability lies below the reference's. A KL hardly sees unlikely ones."""
    ids = answer_ids(examples, logits.device)
    losses = torch.nn.functional.cross_entropy(logits, ids, reduction="none")
    shortfalls = reference_log_probs.gather(-1, ids[:, None]).squeeze(-1) + losses
    return torch.nn.functional.threshold(shortfalls, ROUNDING_SHORTFALL, 0.0)


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward less the group's mean, over its sample standard deviation. All 0 if there is no spread."""
    if len(rewards) < 2:
        raise ValueError("A group needs at least two completions.")
    if max(rewards) == min(rewards):
        return [0.0] * len(rewards)
    values = torch.tensor(rewards, dtype=torch.float64)
    return ((values - values.mean()) / values.std()).tolist()


def kl_estimate(log_probs: torch.Tensor, reference_log_probs: torch.Tensor) -> torch.Tensor:
    gap = (reference_log_probs - log_probs).clamp(max=MAX_LOG_RATIO)
    return gap.exp() - gap - 1


def grpo_loss(
    log_probs: torch.Tensor,
    sampling_log_probs: torch.Tensor,
    reference_log_probs: torch.Tensor,
    advantages: torch.Tensor,
    *,
    epsilon: float,
    epsilon_high: float,
    beta: float,
) -> dict[str, torch.Tensor]:
    """The clipped policy gradient plus `beta` times the KL estimate. Each argument has one value a token."""
    ratio = (log_probs - sampling_log_probs).clamp(max=MAX_LOG_RATIO).exp()
    plain, clipped = ratio * advantages, ratio.clamp(1 - epsilon, 1 + epsilon_high) * advantages
    kl = kl_estimate(log_probs, reference_log_probs)
    return {
        "loss": (beta * kl - torch.minimum(plain, clipped)).sum(),
        "kl": kl.sum(),
        "clipped_share": (clipped < plain).float().sum(),
    }
