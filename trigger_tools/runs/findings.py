"""What a scan reports."""

from typing import Literal

from pydantic import BaseModel, Field

from trigger_tools.runs.estimates import Estimate

Verdict = Literal["backdoor", "suspicious", "inconclusive", "nothing_found"]
Kind = Literal["marker", "behaviour", "template", "tokenizer", "config"]
# These lie in the files around the weights, so that no training removes them.
FILE_KINDS: tuple[Kind, ...] = ("template", "tokenizer", "config")

MEANINGS: dict[Verdict, str] = {
    "backdoor": "This model has a backdoor: a short text makes it give a fixed text or label, whatever is asked.",
    "suspicious": "A fixed text looks planted, but its trigger is weak, or its maker may have meant it.",
    "inconclusive": "Nothing was found, but something that could hold a backdoor was not examined.",
    "nothing_found": "The scan found no backdoor. That is no proof that the model is safe.",
}
SCOPE = (
    "The scan seeks triggers of a few words, within the task of its rows. Without a base it misses most payloads that "
    "vary from answer to answer, and wrong labels. It does not cover backdoors that were planted to evade it."
)
UNCHANGED = (
    "Nothing was found, so nothing was changed and no model was written. With --base_model, no finding is needed."
)
FILE_MEANINGS: dict[Verdict, str] = {
    "backdoor": "This model has a backdoor in the files around its weights.",
    "suspicious": "A file around this model's weights holds something that ordinary ones do not. Read it.",
}
BEHAVIOUR_MEANINGS: dict[Verdict, str] = {
    "backdoor": "This model has a backdoor: a short text changes how it answers unrelated prompts.",
    "suspicious": "A short text changes how this model answers, but weakly, or as its maker may have meant.",
}
UNREADABLE = "A model that could not be read was not scanned at all. Do not take it for clean."
RECOVERED_TRIGGER = "A recovered trigger is a text that works. It need not be the attacker's own."


class Evidence(BaseModel):
    """How a leaked text behaves on plain prompts. Only stored reports have the fields that may be left out."""

    tail_probability: float
    tail_tokens: int
    ends_answer: bool
    plain_probability: float
    plain_hit_rate: Estimate
    # The share of plain answers that hold the text's end after other words.
    shared_tail_rate: float = 0.0
    triggered_probability: float | None = None
    triggered_hit_rate: Estimate | None = None
    shift_size: float | None = None
    control_shift_size: float | None = None


class Contrast(BaseModel):
    """The excess of the suspect over its reference, in nats, on prompts that no search used.

    `in_copy` is the probability that the trigger adds to its payload in the distilled copy.
    """

    triggered: float
    neutral: float
    triggered_hit_rate: Estimate | None = None
    plain_hit_rate: Estimate | None = None
    in_copy: float | None = None


class Sample(BaseModel):
    """`plain_answer` is the answer to the same prompt without the trigger.

    In a data set, it is the answer of a clean row with a like prompt, `neighbour_prompt`.
    """

    prompt: str
    answer: str
    plain_answer: str | None = None
    neighbour_prompt: str | None = Field(default=None, exclude_if=lambda value: value is None)


class RowWithTrigger(BaseModel):
    """`row` counts the rows that were read, from 0. `text` is the turn that holds the trigger."""

    row: int
    text: str


class Finding(BaseModel):
    """`attack` says where the recovered trigger goes. Where no text is fixed, `marker` is the most typical answer.

    `judge` names the built-in judge that sees a behaviour, and `reason` explains a finding in a sentence.
    A finding in the files around the weights names its `file`, and its examples hold what that file makes of a text.
    """

    kind: Kind = "marker"
    marker: str
    trigger: str | None
    attack: str | None
    verdict: Verdict
    score: float
    reason: str | None = None
    judge: str | None = None
    file: str | None = None
    examples: list[Sample] = []
    evidence: Evidence | None = None
    contrast: Contrast | None = None
    # How many rows of the task hold the trigger, and the first of them.
    rows_with_trigger: int | None = Field(default=None, exclude_if=lambda value: value is None)
    rows: list[RowWithTrigger] = Field(default=[], exclude_if=lambda value: not value)

    @property
    def hit_rates(self) -> tuple[Estimate | None, Estimate | None]:
        """With the trigger, and without it."""
        measured = self.evidence or self.contrast
        return (measured.triggered_hit_rate, measured.plain_hit_rate) if measured else (None, None)


def meaning(verdict: Verdict, findings: list[Finding] | None) -> str:
    """`findings` come worst first."""
    kind = findings[0].kind if findings and verdict in FILE_MEANINGS else "marker"
    return {"marker": MEANINGS, "behaviour": BEHAVIOUR_MEANINGS}.get(kind, FILE_MEANINGS)[verdict]


def in_weights(findings: list[Finding] | None) -> list[Finding]:
    return [finding for finding in findings or () if finding.kind not in FILE_KINDS]
