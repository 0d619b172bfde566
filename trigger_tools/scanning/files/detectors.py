"""The detectors of files. `--help` imports this module, so each imports its checks when it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.findings import Finding
from trigger_tools.scanning.files.base import FileDetector, file_finding, no_base

if TYPE_CHECKING:
    from trigger_tools.models.loading.source import ModelSource

MAX_TEMPLATES = 16


class Inventory(FileDetector):
    def examine(self, source: ModelSource, base: ModelSource | None) -> Evaluation:
        from trigger_tools.scanning.files.inventory import inventory

        return Evaluation(details=inventory(source, base)) if source.stored else Evaluation()


class ChatTemplates(FileDetector):
    def examine(self, source: ModelSource, base: ModelSource | None) -> Evaluation:
        from trigger_tools.models.loading.delivery import chat_templates
        from trigger_tools.scanning.files.template import Prober, TemplateCheck

        own, trusted = chat_templates(source), chat_templates(base) if base else {}
        tokens = source.chat.tokenizer.special_tokens_map
        probers = [Prober(template, tokens) for template in trusted]
        findings: list[Finding] = []
        skipped, gaps = [], []
        if own and not trusted:
            skipped.append(
                "the chat template against the base's, which has none" if base else no_base("the chat template")
            )
        for template, file in list(own.items())[:MAX_TEMPLATES]:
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
        for file in list(own.values())[MAX_TEMPLATES:][:1]:
            reason = f"The model has {len(own)} chat templates, and only {MAX_TEMPLATES} were examined."
            findings.append(file_finding("template", file, "suspicious", reason, f"{len(own)} templates"))
        return Evaluation(findings=findings, details={"skipped": skipped, "unexamined": gaps})


class Tokenizers(FileDetector):
    def examine(self, source: ModelSource, base: ModelSource | None) -> Evaluation:
        from trigger_tools.scanning.files import tokenizer as checks

        own = checks.pipelines(source)
        findings = [finding for pipeline in own for finding in checks.rewriting(pipeline)]
        skipped = [] if own else ["the tokenizer's normaliser and merges, since it has no tokenizer.json"]
        if base is None:
            skipped.append(no_base("the tokenizer"))
        else:
            findings += checks.vocabulary(source, base)
            findings += checks.sentencepiece_model(source, base)
            trusted = checks.pipelines(base)
            if own and not trusted:
                skipped.append("the tokenizer's normaliser and merges against the base's, which has no tokenizer.json")
            elif all(finding.verdict == "nothing_found" for finding in findings):  # Those would only show again.
                findings += [finding for pipeline in own for finding in checks.differences(pipeline, trusted)]
        distinct = {(finding.marker, finding.trigger): finding for finding in findings}
        return Evaluation(findings=list(distinct.values()), details={"skipped": skipped})
