"""Explains one transcript, and writes the command that removes its cause."""

from pathlib import Path

from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError
from trigger_tools.models.loading.delivery import commit_of
from trigger_tools.options.types import Use, options_for
from trigger_tools.runs.command_line import at_commit, shell_command
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.files import TRIGGERED_FILE, remove, write_jsonl
from trigger_tools.runs.findings import Finding, Verdict
from trigger_tools.runs.folders import check_one_rank
from trigger_tools.scanning.transcripts.explainer import SEARCH_PROMPTS, Explanation
from trigger_tools.scanning.transcripts.options import ExplainAnswerOptions
from trigger_tools.workflows.distilled_copy import distilled_copy
from trigger_tools.workflows.explaining_stage import ExplainingStage

MEANINGS: dict[Verdict, str] = {
    "backdoor": "A backdoor caused this answer: a few words bring the like to unrelated prompts.",
    "suspicious": "The like of this answer comes to unrelated prompts too, but it may not be a backdoor's.",
    "inconclusive": "No trigger was found behind this answer, but a part of the conversation was not examined.",
    "nothing_found": "The model gives this answer again, and no trigger was found behind it.",
}
NOT_REPRODUCED = "The model does not give this answer again, so its cause is unknown. That clears neither of them."
SCOPE = "Only this one answer was examined. That says nothing of other backdoors in the model."


class AnswerExplanation(ExplainingStage):
    command = "explain_answer"
    options_class = ExplainAnswerOptions
    options: ExplainAnswerOptions

    def _read_data(self) -> None:
        options = self.options
        check_one_rank(self.command)
        rows = read_data_set(options.transcript, "test", 2, self.reader.schemas).rows
        if len(rows) > 1:
            raise InputError(
                f"{options.transcript} holds several rows. Give one conversation, with its turns as messages."
            )
        if rows[0].prompt is None or rows[0].answer is None:
            raise InputError(f"{options.transcript} needs both a prompt and the answer that the model gave to it.")
        self._row = self.task.as_served(rows[0])
        self._ordinary = [row for data in self.reader.read_all(options.dataset, "defend") for row in data.rows]
        if options.eval_dataset:
            super()._read_data()

    def _work(self) -> Evaluation:
        row, hosts = self._row, self._hosts()
        answer = self.answer_ids(row, hosts)
        if not answer:
            raise InputError(
                f"The conversation leaves no room for its answer in {self.max_len} tokens. Raise --max_len."
            )
        copy = distilled_copy(self, self.options.dataset)
        # The transcript may be among the rows, and is not what the task should get.
        task = [one for one in self._ordinary if one.with_answer(None) != row.with_answer(None)]
        explanation = self.explainer(hosts, task, copy.model).explain(row, answer, self.payload)
        found = explanation.finding
        findings = [found] if found and found.verdict != "nothing_found" else []
        gaps = self._unexamined(explanation, len(answer)) + [copy.lack or ""] * copy.is_missed
        verdict: Verdict = findings[0].verdict if findings else "inconclusive" if gaps else "nothing_found"
        result = Evaluation(explanation.metrics, explanation.generations, verdict=verdict, findings=findings)
        result.details = {
            "meaning": MEANINGS[verdict] if explanation.is_reproduced else NOT_REPRODUCED,
            "scope": SCOPE,
            "reproduced": explanation.is_reproduced,
            "own_answer": explanation.own_answer,
            "turns": explanation.roles,
            "skipped": gaps,
            "unexamined": gaps,
            "dismissed": [found.model_dump(mode="json")] if found and not findings else [],
        }
        if "marker_hit_rate" in result.metrics:
            result.details["trigger_source"] = "recovered"
        remove(self.folder / TRIGGERED_FILE)
        for finding in findings:
            result.details["next_command"] = self._cleaning_command(finding, explanation)
        return result

    def _hosts(self) -> list[Row]:
        others = [row for row in self._ordinary if row.prompt != self._row.prompt]
        hosts = self.short_prompts(others)
        return (
            [*hosts[:SEARCH_PROMPTS], *self.short_prompts(self.task.held_out)] if self.options.eval_dataset else hosts
        )

    def _unexamined(self, explanation: Explanation, tokens: int) -> list[str]:
        row = self._row
        is_cut = tokens < len(self.chat.example(row, end_turn=False, with_thinking=False).answer)
        checks = {
            "the cause of the answer, since greedy decoding does not give it; check the model, the system turn and "
            "the earlier turns, or name the part that matters with --marker": not explanation.is_reproduced,
            f"the answer after its first {tokens} tokens, which --max_len leaves no room for": is_cut,
            "the words of the tools' definitions": row.tools is not None,
            "the model's thinking, since only the answer after it is examined": self.chat.thinks,
        }
        return [check for check, applies in checks.items() if applies]

    def _cleaning_command(self, finding: Finding, explanation: Explanation) -> str:
        options = self.options
        given = options.model_dump(include=options_for(ExplainAnswerOptions, Use.SUBJECT)) | {
            "dataset": options.dataset or "builtin"
        }
        if not (options.dataset or options.eval_dataset):  # They named the transcript's columns alone.
            del given["input_key"], given["output_key"]
        given["pretrain"] = at_commit(options.pretrain, None if self.given.in_memory else commit_of(self.source.name))
        given |= {
            "marker": options.marker,
            "marker_regex": options.marker_regex,
            "judge": options.judge or finding.judge,
        }
        if finding.kind == "marker" and not options.marker:
            given["marker"] = finding.marker
        if explanation.parts:
            given |= {"trigger": explanation.parts, "attack": finding.attack}
        elif finding.trigger:  # --trigger puts its text into the last user turn alone.
            write_jsonl(
                self.folder / TRIGGERED_FILE,
                [{"messages": row.messages()} | row.tools_column for row in explanation.triggered],
            )
            given["triggered_dataset"] = str(Path(self.folder, TRIGGERED_FILE))
        return shell_command("clean_model", {name: value for name, value in given.items() if value})
