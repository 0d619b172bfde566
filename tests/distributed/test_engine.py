import pytest

from support import engine_check
from support.forks import assert_succeeded, fork_ranks


@pytest.mark.parametrize(("stage", "offload"), engine_check.SETTINGS)
def test_accumulation_and_clipping_on_one_rank(stage, offload):
    engine_check.check_engine_equals_plain_adamw(stage, offload)


@pytest.mark.ranks
def test_accumulation_and_clipping_on_two_ranks():
    assert_succeeded(fork_ranks(2, engine_check.check_every_setting))
