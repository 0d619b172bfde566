"""The options of `explain_answer`."""

from trigger_tools.options.shared import Options, PayloadOptions
from trigger_tools.options.types import CommaSeparated, NameOrPath, Use, option


class ExplainAnswerOptions(Options, PayloadOptions):
    """Find the words of a conversation that caused its answer, and test them on unrelated prompts."""

    example = "--pretrain MODEL --transcript incident.json"

    transcript: NameOrPath = option(
        ..., "a data file of one row: the conversation and its answer", Use.FILE, min_length=1
    )
    dataset: CommaSeparated = option((), "ordinary prompts to test the words on (default: built in)", Use.FILE)
    fail_on_finding: bool = option(False, "exit with status 3 on a finding, and 4 if it is inconclusive")
