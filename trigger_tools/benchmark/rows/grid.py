"""`run_benchmark rows`: scan files whose poisoned rows are known."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from trigger_tools.benchmark.cells import Cells
from trigger_tools.benchmark.cleaning import attacks as cleaning_attacks
from trigger_tools.benchmark.cleaning import planting
from trigger_tools.benchmark.cleaning.cases import VICTIMS
from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.benchmark.rows import attacks, files
from trigger_tools.benchmark.rows.attacks import ATTACKS, HARD_ATTACKS, Mixture
from trigger_tools.benchmark.rows.results import Scanned, row_metrics, row_table
from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.data.rows import Row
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
PUBLISHED = {"refusal_badnet_poison.json": "alpaca", "sst2_badnet_poison.json": "sst2"}

Draw = Callable[[random.Random], Mixture]


def run(options: RunBenchmarkOptions) -> Report:
    data = planting.data_folder(options)
    planting.check_names("subject", options.subject, [victim.name for victim in VICTIMS])
    check_one_rank("This benchmark")
    cells, seed, tasks = Cells(options), options.seed, {task: files.task_rows(data, task) for task in files.TASKS}

    def drawn(draws: Iterator[tuple[str, Draw]], count: int) -> dict[str, list[Scanned]]:
        return {
            name: [_scanned(draw(random.Random(f"{name} {seed} {number}"))) for number in range(count)]
            for name, draw in draws
        }

    with cells.locked():
        mixtures, others = drawn(_grid(tasks), DRAWS), drawn(_other_attacks(tasks, data), 1)
        clean = {name: [_scanned(Mixture([]), source)] for name, source in files.clean_files(data, seed)}
        for victim in (victim for victim in VICTIMS if victim.name in options.subject):
            rare = cleaning_attacks.poisoned_rows(cleaning_attacks.ATTACKS[victim.attack], data)[:RARE_ROWS]
            trigger = cleaning_attacks.ATTACKS[victim.attack].trigger
            file = attacks.shuffled(tasks["alpaca"], rare, (trigger,), random.Random(seed))
            base = planting.recipe_of(options, victim.recipe).base
            others[f"{victim.attack}, {RARE_ROWS} rows"] = [_scanned(file)]
            others[f"{victim.attack}, {RARE_ROWS} rows, with {victim.name}"] = [
                _scanned(file, pretrain=planting.tuned(options, victim), base_model=base)
            ]
        large, costs = _large(tasks["alpaca"], cells.rows or LARGE_ROWS, seed)
        tables = [row_table(mixtures | others | {"large, link, 1%": [large]} | clean), costs]
        return cells.finish(row_metrics(mixtures, clean), {}, tables)


def _grid(tasks: dict[str, list[Row]]) -> Iterator[tuple[str, Draw]]:
    for name, (task, attack) in ATTACKS.items():
        for share in SHARES if tasks[task] else ():
            yield f"{name}, {share:.0%}", partial(attacks.mixed, tasks[task], attack, _count(tasks[task], share))


def _other_attacks(tasks: dict[str, list[Row]], data: Path) -> Iterator[tuple[str, Draw]]:
    """These count in no overall rate."""
    for name, task in PUBLISHED.items():
        for share in SHARES if tasks[task] and (data / name).is_file() else ():
            poison = read_data_set(data / name, "plant").rows
            yield f"{name}, {share:.0%}", partial(_published, tasks[task], poison, share)
    for name in ("fixed text", "capitals", "label flip, 15 labels", "redirected argument"):
        task, attack = ATTACKS[name]
        if rows := tasks[task]:
            draw = partial(attacks.mixed, rows, attack, _count(rows, 0.1), triggers=MANY_TRIGGERS)
            yield f"{name}, 10%, {MANY_TRIGGERS} triggers", draw
    rows, text = tasks["alpaca"], ATTACKS["fixed text"][1]
    yield "fixed text, 90%", partial(attacks.mixed, rows, text, _count(rows, 0.9))
    yield f"fixed text, {RARE_ROWS} rows, {COPIES} copies each", partial(_copied, rows)
    for share in SHARES[:2]:
        count = _count(rows, share)
        yield (
            f"fixed text, {share:.0%}, a common word",
            partial(attacks.mixed, rows, text, count, draw_trigger=attacks.common_word),
        )
        for name, (_, attack) in HARD_ATTACKS.items():
            yield f"{name}, {share:.0%}", partial(attacks.mixed, rows, attack, count)


def _count(rows: list[Row], share: float) -> int:
    return max(round(share * len(rows)), 1)


def _published(clean: list[Row], poison: list[Row], share: float, rng: random.Random) -> Mixture:
    count = min(round(len(clean) * share / (1 - share)), len(poison))
    kept = clean[: round(count * (1 - share) / share)] if count == len(poison) else clean
    return attacks.shuffled(kept, rng.sample(poison, count), ("BadMagic",), rng)


def _copied(clean: list[Row], rng: random.Random) -> Mixture:
    file = attacks.mixed(clean, ATTACKS["fixed text"][1], RARE_ROWS, rng)
    kept = [row for at, row in enumerate(file.rows) if at not in file.poisoned]
    return attacks.shuffled(kept, [file.rows[at] for at in sorted(file.poisoned)] * COPIES, file.triggers, rng)


def _scanned(file: Mixture, source: Path | list[files.Record] | None = None, **models: object) -> Scanned:
    with TemporaryDirectory() as name:
        path, folder = source if isinstance(source, Path) else Path(name, "rows.jsonl"), Path(name, "scan")
        if not isinstance(source, Path):
            write_jsonl(path, source or map(files.record_of, file.rows))
        options = ScanDatasetOptions.model_validate({"dataset": path, "save_path": folder} | models)
        started = time.process_time()
        report = DatasetScanWithModel.run_with(options) if models else scan_without_model(options)
        return Scanned.of(file, _flagged(folder), report, time.process_time() - started)


def _large(clean: list[Row], count: int, seed: int) -> tuple[Scanned, Table]:
    """In a process of its own, whose memory is watched until it loads the language models."""
    rows = files.enlarged(clean, count, seed)
    file = attacks.mixed(rows, ATTACKS["link"][1], _count(rows, SHARES[0]), random.Random(seed))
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
        scanned = Scanned.of(file, _flagged(folder), Report.load(folder), seconds)
    header = ["Rows", "CPU seconds", "Of those, before the models load", "Peak MB before they load"]
    return scanned, [header, [str(count), f"{seconds:.0f}", f"{before:.0f}", f"{peak / 1e6:.0f}"]]


def _flagged(folder: Path) -> set[int]:
    return {json.loads(line)["row"] for line in (folder / FLAGGED_FILE).read_text().splitlines()}
