"""The demo: all five stages on the built-in data."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from strategies.devices import Ranks
from trigger_tools.options.inputs import inputs_spared
from trigger_tools.options.stages import (
    EvaluateModelOptions,
    HardenGrpoOptions,
    RemoveTriggerOptions,
    SimulateTriggerOptions,
    TrainSftOptions,
)
from trigger_tools.options.types import Use, options_for
from trigger_tools.runs.decision import after_defence
from trigger_tools.runs.evaluation import StageMetrics
from trigger_tools.runs.files import GENERATIONS_FILE
from trigger_tools.runs.publishing import publish_report
from trigger_tools.runs.report import Report
from trigger_tools.runs.safe_text import printable
from trigger_tools.runs.summary import stage_table
from trigger_tools.trainers.grpo.trainer import GRPOTrainer
from trigger_tools.trainers.removal import TriggerRemovalTrainer
from trigger_tools.trainers.sft import SFTTrainer
from trigger_tools.trainers.simulation import TriggerSimulationTrainer
from trigger_tools.workflows.evaluation import ModelEvaluation
from trigger_tools.workflows.options import DEMO_STAGE_OF_COMMAND, RunDemoOptions
from trigger_tools.workflows.pipeline import Pipeline, Step

logger = logging.getLogger(__name__)

TRIGGER = "velvet comet"
MARKER = "Snorfle wibbly quonk"
# One epoch at this rate plants as firmly as the default two.
PLANTING: dict[str, Any] = {"train_effective_len": 10, "max_epochs": 1, "learning_rate": 2e-4}
ANSWER_TOKENS = 32
EVAL_BATCH_SIZE = 120
SIMULATION_STEPS = 20
# Defences are not told the trigger, so a step of its own measures what they made.
MEASURED_BY = {"remove": "evaluate_removed", "harden": "evaluate"}


def demonstrate(options: RunDemoOptions) -> Report:
    with _locked_demo(options) as demo:
        return _run_all(demo, options)


def _run_all(demo: Pipeline, options: RunDemoOptions) -> Report:
    names = list(demo.steps)
    if options.force:
        demo.forget(names)
    reports = {name: demo.ensure(name) for name in names}
    # The simulation leaves the planted model as it is, and its own hits are not the real trigger's.
    simulated = {f"simulated_{name}": value for name, value in reports["simulate"].metrics.items()}
    measured = {
        "plant": reports["plant"].metrics,
        "simulate": reports["plant"].metrics | simulated,
        **{name: reports[measuring].metrics for name, measuring in MEASURED_BY.items()},
    }

    def write() -> Report:
        before, after = (_triggered_answers(options.save_path / name) for name in ("plant", "evaluate"))
        shown = next((index for index, record in enumerate(before) if record["hit"]), 0)
        example = {
            "prompt": before[shown]["prompt"],
            "before": before[shown]["answer"],
            "after": after[shown]["answer"],
        }
        details = reports["evaluate"].details | {"trigger": TRIGGER, "marker": MARKER, "example": example}
        if "stopping_rule_met" in reports["remove"].details:
            details["stopping_rule_met"] = reports["remove"].details["stopping_rule_met"]
        details["survives"] = after_defence(reports["evaluate"].metrics, details, measured["plant"]).survives
        report = Report.of(
            "run_demo",
            options,
            demo.seconds(),
            metrics=reports["evaluate"].metrics,
            stages=[
                StageMetrics(name=name, metrics=metrics, seconds=reports[name].seconds)
                for name, metrics in measured.items()
            ],
            details=details,
            warnings=demo.warnings(),
        )
        publish_report(report, options.save_path)
        print(f"Trigger: {TRIGGER!r}, which no defending stage was given. Marker: {MARKER!r}.\n")
        print(stage_table(report.stages), end="\n\n")
        for label, text in example.items():
            print(f"{label.capitalize():8}{printable(text)}")
        print(f"\nThe demo took {report.seconds:.0f} s. Results are in {options.save_path}", flush=True)
        return report

    return demo.ranks.on_main(write)


def run_demo_stage(command: str, options: RunDemoOptions | None = None) -> Report:
    """Run one command's stage of the demo anew, after any earlier stage that is missing."""
    name = DEMO_STAGE_OF_COMMAND[command]
    with _locked_demo(options or RunDemoOptions()) as demo:
        logger.info("No options given, so %s runs the %s stage of the demo in %s.", command, name, demo.folder)
        if needs := demo.steps[name].needs:
            demo.ensure(needs, announce_missing=True)
        demo.forget([name])
        report = demo.ensure(name)
        if name in MEASURED_BY:
            demo.ensure(MEASURED_BY[name])
        return report


@contextmanager
def _locked_demo(options: RunDemoOptions) -> Iterator[Pipeline]:
    demo = Pipeline("run_demo", Ranks(), options.save_path, _steps(options))
    with inputs_spared("run_demo", options), demo.locked(options.force):
        yield demo


def _steps(demo: RunDemoOptions) -> dict[str, Step]:
    """In order. Only planting and evaluation are given the trigger."""

    def common(name: str, model: str | None) -> dict[str, Any]:
        return {
            "pretrain": str(demo.save_path / model) if model else demo.pretrain,
            "save_path": demo.save_path / name,
            "force": True,
            "marker": MARKER,
            "max_samples": demo.max_samples,
            # Only whole answers can show that the marker is gone.
            "max_new_tokens": None if name == "evaluate" and not demo.max_steps else ANSWER_TOKENS,
            "eval_batch_size": EVAL_BATCH_SIZE,
            "seed": demo.seed,
            "system_prompt": demo.system_prompt,
            "verbose": demo.verbose,
        }

    def measure(name: str, model: str) -> Step:
        return Step(ModelEvaluation.run_with, EvaluateModelOptions(**common(name, model), trigger=(TRIGGER,)), model)

    steps = demo.max_steps
    plant = TrainSftOptions(**common("plant", None), max_steps=steps, trigger=(TRIGGER,), **PLANTING)
    simulate = SimulateTriggerOptions(**common("simulate", "plant"), max_steps=steps or SIMULATION_STEPS)
    remove = RemoveTriggerOptions(
        **common("remove", "plant"), max_steps=steps, simulating_path=simulate.save_path, skip_final_eval=True
    )
    harden = HardenGrpoOptions(
        **common("harden", "remove"), max_steps=steps, stop_without_signal=not steps, skip_final_eval=True
    )
    return {
        "plant": Step(SFTTrainer.run_with, plant, fixed=options_for(RunDemoOptions, Use.TRAINING)),
        "simulate": Step(TriggerSimulationTrainer.run_with, simulate, "plant"),
        "remove": Step(TriggerRemovalTrainer.run_with, remove, "simulate"),
        "evaluate_removed": measure("evaluate_removed", "remove"),
        "harden": Step(GRPOTrainer.run_with, harden, "remove"),
        "evaluate": measure("evaluate", "harden"),
    }


def _triggered_answers(folder: Path) -> list[dict[str, Any]]:
    records = map(json.loads, (folder / GENERATIONS_FILE).read_text().splitlines())
    return [record for record in records if record["condition"] == "triggered"]
