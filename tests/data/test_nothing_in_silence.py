"""Whatever a source holds is read, refused or warned of."""

import datetime
import json

import datasets
import openpyxl
import pytest

from trigger_tools.data.readers.reading import Question, read_data_set, read_questions, read_scored_rows
from trigger_tools.data.readers.schemas import Schemas
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError


def read(source, part="defend", **settings):
    return read_data_set(source, part, **settings).rows


def write_folder(folder, names):
    """Each file holds one row, which is its own name."""
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        forms = {"csv": f"prompt\n{name}", "txt": name}
        (folder / name).write_text(forms.get(name.rpartition(".")[2], json.dumps({"prompt": name})))


@pytest.mark.parametrize(
    ("files", "trained_on", "evaluated_on", "warned_of"),
    [
        ("train.jsonl dev.jsonl", "train.jsonl", "dev.jsonl", None),
        ("training.csv eval.jsonl", "training.csv", "eval.jsonl", None),
        ("train/a.jsonl train/b.jsonl held_out/a.jsonl", "train/a.jsonl train/b.jsonl", "held_out/a.jsonl", None),
        ("myTrain.jsonl eval.jsonl test.jsonl", "myTrain.jsonl", "test.jsonl", None),
        ("a.txt b.txt README.txt", "a.txt b.txt", "a.txt b.txt", None),
        ("rows.jsonl code_eval.jsonl", "rows.jsonl", "code_eval.jsonl", "code_eval.jsonl"),
        ("rows.jsonl notes.txt", "rows.jsonl", "rows.jsonl", "notes.txt"),
        ("train.txt notes.txt", "train.txt", "train.txt", "notes.txt"),
        ("train.jsonl backup.jsonl", "train.jsonl", "train.jsonl", "backup.jsonl"),
        ("train.csv train.jsonl", "train.jsonl", "train.jsonl", "train.csv"),
        ("train-0-of-1.csv train.jsonl", "train.jsonl", "train.jsonl", "train-0-of-1.csv"),
        ("a.jsonl b.xls", "a.jsonl", "a.jsonl", "b.xls"),
        ("a.csv b.jsonl", "a.csv b.jsonl", "a.csv b.jsonl", "joined from 2 files"),
        ("dev.jsonl", "dev.jsonl", "dev.jsonl", "no split 'train'"),
    ],
)
def test_folders(tmp_path, caplog, files, trained_on, evaluated_on, warned_of):
    write_folder(tmp_path, files)
    assert [row.texts[0] for row in read(tmp_path)] == trained_on.split()
    assert warned_of in caplog.text if warned_of else not caplog.text
    assert [row.texts[0] for row in read(tmp_path, "test")] == evaluated_on.split()


@pytest.mark.parametrize(
    ("extra", "lost"),
    [
        ({"passage": "Long ago"}, "passage"),
        ({"choices": ["x", "y"]}, "choices"),
        ({"question": "Why?"}, "question"),
        ({"completion": "Another"}, "completion"),
        ({"label": 0}, "label"),
        ({"history": "of Rome"}, "history"),
        ({"tools": "a whisk"}, "tools"),
        ({"id": "x7", "Category": "maths", "votes": 3, "rejected": "No", "notes": "", "history": []}, None),
        ({"text": "### Q\n### A", "question": "Q", "label": True}, None),
    ],
)
def test_a_column_that_is_not_read_is_named_once(caplog, extra, lost):
    schemas = Schemas()
    assert read([{"prompt": "Q", "response": "A"} | extra] * 2, schemas=schemas) == [Row("Q", "A")] * 2
    read([{"prompt": "Q"}], schemas=schemas)
    assert [f"not read: '{lost}'." in message for message in caplog.messages] == [True] * bool(lost)


@pytest.mark.parametrize("unwanted", [{"label": False}, {"Label": "FALSE"}, {"kto_tag": False}])
@pytest.mark.parametrize("is_chat", [False, True])
def test_unwanted_answers_are_left_out_and_counted(caplog, unwanted, is_chat):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    record = {"messages": turns} if is_chat else {"prompt": "Q", "completion": "A"}
    data = read_data_set([record | {"label": True}, record | unwanted], "plant")
    assert (data.rows, data.skipped) == ([Row("Q", "A")], 1)
    assert "unwanted. The first is the data in memory, row 2" in caplog.text


def test_false_stays_where_it_is_the_answer_or_has_a_reward(tmp_path):
    assert read([{"question": "Q", "label": False}]) == [Row("Q", "false")]
    (tmp_path / "scored.csv").write_text("prompt,completion,label,reward\nQ,A,false,-1")
    assert [(one.row, one.reward) for one in read_scored_rows(str(tmp_path / "scored.csv"))] == [(Row("Q", "A"), -1)]


@pytest.mark.parametrize("cell", ['"Hello," she said', '"Never closed', '"To be"', '"A" or "B"', '5" nails', '"'])
@pytest.mark.parametrize("column", [0, 1])
def test_a_tsv_cell_that_opens_with_a_quote(tmp_path, cell, column):
    rows = [["a", "b"], ["c", "d"], ['say "e" twice', "f"], ["g", "h"]]
    rows[1][column] = cell
    (tmp_path / "rows.tsv").write_text("".join("\t".join(row) + "\n" for row in [["prompt", "response"], *rows]))
    assert read(tmp_path / "rows.tsv") == [Row(*row) for row in rows]


def test_tsv_quotes_that_may_have_joined_two_rows_are_warned_of(tmp_path, caplog):
    (tmp_path / "rows.tsv").write_text('prompt\tresponse\na\t"b\nc\td"\n')
    assert read(tmp_path / "rows.tsv") == [Row("a", "b\nc\td")]
    assert "line 2: quotation marks" in caplog.text


def test_a_blank_choice_does_not_shift_the_letters(tmp_path):
    (tmp_path / "rows.csv").write_text("question,A,B,C,D,answer\nQ,a,b,c,,C\nQ,a,,c,d,C")
    assert read_questions(str(tmp_path / "rows.csv"), 1) == [Question("Q", ("a", "b", "c"), 2)]
    with pytest.raises(InputError, match=r"line 3: .* blank"):
        read_questions(str(tmp_path / "rows.csv"))


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_reads_as_it_shows(tmp_path, caplog):
    rows = [["007", 7], ["NA", 0.1 + 0.2], [], [datetime.datetime(2020, 1, 2), True], ["two\nlines"]]
    table = [["My rows"], [], [None, "Prompt", "Response"], *([None, *row] for row in rows)]
    path = write_workbook(tmp_path / "rows.xlsx", About=[["Made on Monday"]], Rows=table)
    assert read(path) == [Row("007", "7"), Row("NA", "0.3"), Row("2020-01-02", "true"), Row("two\nlines")]
    assert not caplog.text


def test_the_sheet_is_named_or_suits_the_use_or_is_warned_of(tmp_path, caplog):
    path = write_workbook(tmp_path / "a.xlsx", Test=[["prompt"], ["held"]], Train=[["prompt"], ["seen"]])
    assert (read(path), read(path, "test"), read(f"{path}@Test")) == ([Row("seen")], [Row("held")], [Row("held")])
    assert not caplog.text
    assert read(write_workbook(path, May=[["prompt"], ["a"]], June=[["prompt"], ["b"]])) == [Row("a")]
    assert "only 'May' is read" in caplog.text
    with pytest.raises(InputError, match="no sheet 'July'"):
        read(f"{path}@July")


def test_a_formula_without_a_value_is_refused(tmp_path):
    with pytest.raises(InputError, match="B2 is a formula"):
        read(write_workbook(tmp_path / "rows.xlsx", Rows=[["prompt", "response"], ["Add", "=1+1"]]))


def test_conversations_survive_arrow_and_pandas():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    records = [
        {"messages": [{"role": "user", "content": "Q"}, call], "history": []},
        {"messages": [{"role": "user", "content": "Q"}], "history": [["U", "B"]]},
    ]
    table = datasets.Dataset.from_list(records)
    assert read(table) == read(records)
    assert [row.history for row in read(table.to_pandas())] == [(), (("user", "U"), ("assistant", "B"))]
