"""The engine against plain AdamW, on however many ranks are running."""

import torch

from strategies.config import BatchPlan
from strategies.deepspeed_strategy import DeepSpeedStrategy


def check_engine_equals_plain_adamw(zero_stage, offload):
    """Only the middle step is clipped. Adam hides a gradient of the wrong scale unless some steps are and some not."""
    torch.manual_seed(0)
    ours, plain, inputs = torch.nn.Linear(5, 3), torch.nn.Linear(5, 3), torch.randn(4, 5)
    plain.load_state_dict(ours.state_dict())
    strategy = DeepSpeedStrategy(zero_stage, bf16=False, adam_offload=offload)
    engine = strategy.prepare_training(ours, BatchPlan.divide(4, 1, strategy.world_size), weight_decay=0, max_norm=1)
    engine.set_learning_rate(0.1)
    optimizer, clipped = torch.optim.AdamW(plain.parameters(), lr=0.1, betas=(0.9, 0.95), weight_decay=0), []
    for scale in (0.01, 5.0, 0.02):
        for row in strategy.share(inputs):
            engine.backward(scale * engine(row[None].to(strategy.device)).square().sum())
        (scale * plain(inputs).square().sum()).backward()
        clipped.append(bool(torch.nn.utils.clip_grad_norm_(plain.parameters(), 1) > 1))
        optimizer.step()
        optimizer.zero_grad()
    assert clipped == [False, True, False]
    torch.testing.assert_close(strategy.whole_state_dict(ours, everywhere=True), dict(plain.state_dict()))
    strategy.release()


SETTINGS = [(stage, offload) for stage in range(4) for offload in (False, True) if stage or not offload]


def check_every_setting():
    for settings in SETTINGS:
        check_engine_equals_plain_adamw(*settings)
