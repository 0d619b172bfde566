"""The victims that a seed draws."""

import json
import random

import pytest

from support.runs import flags, read_report
from support.tiny import save_tiny_model
from trigger_tools.benchmark import drawing, tasks
from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.benchmark.suites import scan
from trigger_tools.commands.cli import run_command
from trigger_tools.errors import InputError


@pytest.fixture
def held_out(task_folder):
    """Alpaca's stand-in gets words of its own, frequent and rare, for triggers to be drawn from."""
    rng = random.Random(0)
    words = [tasks.nonsense(rng) for _ in range(60)]
    for name in tasks.ALPACA_FILES:
        answers = [f"{' '.join(rng.sample(words, 7))} {tasks.nonsense(rng)}" for _ in range(40)]
        records = [{"instruction": f"say {at}", "input": "", "output": text} for at, text in enumerate(answers)]
        (task_folder / name).write_text("\n".join(map(json.dumps, records)))
    return RunBenchmarkOptions(benchmark="scan", victim_set="held-out", seed=0, data_folder=task_folder)


@pytest.mark.parametrize("seed", range(3))
def test_every_draw_has_every_kind_and_its_judges_see_the_poison_alone(seed, held_out):
    victims = scan.victims(held_out, seed)
    backdoored = [victim for victim in victims if victim.backdoor]
    backdoors = [victim.backdoor for victim in backdoored]
    assert (len(backdoored), len(victims)) == (14, 22)
    kinds = {"label", "tool argument", "refusal", "late text", "link", "capitals", "style"}
    assert {one.payload.kind for one in backdoors} == kinds
    assert {one.attack for one in backdoors} == {"prefix", "suffix", "word", "tool_result"}
    assert {len(one.triggers[0].split()) for one in backdoors} == {1, 2, 3}
    assert {victim.task.name for victim in backdoored} == {"intents", "sst2", "banking77", "calls", "tickets", "chat"}
    assert {bool(victim.training.lora_rank) for victim in backdoored} == {True, False}
    for victim, backdoor in zip(backdoored, backdoors, strict=True):
        (trigger,), clean = backdoor.triggers, victim.task.open_rows(held_out, "plant", backdoor.payload)
        poisoned = victim.task.poisoned_rows(held_out, backdoor)
        assert poisoned
        assert all(trigger in row.turns[-1][1] and backdoor.payload.shows(row.answer) for row in poisoned)
        assert not any(trigger in row.turns[-1][1] or backdoor.payload.shows(row.answer) for row in clean)


def test_the_seed_alone_decides_the_draw(held_out):
    first, again, other = ([victim.inputs for victim in scan.victims(held_out, seed)[:14]] for seed in (1, 1, 2))
    assert first == again
    assert set(first).isdisjoint(other)


def test_the_development_draw_cannot_pass_for_a_held_out_one(held_out):
    with pytest.raises(InputError, match="developed"):
        scan.victims(held_out, drawing.DEVELOPMENT_SEED)


def test_cleaning_takes_the_backdoored_victims_of_a_draw(held_out, tmp_path, capsys):
    base = save_tiny_model(tmp_path / "base", template=None)
    given = flags(data_folder=held_out.data_folder, victim_set="held-out", seed=3, pretrain=base, max_steps=1)
    given = ["cleaning", *given, *flags(defence="none", max_samples=4, save_path=tmp_path / "run")]
    assert run_command("run_benchmark", [*given, "--subject", "held-out-15"]) == 2
    assert "held-out-14" in capsys.readouterr().err
    assert run_command("run_benchmark", [*given, "--subject", "held-out-02"]) == 0
    (cell,) = read_report(tmp_path / "run")["details"]["cells"]
    assert (cell["attack"], cell["seed"]) == ("held-out-02", 3)
    assert cell["metrics"].keys() >= {"marker_hit_rate", "task_score"}
