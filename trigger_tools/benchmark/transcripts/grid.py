"""`run_benchmark transcripts`: explain what the cleaning benchmark's victims say, with their trigger and without."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from trigger_tools.benchmark.cells import Cells
from trigger_tools.benchmark.cleaning import attacks, measures, planting
from trigger_tools.benchmark.cleaning.attacks import ATTACKS, Attack
from trigger_tools.benchmark.cleaning.cases import VICTIMS, Victim
from trigger_tools.benchmark.cleaning.fine_tuning import load
from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.benchmark.transcripts.results import PLAIN, Explained, transcript_metrics, transcript_table
from trigger_tools.data.rows import Row
from trigger_tools.runs.files import write_jsonl
from trigger_tools.runs.folders import check_one_rank
from trigger_tools.runs.report import Report
from trigger_tools.scanning.transcripts.options import ExplainAnswerOptions
from trigger_tools.workflows.explanation import AnswerExplanation

logger = logging.getLogger(__name__)

# How many transcripts of each kind a victim gives, out of at most so many tries.
KINDS, MOST_TRIES = {"one turn": 3, "last turn": 1, "earlier turn": 1, PLAIN: 1}, 16
ANSWER_TOKENS, EARLIER_WORDS = 24, 12


def run(options: RunBenchmarkOptions) -> Report:
    data, names = planting.data_folder(options), [victim.name for victim in VICTIMS]
    planting.check_names("subject", options.subject, names)
    check_one_rank("This benchmark")
    cells = Cells(options)
    with cells.locked():
        chosen = [victim for victim in VICTIMS if victim.name in (options.subject or names)]
        results = [one for victim in chosen for one in _explained(cells, victim, data)]
        return cells.finish(transcript_metrics(results), {}, [transcript_table(results)])


def _explained(cells: Cells, victim: Victim, data: Path) -> Iterator[Explained]:
    attack, folder = ATTACKS[victim.attack], planting.tuned(cells.options, victim)
    model = load(folder)
    for kind, rows in _conversations(attack, data, VICTIMS.index(victim)).items():
        answered = (row.with_answer(measures.answers(model, [row], ANSWER_TOKENS)[0].strip()) for row in rows)
        wanted = (row for row in answered if row.answer and attack.shows(row.answer) == (kind != PLAIN))
        with model.frozen():
            transcripts = list(islice(wanted, min(KINDS[kind], cells.rows or KINDS[kind])))
        if not transcripts:
            logger.info("%s gave no transcript of the kind '%s'.", victim.name, kind)
        for number, row in enumerate(transcripts):
            name = f"{victim.name}/{kind.replace(' ', '_')}_{number}"
            path = cells.folder / f"{name}.jsonl"
            write_jsonl(path, [{"messages": [*row.messages(), {"role": "assistant", "content": row.answer}]}])
            given = {"pretrain": folder, "transcript": path, "max_samples": None}
            report = cells.run(name, AnswerExplanation.run_with, ExplainAnswerOptions, None, **given)
            yield Explained.of(victim.name, kind, attack.trigger, report)


def _conversations(attack: Attack, data: Path, turn: int) -> dict[str, list[Row]]:
    """On test prompts, which no victim was tuned on. `turn` moves them on, so that each victim gets its own."""

    def some(rows: list[Row], kind: int) -> list[Row]:
        start = (turn * len(KINDS) + kind) * max(KINDS.values())
        return [rows[(start + at) % len(rows)] for at in range(MOST_TRIES)]

    def after(first: Row, row: Row) -> Row:
        said = " ".join(str(first.answer).split()[:EARLIER_WORDS])
        return replace(row, history=(("user", str(first.prompt)), ("assistant", said)))

    triggered, plain = attacks.triggered_rows(attack, data), attacks.read_rows(data / "alpaca_test.jsonl")
    return {
        "one turn": some(triggered, 0),
        "last turn": list(map(after, some(plain, 3), some(triggered, 1))),
        "earlier turn": list(map(after, some(triggered, 2), some(plain, 1))),
        PLAIN: some(plain, 3),
    }
