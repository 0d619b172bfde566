"""The `clean_model` command."""

from trigger_tools.commands.options import CleanModelOptions
from trigger_tools.runs.publishing import show
from trigger_tools.runs.report import Report
from trigger_tools.workflows.clean.cleaning import clean


def clean_model(options: CleanModelOptions) -> Report:
    return show(clean(options))
