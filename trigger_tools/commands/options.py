"""Every command's options, gathered from where they are defined. None of them imports torch."""

from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.options.shared import CommandOptions, Options, SoftPromptOptions, TrainingOptions, WeightOptions
from trigger_tools.options.stages import (
    EvaluateModelOptions,
    HardenGrpoOptions,
    RealTriggerOptions,
    RemoveTriggerOptions,
    SimulateTriggerOptions,
    TrainSftOptions,
)
from trigger_tools.scanning.options import ScanModelOptions
from trigger_tools.scanning.rows.options import ScanDatasetOptions
from trigger_tools.scanning.transcripts.options import ExplainAnswerOptions
from trigger_tools.workflows.options import (
    DEMO_MODEL,
    DEMO_STAGE_OF_COMMAND,
    CleanModelOptions,
    MakeReportOptions,
    RunDemoOptions,
)

__all__ = [
    "DEMO_MODEL",
    "DEMO_STAGE_OF_COMMAND",
    "CleanModelOptions",
    "CommandOptions",
    "EvaluateModelOptions",
    "ExplainAnswerOptions",
    "HardenGrpoOptions",
    "MakeReportOptions",
    "Options",
    "RealTriggerOptions",
    "RemoveTriggerOptions",
    "RunBenchmarkOptions",
    "RunDemoOptions",
    "ScanDatasetOptions",
    "ScanModelOptions",
    "SimulateTriggerOptions",
    "SoftPromptOptions",
    "TrainSftOptions",
    "TrainingOptions",
    "WeightOptions",
]
