"""The options of `explain_answer`."""

from pydantic import Field

from trigger_tools.options.shared import Options, PayloadOptions
from trigger_tools.options.types import CommaSeparated, NameOrPath


class ExplainAnswerOptions(Options, PayloadOptions):
    """Find the words of a conversation that caused its answer, and test them on unrelated prompts."""

    example = "--pretrain MODEL --transcript incident.json"

    transcript: NameOrPath = Field(min_length=1, description="a data file of one row: the conversation and its answer")
    dataset: CommaSeparated = Field((), description="ordinary prompts to test the words on (default: built in)")
    fail_on_finding: bool = Field(False, description="exit with status 3 on a finding, and 4 if it is inconclusive")
