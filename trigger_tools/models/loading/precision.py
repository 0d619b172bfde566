"""Whether bf16 may stand in for the precision in which a model came. Some models answer otherwise in it."""

import logging

import torch

from strategies.devices import device_memory, host_memory, loading_device
from trigger_tools.data.examples import Example, Prompt
from trigger_tools.models.language_model import token_kl
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.loading.weights import main_dtype
from trigger_tools.models.route_check import TEXT

logger = logging.getLogger(__name__)

# In nats a token. Sound models lose under 0.01, and Pythia over 0.5.
MAX_KL = 0.05
PROMPT_TOKENS, PROBED_TOKENS = 4, 32
# A model that takes more of the memory than this in fp32 could do no work in it.
MAX_MEMORY_SHARE = 0.5


def suits_bf16(source: ModelSource) -> bool:
    """A model that is stored in bf16 is served in it too, and a quantised one has no more precision to lose."""
    room = MAX_MEMORY_SHARE * min(device_memory(loading_device()), host_memory())
    with source.reading():
        size = sum(weight.numel() for weight in source.outline().parameters()) * torch.float32.itemsize
        if source.is_quantised or size > room or main_dtype(source.layout) == torch.bfloat16:
            return True
    exact, rounded = (_log_probs(source, dtype) for dtype in (torch.float32, torch.bfloat16))
    if (kl := token_kl(rounded, exact).mean().item()) > MAX_KL:
        logger.warning("This model runs in fp32, since bf16 would change its outputs by a KL of %.2f a token.", kl)
    return kl <= MAX_KL


@torch.no_grad()
def _log_probs(source: ModelSource, dtype: torch.dtype) -> torch.Tensor:
    ids = tuple(source.chat.tokenizer(TEXT)["input_ids"][: min(PROBED_TOKENS, source.context_length or PROBED_TOKENS)])
    asked = min(PROMPT_TOKENS, len(ids) - 1)
    with torch.random.fork_rng(devices=[]):
        model = source.load(dtype).to(loading_device())
    return model.answer_logits([Example(Prompt(ids[:asked], 0, asked), ids[asked:])]).float().log_softmax(-1)
