"""The stages of `clean_model`, and the options that each is given."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.defences.registry import defence_of
from trigger_tools.memory.fitting import Fitting
from trigger_tools.models.loading import trusted_base
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.options.defences import Method, settings_of
from trigger_tools.options.shared import Options, PayloadOptions
from trigger_tools.options.stages import (
    EvaluateModelOptions,
    HardenGrpoOptions,
    RemoveTriggerOptions,
    TriggerTestOptions,
)
from trigger_tools.options.types import Use, options_for, validated
from trigger_tools.runs.details import Screened
from trigger_tools.runs.findings import Finding
from trigger_tools.scanning.options import ScanModelOptions
from trigger_tools.stage import DEFAULT_MAX_LEN, Stage, load_settings
from trigger_tools.trainers.grpo.trainer import GRPOTrainer
from trigger_tools.trainers.removal import TriggerRemovalTrainer
from trigger_tools.training.weights import TrainedWeights
from trigger_tools.workflows.clean.files import CopyOptions, ModelCopy
from trigger_tools.workflows.evaluation import ModelEvaluation
from trigger_tools.workflows.options import CleanModelOptions
from trigger_tools.workflows.pipeline import Step
from trigger_tools.workflows.scan import ModelScan

REAL_TRIGGER = TriggerTestOptions.model_fields.keys() - PayloadOptions.model_fields
# A found trigger is trained out of a rebuilt model in a stage whose name ends so.
REMNANT = "_remnant"


def measurable(findings: Sequence[Finding]) -> list[Finding]:
    """Those whose trigger --attack can place, which it cannot in an earlier turn."""
    return [one for one in findings if one.trigger and not (one.attack or "").startswith("earlier")]


class CleaningSteps:
    """Only measuring is given a trigger: the user's, or else the best one that the scan recovered.

    Each step reads the model that the step `after` made, or without one the suspect.
    """

    def __init__(self, options: CleanModelOptions, folder: Path, work: Path) -> None:
        self._options = options
        self._work = work
        self._given = options.model_dump(exclude_unset=True, exclude_none=True)
        # Options that cannot work together are refused now, and not after a scan.
        self.suspect = ModelSource(options.pretrain, load_settings(options))
        self._weights = TrainedWeights(options, self.suspect, folder)
        parts = (options.image_encoder, options.bridge, options.language_model)
        self._carries_adapter = self._weights.has_adapter and "trained" not in parts
        self.base = self._base(folder)

    def check_memory(self, method: Method) -> None:
        """Refuse now, and not after a scan, a removal that could not fit."""
        options = self._options
        strategy = DeepSpeedStrategy(options.zero_stage, options.bf16, options.adam_offload, options.fp16)
        workload = defence_of(method).workload(options.sample_tokens, self.suspect)
        workload = replace(workload, window=workload.window or options.sample_tokens)
        Fitting(options, self.suspect, strategy, workload).fit((), options.max_len or DEFAULT_MAX_LEN, 1)

    def scan(self, name: str, after: str | None, copy: Path | bool) -> Step:
        step = self._step(ModelScan, self._shared(ScanModelOptions, name, after), after, Use.SCANNING)
        return replace(step, command=partial(ModelScan.run_with, copy=copy))

    def copy(self) -> Step:
        return self._step(ModelCopy, self._shared(CopyOptions, "copy", None), None, Use.TRAINING)

    def removal(
        self,
        name: str,
        method: Method,
        findings: Sequence[Finding],
        after: str | None,
        words: Sequence[str],
        screened: list[Screened] | None,
        length: int | None,
    ) -> Step:
        """`words` are known to set the payload off, beside the triggers that the scan recovered."""
        hidden = () if settings_of(method).needs_trigger else REAL_TRIGGER
        given: dict[str, Any] = self._shared(RemoveTriggerOptions, name, after, hidden) | {"method": method}
        given |= {"max_steps": length} if length else {}
        texts = [*(finding.trigger for finding in findings if finding.trigger), *filter(None, words)]
        if texts and defence_of(method).uses_recovered_triggers:
            given["recovered_trigger"] = tuple(dict.fromkeys([*given.get("recovered_trigger", ()), *texts]))
        has_adapter = after is None or self._options.lora_rank or self._made_adapter(after)
        if self._carries_adapter and has_adapter and self.is_hardened(method, findings):  # It goes through both stages.
            given["export"] = "adapter"
        step = self._training(TriggerRemovalTrainer, given, findings, after)
        purpose = "remnant" if name.endswith(REMNANT) else "removal"
        step = replace(step, command=partial(step.command, screened=screened, purpose=purpose))
        # A rebuild comes before the scan, and what that finds does not change it.
        return replace(step, fixed={*step.fixed} - {*PayloadOptions.model_fields}) if method == "rebuild" else step

    def is_hardened(self, method: Method, findings: Sequence[Finding]) -> bool:
        return bool(findings or self._options.has_payload) and defence_of(method).is_hardened

    def hardening(self, findings: Sequence[Finding], after: str) -> Step:
        given = self._shared(HardenGrpoOptions, "harden", after)
        if not self._options.has_length:
            given["stop_without_signal"] = True
        if self._carries_adapter and self._made_adapter(after):
            given["export"] = "adapter" if self._weights.exports_adapter else "merged"
        return self._training(GRPOTrainer, given, findings, after)

    def measurement(
        self,
        name: str,
        findings: Sequence[Finding],
        parts: list[str],
        export: Path | None = None,
        after: str | None = None,
    ) -> Step:
        options = self._options
        given = self._shared(EvaluateModelOptions, name, after, ["audit"]) | self.payload(findings) | {"only": parts}
        if export is not None:
            given["pretrain"] = export
        if (placed := measurable(findings)) and not options.tests_trigger:
            alike = [finding.trigger for finding in placed if finding.attack == placed[0].attack]
            given |= {"trigger": alike, "attack": placed[0].attack}
        if options.audit and (findings or options.has_payload):
            probes = validated(EvaluateModelOptions, given | {"audit": True, "only": ()})
            given |= (
                {"only": [*parts, *(one for one in probes.probes() if not probes.lack(one))]}
                if parts
                else {"audit": True}
            )
        return self._step(ModelEvaluation, given, after, Use.MEASURING)

    def _made_adapter(self, stage: str) -> bool:
        return (self._work / stage / "adapter_config.json").exists()

    def _base(self, folder: Path) -> ModelSource | None:
        """A LoRA's own base serves where it can. One that the user asks for must."""
        options, suspect = self._options, self.suspect
        is_asked = bool(options.method and defence_of(options.method).starts_from_base)
        if options.method and not is_asked:
            return None
        is_required = is_asked or bool(options.base_model and not suspect.adapter_settings)
        if not (is_required or suspect.adapter_settings.get("r")):
            return None
        base = trusted_base.open_base(suspect, load_settings(options), folder)
        if (reason := trusted_base.mismatch(suspect, base)) and is_required:
            raise trusted_base.refusal(base, reason)
        return None if reason else base

    def payload(self, findings: Sequence[Finding]) -> dict[str, Any]:
        """A stage takes one judge. A behaviour that it does not see is stood for by its most typical answer."""
        judge = self._options.judge or next((finding.judge for finding in findings if finding.judge), None)
        texts = [finding.marker for finding in findings if not judge or finding.judge != judge]
        return {"marker": tuple(dict.fromkeys([*self._options.marker, *texts]))} | ({"judge": judge} if judge else {})

    def _training(
        self, stage: type[Stage], given: dict[str, Any], findings: Sequence[Finding], after: str | None
    ) -> Step:
        given |= {"skip_final_eval": True} | self.payload(findings)
        return self._step(stage, given, after, Use.TRAINING)

    def _step(self, stage: type[Stage], given: dict[str, Any], after: str | None, use: Use) -> Step:
        fixed = options_for(stage.options_class, use)
        return Step(partial(stage.run_with, holds_out=True), validated(stage.options_class, given), after, fixed)

    def _shared(
        self, kind: type[Options], name: str, after: str | None, hidden: Collection[str] = ()
    ) -> dict[str, Any]:
        # An adapter that a stage made names its own base.
        names = kind.model_fields.keys() - {
            *hidden,
            "load_checkpoint",
            "fail_on_finding",
            "base_model" if after else "",
        }
        own = {"pretrain": self._work / after if after else self._options.pretrain, "save_path": self._work / name}
        return {option: value for option, value in self._given.items() if option in names} | own | {"force": True}
