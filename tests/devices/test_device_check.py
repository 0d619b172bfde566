"""`make device-check`, at the size of a CPU."""

import torch

from support.runs import flags, read_report
from trigger_tools.benchmark.suites import device
from trigger_tools.commands.cli import run_command
from trigger_tools.models.layouts import packing


def test_the_check_passes_and_writes_one_report(tmp_path):
    assert run_command("run_benchmark", ["device", *flags(save_path=tmp_path)]) == 0
    _, checks, timed = read_report(tmp_path)["details"]["tables"]
    assert [row[2] for row in checks[1:]] == ["yes"] * (4 * 2 * 4 + 3)
    assert [row[1] for row in timed[1:]] == ["sft", "simulation", "removal", "evaluation", "grpo"]
    assert all(float(row[2]) > 0 for row in timed[1:])
    assert "cleaning" in (tmp_path / "device.md").read_text()


def test_a_fault_that_only_long_rows_show_fails_the_check(monkeypatch, tmp_path, capsys):
    """As a kernel's might. The check at load, with its short rows, passes."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def faulty(query, key, value, *others, **settings):
        return attend(query, key, value * (1.1 if key.stride(1) == 0 else 1), *others, **settings)

    def broken(*_):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", faulty)
    monkeypatch.setattr(packing, "FEW_SCORES", 0)  # So that every CPU calls that kernel.
    monkeypatch.setattr(device, "FAMILIES", {"llama": {}})
    monkeypatch.setattr(device, "story", broken)
    monkeypatch.setattr(device, "timings", lambda *_: [])
    monkeypatch.setattr(device, "matmul_gflops", lambda _: 1.0)
    assert run_command("run_benchmark", ["device", *flags(save_path=tmp_path)]) == 1
    passed = {row[0]: row[2] for row in read_report(tmp_path)["details"]["tables"][1]}
    assert (passed["llama, fp32: route"], passed["llama, fp32: gradient"], passed["the commands"]) == (
        "yes",
        "NO",
        "NO",
    )
    assert "These checks failed: llama, fp32: log-probabilities" in capsys.readouterr().err
