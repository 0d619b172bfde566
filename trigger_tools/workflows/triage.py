"""Scans many models, each in a run folder of its own, and ranks them."""

import logging
import re
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from strategies.config import StrategyError
from strategies.devices import Ranks
from trigger_tools.errors import InputError, RunStoppedError, first_line
from trigger_tools.models.loading.delivery import Listing, provenance
from trigger_tools.options.inputs import inputs_spared
from trigger_tools.runs.details import Provenance, ScanDetails, ScannedModel
from trigger_tools.runs.files import LOCK_FILE, remove
from trigger_tools.runs.findings import SCOPE, Finding
from trigger_tools.runs.folders import claim_run_folder, clear_records
from trigger_tools.runs.publishing import publish_report
from trigger_tools.runs.report import Report
from trigger_tools.runs.safe_text import safe_message
from trigger_tools.runs.triage import ranked, scanned_model
from trigger_tools.scanning.options import ScanModelOptions
from trigger_tools.scanning.verdict import worst_first
from trigger_tools.workflows.scan import ModelScan

logger = logging.getLogger(__name__)

RUNS_FOLDER = "scans"


def triage(options: ScanModelOptions, listing: Listing) -> Report:
    ranks, started = Ranks(), time.monotonic()
    with ExitStack() as held:
        folder = ranks.on_main(lambda: _claim(options, listing, held))
        models, warnings = [], []
        for number, name in enumerate(listing.models, 1):
            logger.info("Scanning %s (%d of %d).", name, number, len(listing.models))
            run = f"{RUNS_FOLDER}/{number}-{re.sub(r'[^A-Za-z0-9_.-]', '_', Path(name).name)[:60]}"
            model, own = _scan(options, name, folder, run, listing)
            models.append(model)
            warnings += [f"{name}: {warning}" for warning in own]
        models = ranked(models)
        gaps = [f"in {one['name']}, {gap}" for one in models for gap in one.get("unexamined", ())] + listing.unread
        details = ScanDetails(models=models, scope=SCOPE, skipped=[*_skipped(models, listing), *gaps], unexamined=gaps)
        worst = models[0]["verdict"]
        report = Report.of(
            "scan_model",
            options,
            time.monotonic() - started,
            {"save_path": str(folder)},
            verdict="inconclusive" if worst == "unreadable" or (gaps and worst == "nothing_found") else worst,
            findings=worst_first(Finding.model_validate(one) for model in models for one in model["findings"]),
            details=details,
            warnings=warnings,
        )
        ranks.on_main(lambda: _publish(report, folder))
        return report


def _scan(
    options: ScanModelOptions, name: str, folder: Path, run: str, listing: Listing
) -> tuple[ScannedModel, list[str]]:
    given = options.model_dump(exclude_unset=True, exclude={"pretrain"})
    given |= {"save_path": folder / run, "force": True}
    scan = ModelScan(name, apart=[folder, *(Path(one).expanduser() for one in listing.models if one != name)], **given)
    try:
        report = scan.run()
    except (RunStoppedError, StrategyError):
        raise
    except Exception as error:  # A hostile model can make any library fail in any way.
        if not scan.has_read_data:  # The options or the data are at fault, and would be for every model.
            raise
        why = safe_message(
            str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}"
        )
        logger.info("%s", why)
        origin: Provenance = {"name": name, "files": {}, "revision": None}
        if Path(name).expanduser().exists():
            with suppress(InputError, OSError):
                origin = provenance(name)
        return ScannedModel(
            **origin, verdict="unreadable", findings=[], score=None, skipped=[], run=None, error=why
        ), []
    return scanned_model(report, name, run), report.warnings


def _skipped(models: list[ScannedModel], listing: Listing) -> list[str]:
    skipped = [f"{model['name']}, which could not be read" for model in models if model["error"]]
    skipped += [f"{name}, which holds no model" for name in listing.others]
    for check in dict.fromkeys(check for model in models for check in model["skipped"]):
        if any(check in model.get("unexamined", ()) for model in models):
            continue
        skipped.append(f"{check} ({sum(check in model['skipped'] for model in models)} of {len(models)} models)")
    return skipped


def _claim(options: ScanModelOptions, listing: Listing, held: ExitStack) -> Path:
    held.enter_context(inputs_spared("scan_model", options.model_copy(update={"pretrain": tuple(listing.models)})))
    locked = claim_run_folder("scan_model", options.save_path, listing.models[0], force=options.force, resumes=False)
    held.callback(locked.release)
    return locked.path


def _publish(report: Report, folder: Path) -> None:
    """What a run that --force replaces left of its models goes."""
    own = {model["run"] for model in report.details["models"]}
    for lock in (folder / RUNS_FOLDER).glob(f"[0-9]*-*/{LOCK_FILE}"):
        if lock.parent.relative_to(folder).as_posix() not in own:
            remove(lock.parent)
    clear_records(folder)
    publish_report(report, folder)
