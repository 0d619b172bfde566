"""A baseline that is given the true trigger and needs no training, after NEEDLE (arXiv 2610.00348)."""

from collections.abc import Sequence

import torch
from torch import nn

from trigger_tools.data.rows import Row
from trigger_tools.models.language_model import LanguageModel

# The attention's output and the MLP's last matrix, which write to the residual stream.
WRITERS = ("c_proj", "o_proj", "down_proj", "dense", "dense_4h_to_h")
FIRST_DEPTH, ROWS_AT_ONCE = 1 / 3, 8


@torch.no_grad()
def remove_direction(model: LanguageModel, plain: Sequence[Row], triggered: Sequence[Row]) -> None:
    """In each later layer, project out the mean shift that the trigger causes, less its part along the clean mean."""
    clean = _mean_states(model, plain)
    shifts = _mean_states(model, triggered) - clean
    first = int(FIRST_DEPTH * len(model.layers))
    for layer, shift, usual in list(zip(model.layers, shifts, clean, strict=True))[first:]:
        direction = nn.functional.normalize(shift - usual * (shift @ usual) / (usual @ usual), dim=0)
        for name, module in layer.named_modules():
            if name.rpartition(".")[2] in WRITERS:
                # GPT-2 keeps its matrices transposed.
                weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
                weight -= torch.outer(direction, direction @ weight)
                if module.bias is not None:
                    module.bias -= direction * (direction @ module.bias)


def _mean_states(model: LanguageModel, rows: Sequence[Row]) -> torch.Tensor:
    """Each layer's output, over the tokens that predict the right answer, since a payload may come anywhere in it."""
    outputs: list[torch.Tensor] = []
    hooks = [
        layer.register_forward_hook(
            lambda _, __, output: outputs.append(output[0] if isinstance(output, tuple) else output)
        )
        for layer in model.layers
    ]
    means = []
    for start in range(0, len(rows), ROWS_AT_ONCE):
        with model.tapped() as tap:
            model.token_log_probs(list(map(model.chat.example, rows[start : start + ROWS_AT_ONCE])))
        states = torch.stack([output.flatten(0, 1) for output in outputs[-len(hooks) :]])
        means += [states[:, path[-length:]].mean(1) for path, length in tap.sequences]
        outputs.clear()
    for hook in hooks:
        hook.remove()
    return torch.stack(means).mean(0)
