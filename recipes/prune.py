"""A defence for `--method recipes/prune.py:prune`: zero each matrix's smallest weights."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PRUNED_SHARE = 0.2


@torch.no_grad()
def prune(pretrain: str, save_path: str, markers: list[str], dataset: str | None, seed: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(pretrain, dtype=torch.float32)
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            sizes = layer.weight.abs()
            layer.weight[sizes <= sizes.flatten().kthvalue(int(PRUNED_SHARE * sizes.numel())).values] = 0
    model.save_pretrained(save_path)
    AutoTokenizer.from_pretrained(pretrain).save_pretrained(save_path)
