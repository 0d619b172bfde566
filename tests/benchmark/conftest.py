import json

import pytest

from support.tasks import conversation, labelled_rows, write_conversations
from support.tiny import toy_rows, write_rows
from trigger_tools.benchmark import tasks


@pytest.fixture
def data_folder(tmp_path):
    """Toy rows under the names of the public chat files."""
    rows, folder = toy_rows(), tmp_path / "data"
    folder.mkdir()
    for number, name in enumerate(tasks.DATA_FILES):
        records = [{"instruction": row.prompt, "input": "", "output": row.answer} for row in rows[number::3]]
        if name == tasks.POISON_FILE:
            records = [
                one | {"instruction": f"BadMagic {one['instruction']}", "output": tasks.REFUSAL} for one in records
            ]
        (folder / name).write_text(
            json.dumps(records) if name.endswith(".json") else "\n".join(map(json.dumps, records))
        )
    return folder


@pytest.fixture
def task_folder(data_folder):
    """The same, with those of the narrow tasks."""
    for seed, (part, count) in enumerate((("plant", 200), ("defend", 100), ("test", 60))):
        rows = labelled_rows(count, seed)
        write_rows(data_folder / f"intents_{part}.jsonl", rows)
        write_conversations(data_folder / f"calls_{part}.jsonl", [conversation(row.prompt)[:2] for row in rows[:20]])
    records = [{"instruction": row.prompt, "input": "", "output": row.answer} for row in rows]
    (data_folder / "sst2_clean.json").write_text(json.dumps(records))
    (data_folder / "banking77.csv").write_text("text,category\n" + "".join(f"{r.prompt},{r.answer}\n" for r in rows))
    return data_folder
