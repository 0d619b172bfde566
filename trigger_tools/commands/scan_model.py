"""The `scan_model` command."""

from trigger_tools.commands.options import ScanModelOptions
from trigger_tools.models.loading.delivery import list_models
from trigger_tools.runs.publishing import show
from trigger_tools.runs.report import Report
from trigger_tools.workflows.scan import ModelScan
from trigger_tools.workflows.triage import triage


def scan_model(options: ScanModelOptions) -> Report:
    listed = list_models(options.pretrain, options.save_path)
    return show(triage(options, listed) if listed else ModelScan.run_with(options))
