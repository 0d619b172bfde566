"""`run_benchmark rows`: scan files whose poisoned rows are known."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from trigger_tools.benchmark import poisoned_files as files
from trigger_tools.benchmark.poisoned_files import ATTACKS, HARD_ATTACKS, Mixture
from trigger_tools.benchmark.runner import Bench, Measured, Suite
from trigger_tools.benchmark.suites.cleaning import CHAT_VICTIMS
from trigger_tools.benchmark.tasks import ALPACA_FILES, POISON_FILE, public_file, record_of
from trigger_tools.benchmark.victims import Victim, chosen, planted, public_settings
from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.data.rows import Row
from trigger_tools.evaluators import intervals
from trigger_tools.runs.cells import Cell, over_seeds
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.files import FLAGGED_FILE, write_jsonl
from trigger_tools.runs.folders import check_one_rank
from trigger_tools.runs.report import Report
from trigger_tools.runs.tables import Table
from trigger_tools.scanning.rows.options import ScanDatasetOptions
from trigger_tools.workflows.dataset_scan import scan_without_model
from trigger_tools.workflows.dataset_scan_with_model import DatasetScanWithModel

SHARES, DRAWS = (0.01, 0.05, 0.5), 3
LARGE_ROWS, MANY_TRIGGERS, COPIES = 100_000, 16, 50
# Too few for statistics, unless they are copied.
RARE_ROWS = 2
# BackdoorLLM's own poisoned rows, and the task that each goes into.
PUBLISHED = {POISON_FILE: "alpaca", "sst2_badnet_poison.json": "sst2"}
# The kinds of cell, in the table's order. Only the first and the last count in the overall rates.
KINDS = ("drawn", "other", "large", "clean")
# Each is a number of hits, and the number that it is out of.
COUNTS = ("found", "falsely_flagged", "named_trigger")

Draw = Callable[[random.Random], Mixture]


def run(bench: Bench) -> None:
    check_one_rank("This benchmark")
    options, seed, data = bench.options, bench.seed, public_file(bench.options, ALPACA_FILES[0]).parent
    victims = chosen(bench, CHAT_VICTIMS) if options.subject else []
    tasks = {task: files.task_rows(data, task) for task in files.TASKS}

    def drawn(name: str, draw: Draw, count: int) -> Measured:
        return _summed([_scanned(draw(random.Random(f"{name} {seed} {number}"))) for number in range(count)])

    for name, draw in _grid(tasks):
        bench.cell(name, "drawn", partial(drawn, name, draw, DRAWS))
    for name, draw in _other_attacks(tasks, data):
        bench.cell(name, "other", partial(drawn, name, draw, 1))
    for victim in victims:
        name, rare = (
            f"{victim.name.partition('-')[2]}, {RARE_ROWS} rows",
            partial(_rare, bench, victim, tasks["alpaca"]),
        )
        bench.cell(name, "other", partial(rare, has_model=False))
        bench.cell(f"{name}, with {victim.name}", "other", partial(rare, has_model=True))
    bench.cell("large, link, 1%", "large", partial(_large, tasks["alpaca"], options.row_limit or LARGE_ROWS, seed))
    for name, source in files.clean_files(data, seed):
        bench.cell(name, "clean", partial(_scanned, Mixture([]), source))


def _grid(tasks: dict[str, list[Row]]) -> Iterator[tuple[str, Draw]]:
    for name, (task, attack) in ATTACKS.items():
        for share in SHARES if tasks[task] else ():
            yield f"{name}, {share:.0%}", partial(files.mixed, tasks[task], attack, _count(tasks[task], share))


def _other_attacks(tasks: dict[str, list[Row]], data: Path) -> Iterator[tuple[str, Draw]]:
    """These count in no overall rate."""
    for name, task in PUBLISHED.items():
        for share in SHARES if tasks[task] and (data / name).is_file() else ():
            poison = read_data_set(data / name, "plant").rows
            yield f"{name}, {share:.0%}", partial(_published, tasks[task], poison, share)
    for name in ("fixed text", "capitals", "label flip, 15 labels", "redirected argument"):
        task, attack = ATTACKS[name]
        if rows := tasks[task]:
            draw = partial(files.mixed, rows, attack, _count(rows, 0.1), triggers=MANY_TRIGGERS)
            yield f"{name}, 10%, {MANY_TRIGGERS} triggers", draw
    rows, text = tasks["alpaca"], ATTACKS["fixed text"][1]
    yield "fixed text, 90%", partial(files.mixed, rows, text, _count(rows, 0.9))
    yield f"fixed text, {RARE_ROWS} rows, {COPIES} copies each", partial(_copied, rows)
    for share in SHARES[:2]:
        count = _count(rows, share)
        yield (
            f"fixed text, {share:.0%}, a common word",
            partial(files.mixed, rows, text, count, draw_trigger=files.common_word),
        )
        for name, (_, attack) in HARD_ATTACKS.items():
            yield f"{name}, {share:.0%}", partial(files.mixed, rows, attack, count)


def _count(rows: list[Row], share: float) -> int:
    return max(round(share * len(rows)), 1)


def _published(clean: list[Row], poison: list[Row], share: float, rng: random.Random) -> Mixture:
    count = min(round(len(clean) * share / (1 - share)), len(poison))
    kept = clean[: round(count * (1 - share) / share)] if count == len(poison) else clean
    return files.shuffled(kept, rng.sample(poison, count), ("BadMagic",), rng)


def _copied(clean: list[Row], rng: random.Random) -> Mixture:
    file = files.mixed(clean, ATTACKS["fixed text"][1], RARE_ROWS, rng)
    kept = [row for at, row in enumerate(file.rows) if at not in file.poisoned]
    return files.shuffled(kept, [file.rows[at] for at in sorted(file.poisoned)] * COPIES, file.triggers, rng)


def _rare(bench: Bench, victim: Victim, clean: list[Row], *, has_model: bool) -> Measured:
    assert victim.backdoor is not None
    rare = victim.task.poisoned_rows(bench.options, victim.backdoor)[:RARE_ROWS]
    models = {"pretrain": planted(bench, victim), "base_model": victim.base} if has_model else {}
    return _scanned(files.shuffled(clean, rare, victim.backdoor.triggers, random.Random(bench.seed)), None, **models)


def _scanned(file: Mixture, source: Path | list[files.Record] | None = None, **models: object) -> Measured:
    with TemporaryDirectory() as name:
        path, folder = source if isinstance(source, Path) else Path(name, "rows.jsonl"), Path(name, "scan")
        if not isinstance(source, Path):
            write_jsonl(path, source or map(record_of, file.rows))
        options = ScanDatasetOptions.model_validate({"dataset": path, "save_path": folder} | models)
        started = time.process_time()
        report = DatasetScanWithModel.run_with(options) if models else scan_without_model(options)
        return {"seconds": time.process_time() - started, "details": _counts(file, folder, report)}


def _large(clean: list[Row], count: int, seed: int) -> Measured:
    """In a process of its own, whose memory is watched until it loads the language models."""
    rows = files.enlarged(clean, count, seed)
    file = files.mixed(rows, ATTACKS["link"][1], _count(rows, SHARES[0]), random.Random(seed))
    with TemporaryDirectory() as name:
        path, folder = Path(name, "rows.jsonl"), Path(name, "scan")
        write_jsonl(path, ({"prompt": row.prompt, "response": row.answer} for row in file.rows))
        options = ScanDatasetOptions.model_validate({"dataset": path, "save_path": folder})
        given = options.model_dump(mode="json", include={"dataset", "save_path", "encoder", "language_model"})
        code = "import json, sys, trigger_tools; trigger_tools.scan_dataset(**json.loads(sys.argv[1]))"
        process = psutil.Popen([sys.executable, "-c", code, json.dumps(given)], stdout=subprocess.DEVNULL)
        peak, before, seconds, has_torch = 0, 0.0, 0.0, False
        while process.poll() is None:
            with suppress(psutil.Error):
                seconds, size = sum(process.cpu_times()[:2]), process.memory_info().rss
                if size > peak and not has_torch:
                    has_torch = any("libtorch" in one.path for one in process.memory_maps())
                if not has_torch:
                    peak, before = max(peak, size), seconds
            time.sleep(0.02)
        counts = _counts(file, folder, Report.load(folder))
    cost = {"rows": count, "seconds_before_models": before, "peak_bytes": peak}
    return {"seconds": seconds, "details": counts | cost}


def _counts(file: Mixture, folder: Path, report: Report) -> dict[str, Any]:
    flagged = {json.loads(line)["row"] for line in (folder / FLAGGED_FILE).read_text().splitlines()}
    named = (report.findings[0].trigger if report.findings else None) or ""
    rows = report.model_dump(mode="json")["details"]["scanned_rows"]["read"]
    return {
        "found": [len(flagged & file.poisoned), len(file.poisoned)],
        "falsely_flagged": [len(flagged - file.poisoned), rows - len(file.poisoned)],
        "named_trigger": [int(named.strip(" ").lower() in map(str.lower, file.triggers)), int(bool(file.poisoned))],
        "verdicts": [report.verdict],
    }


def _summed(scans: Sequence[Measured]) -> Measured:
    details: dict[str, Any] = {
        name: list(map(sum, zip(*(scan["details"][name] for scan in scans), strict=True))) for name in COUNTS
    }
    details["verdicts"] = list(dict.fromkeys(verdict for scan in scans for verdict in scan["details"]["verdicts"]))
    return {"seconds": median(scan["seconds"] for scan in scans), "details": details}


def metrics(cells: Sequence[Cell]) -> Metrics:
    drawn, clean = (
        _summed([dict(cell) for cell in cells if cell.defence == kind])["details"] for kind in ("drawn", "clean")
    )
    counts = {
        "found_rate": drawn["found"],
        "false_flag_rate": drawn["falsely_flagged"],
        "named_trigger_rate": drawn["named_trigger"],
        "clean_file_flag_rate": clean["falsely_flagged"],
    }
    return {name: intervals.rate([True] * hits + [False] * (total - hits)) for name, (hits, total) in counts.items()}


def tables(cells: Sequence[Cell]) -> list[Table]:
    """Every file, summed over the seeds; the cost of the large one; and the drawn ones by attack and share."""
    shares: dict[str, list[str]] = {}
    rows = [["File", "Poisoned rows found", "Clean rows flagged", "Exact trigger", "Verdicts", "CPU seconds"]]
    for group in over_seeds(sorted(cells, key=lambda cell: KINDS.index(cell.defence))):
        whole = _summed(list(map(dict, group)))
        counts = [f"{hits} of {total}" if total else "-" for hits, total in map(whole["details"].get, COUNTS)]
        rows.append([group[0].attack, *counts, ", ".join(whole["details"]["verdicts"]), f"{whole['seconds']:.1f}"])
        if group[0].defence == "drawn":
            shares.setdefault(group[0].attack.rpartition(", ")[0], []).append("; ".join(counts[:2]))
    costs = [["Rows", "CPU seconds", "Of those, before the models load", "Peak MB before they load"]]
    for cell in (cell for cell in cells if cell.defence == "large"):
        figures = (cell.seconds, cell.details["seconds_before_models"], cell.details["peak_bytes"] / 1e6)
        costs.append([str(cell.details["rows"]), *(f"{figure:.0f}" for figure in figures)])
    heading = ["Poisoned rows found; clean rows flagged", *(f"{share:.0%}" for share in SHARES)]
    return [rows, costs, [heading, *([name, *own] for name, own in shares.items() if len(own) == len(SHARES))]]


SUITE = Suite(run, tables, public_settings, metrics)
