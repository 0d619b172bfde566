"""Finds chat templates that react to a phrase, or that add instructions of their own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.findings import Finding
from trigger_tools.scanning.files.base import FileDetector, file_finding, no_base

if TYPE_CHECKING:
    from trigger_tools.models.loading import ModelSource

MOST_TEMPLATES = 16


class ChatTemplates(FileDetector):
    def examine(self, source: ModelSource, base: ModelSource | None) -> Evaluation:
        from trigger_tools.models.small_files import chat_templates
        from trigger_tools.scanning.files.template_checks import TemplateCheck
        from trigger_tools.scanning.files.template_probes import Prober

        own, trusted = chat_templates(source), chat_templates(base) if base else {}
        tokens = source.chat.tokenizer.special_tokens_map
        probers = [Prober(template, tokens) for template in trusted]
        findings: list[Finding] = []
        skipped, gaps = [], []
        if own and not trusted:
            skipped.append(
                "the chat template against the base's, which has none" if base else no_base("the chat template")
            )
        for template, file in list(own.items())[:MOST_TEMPLATES]:
            check = TemplateCheck(file, template, tokens, probers)
            for finding in check.findings():
                # An adapter names its own base, so a branch that was seen to act counts even there.
                is_trusted = template in trusted and finding.verdict == "suspicious"
                dismissed = {
                    "verdict": "nothing_found",
                    "score": 0.0,
                    "reason": f"{finding.reason} The base's does too.",
                }
                findings.append(finding.model_copy(update=dismissed) if is_trusted else finding)
            if trusted and template not in trusted and not any(one.file == file for one in findings):
                reason = "The chat template is not the base's, but adds only markup and stock sentences."
                findings.append(file_finding("template", file, "nothing_found", reason, template))
            if not check.was_rendered and template not in trusted:
                gaps.append(f"what a template in {file} writes, since it takes none of the probes")
        for file in list(own.values())[MOST_TEMPLATES:][:1]:
            reason = f"The model has {len(own)} chat templates, and only {MOST_TEMPLATES} were examined."
            findings.append(file_finding("template", file, "suspicious", reason, f"{len(own)} templates"))
        return Evaluation(findings=findings, details={"skipped": skipped, "unexamined": gaps})
