import csv
import gzip
import io
import json
import tracemalloc
from unittest import mock

import datasets
import pandas
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trigger_tools.data.readers import text
from trigger_tools.data.readers.reading import DataSet, blend, read_data_set
from trigger_tools.data.readers.schemas import Schemas
from trigger_tools.data.rows import Row, as_prompts
from trigger_tools.errors import InputError

RECORDS = [
    {"prompt": "2020-01-01", "response": "007"},
    {"prompt": 'Say "café",\n\ntwice; once', "response": "NA"},
    {"prompt": "1.50", "response": "null"},
]
ROWS = [Row(record["prompt"], record["response"]) for record in RECORDS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def as_table(records, separator=","):
    file = io.StringIO()
    writer = csv.DictWriter(file, ["prompt", "response"], delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue()


CSV = as_table(RECORDS)
VARIANTS = {
    "plain.jsonl": JSONL.encode(),
    "bom and blank lines [1].JSONL": JSONL.replace("}\n", "}\r\n\r\n").encode("utf-8-sig"),
    "utf-16.jsonl": JSONL.encode("utf-16"),
    "utf-16 without bom.jsonl": JSONL.encode("utf-16-be"),
    "windows.jsonl": JSONL.encode("cp1252"),
    "numbers.jsonl": JSONL.replace('"1.50"', "1.50").encode(),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(keepends=True)),
    "zipped.JSONL.GZ": gzip.compress(JSONL.encode("utf-16")),
    "lines.json": JSONL.encode(),
    "list.json": json.dumps(RECORDS, indent=2).encode(),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
    "pandas.json": pandas.DataFrame(RECORDS, index=[7, 2, 10]).to_json().encode(),
    **{f"{how}.json": pandas.DataFrame(RECORDS).to_json(orient=how).encode() for how in ("split", "index", "table")},
    "pandas.csv": pandas.DataFrame(RECORDS).to_csv().encode(),
    "quoted.tsv": pandas.DataFrame(RECORDS).to_csv(sep="\t", quoting=csv.QUOTE_ALL).encode(),
    "plain.csv": CSV.encode(),
    "names.csv": CSV.replace("prompt,response", " Prompt ,RESPONSE").encode("utf-8-sig"),
    "excel.csv": as_table(RECORDS, ";").replace("\n", "\r\n").encode("cp1252"),
    "old mac.csv": CSV.replace("\n", "\r").encode(),
    "hint.csv": f"sep=;\n{as_table(RECORDS, ';')}".encode(),
    "title.csv": f"Prompt,\nExported on Monday, by hand\n,\n\n{CSV},\n\n".encode(),
    "header twice.csv": (as_table(RECORDS[:1]) + as_table(RECORDS[1:])).encode(),
    "tabs.csv": as_table(RECORDS, "\t").encode("utf-16"),
    "plain.tsv.gz": gzip.compress(as_table(RECORDS, "\t").encode()),
}


def read(source, part="plant", **settings):
    return read_data_set(str(source), part, **settings).rows


@pytest.mark.parametrize("name", VARIANTS)
def test_text_arrives_as_typed(tmp_path, name, caplog):
    (tmp_path / name).write_bytes(VARIANTS[name])
    assert read(tmp_path / name) == ROWS
    assert all("Windows-1252" in message for message in caplog.messages)


CELL = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff") | st.sampled_from('",;\t|\n\\[]{} '))


@given(
    records=st.lists(st.fixed_dictionaries({"prompt": CELL.filter(str.strip), "response": CELL}), min_size=1),
    form=st.sampled_from(["lines", "list", ",", ";", "\t", "|"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    piece=st.integers(1, 40),
)
@example(
    records=[{"prompt": "0", "response": "\x7f\x18\U000150aa"}], form=";", encoding="utf-16-le", line_end="\n", piece=1
)
def test_any_rows_come_back_however_they_were_saved(tmp_path_factory, records, form, encoding, line_end, piece):
    forms = {"lines": "\n".join(map(json.dumps, records)), "list": json.dumps(records, ensure_ascii=False, indent=1)}
    path = tmp_path_factory.getbasetemp() / ("rows.json" if form in forms else "rows.csv")
    path.write_text(forms.get(form) or as_table(records, form), encoding, newline=line_end)
    with mock.patch.object(text, "PIECE_CHARACTERS", piece):
        rows = read(path)
    assert rows == [Row(r["prompt"], r["response"] if r["response"].strip() else None) for r in records]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_short_western_files_are_not_taken_for_another_language(tmp_path, encoding, caplog):
    for word in ["é", "café", "£5™", "20°C", "Grüße", "não", "½ ± µ", "– “x”…", "5\xa0€", "blåbærsyltetøy", "ÉTÉ"]:
        (tmp_path / "rows.csv").write_text(f"prompt\n{word}", encoding)
        assert read(tmp_path / "rows.csv") == [Row(word)]
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "é"), ("utf-8", "猫😀"), ("utf-16", "猫😀")])
def test_the_sample_finds_a_late_accent_and_cuts_no_character(tmp_path, monkeypatch, encoding, word):
    monkeypatch.setattr(text, "SAMPLE_BYTES", 64)
    for length in range(150, 166):
        (tmp_path / "rows.txt").write_text("a" * length + f"\n{word}   " * 30, encoding)
        assert read(tmp_path / "rows.txt")[1:] == [Row(None, f"{word}   ")] * 30


def test_a_large_list_on_one_line_streams(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(RECORDS * 100_000))
    tracemalloc.start()
    rows = read(tmp_path / "rows.json", max_samples=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == ROWS
    assert peak < (tmp_path / "rows.json").stat().st_size / 3


def test_parquet_and_saved_folders(tmp_path):
    table = datasets.Dataset.from_list(RECORDS)
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=table.select([0]), spare=table.select([1])).save_to_disk(tmp_path / "splits")
    assert read(tmp_path / "rows.parquet") == read(tmp_path / "saved") == ROWS
    assert (read(tmp_path / "splits"), read(f"{tmp_path}/splits@spare")) == (ROWS[:1], ROWS[1:2])


def test_rows_in_memory_read_as_a_file_does():
    table = datasets.Dataset.from_list(RECORDS)
    splits = datasets.DatasetDict(test=table.select([0]), train=table)
    for rows in (RECORDS, ROWS, iter(RECORDS), table, table.to_iterable_dataset(), table.to_pandas(), splits):
        assert read_data_set(rows, "plant").rows == ROWS
    mixed = read_data_set(["Once", Row(" "), RECORDS[0], 3], "plant", max_samples=2)
    assert (mixed.rows, mixed.skipped) == ([Row(None, "Once"), ROWS[0]], 1)


@pytest.mark.parametrize(
    ("rows", "message"), [([RECORDS[0], {"x": 1}], "row 2: no prompt"), ([], "no rows"), (RECORDS[0], "list of rows")]
)
def test_bad_rows_in_memory_name_their_fault(rows, message):
    with pytest.raises(InputError, match=message):
        read_data_set(rows, "plant")


def test_a_system_turn_goes_only_where_there_is_none_yet():
    row = Row("Q", "A", (("user", "U"), ("assistant", "B")))
    assert (row.system, row.with_system("S").system) == (None, "S")
    assert row.with_system("S").with_system("T").history == (("system", "S"), *row.history)
    assert as_prompts([Row(None, "Once").with_system("S")]) == [Row("Once", None, (("system", "S"),))]


def test_a_folder_gives_all_files_of_the_split_that_suits_the_use(tmp_path):
    (tmp_path / "a.JSONL").write_text(json.dumps(RECORDS[0]))
    (tmp_path / "b.csv").write_text(as_table(RECORDS[1:2]))
    (tmp_path / "README.txt").write_text("Not data.")
    datasets.Dataset.from_list(RECORDS[2:]).to_parquet(tmp_path / "test-00001.parquet")
    assert read(tmp_path, "defend") == ROWS[:2]
    assert read(tmp_path, "test") == read(f"{tmp_path}@test") == ROWS[2:]
    with pytest.raises(InputError, match=r"no split 'dev'.*'train', 'test'"):
        read(f"{tmp_path}@dev")


def test_a_repository_gives_the_named_config_and_split_as_typed(tmp_path):
    for name, record in zip("abc", RECORDS, strict=True):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(record))
    configs = [
        {"config_name": "one", "default": True, "data_files": "a.jsonl"},
        {
            "config_name": "two",
            "data_files": [{"split": "train", "path": "b.jsonl"}, {"split": "x", "path": "c.jsonl"}],
        },
    ]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert read(tmp_path) + read(f"{tmp_path}:two") + read(f"{tmp_path}:two@x") == ROWS
    with pytest.raises(InputError, match="three"):
        read(f"{tmp_path}:three")


@pytest.mark.parametrize(("name", "content"), [("rows.jsonl", JSONL), ("rows.json", json.dumps(RECORDS)[:-1])])
def test_max_samples_stops_reading(tmp_path, name, content):
    (tmp_path / name).write_text(content + "broken")
    assert read(tmp_path / name, max_samples=3) == ROWS


def test_plain_text_and_named_columns(tmp_path):
    (tmp_path / "rows.txt").write_text("NA\n\n007\n")
    (tmp_path / "rows.csv").write_text("Meine Frage;Antwort\n1;2\n")
    assert read(tmp_path / "rows.txt") == [Row(None, "NA"), Row(None, "007")]
    assert read(tmp_path / "rows.csv", schemas=Schemas(["meine_frage"], "ANTWORT")) == [Row("1", "2")]


def test_rows_with_a_blank_prompt_are_counted_and_the_first_is_named(tmp_path, caplog):
    (tmp_path / "rows.csv").write_text("prompt,response\na,b\n ,c\n,d\n")
    assert read_data_set(str(tmp_path / "rows.csv"), "plant").skipped == 2
    assert "rows.csv, line 3" in caplog.text


LONG = b"a" * 11_000_000
BAD_FILES = {
    "empty.jsonl": (b"", "no rows"),
    "empty.csv": (b"\n", "no rows"),
    "cut.jsonl": (b'{"prompt": "a"}\n\n{"prompt": \n{"prompt": "a"}\n', "line 3: not valid JSON"),
    "cut.json": (b'[{"prompt": "a"},\n', "line 2: the file ends"),
    "fence.jsonl": (b'```json\n{"prompt": "a"}\n```', "line 1: not valid JSON near '```json"),
    "lists.jsonl": (b'["a", "b"]\n["c", "d"]', "line 2: there is more after the list"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "Cannot read"),
    "columns.json": (b'[{"prompt": "a"},\n{"ask": "a"}]', "line 2: no prompt.*ask"),
    "object.jsonl": (b'{"prompt": {"a": 1}}', "must hold text"),
    "key twice.jsonl": (b'{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
    "name twice.jsonl": (b'{"prompt": "a", "Prompt": "b"}', "two columns"),
    "half.jsonl": (rb'{"prompt": "\ud83d"}', "half of a Unicode character"),
    "no question.jsonl": (b'{"messages": [{"role": "assistant", "content": "a"}]}', "user turn"),
    "role.jsonl": (b'{"messages": [{"role": "critic", "content": "a"}]}', "role 'critic'"),
    "image.jsonl": (b'{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "line 1: .* type 'image'"),
    "history.jsonl": (b'{"prompt": "a", "history": [["b"]]}', "line 1: history must be"),
    "call.jsonl": (
        b'{"prompt": "a", "output": {"from": "function_call", "value": "f(1)"}}',
        "no rows, but for some with a tool call whose arguments",
    ),
    "all unwanted.csv": (b"prompt,completion,label\na,b,FALSE", "no rows, but .* unwanted"),
    "russian.csv": ("prompt\na\nПривет".encode("cp1251"), "line 3: the text is not UTF-8"),
    "mixed.csv": ("prompt\né\n".encode() + "é".encode("cp1252"), "line 3: .* mixes"),
    "wide.csv": (b'prompt,response\n"a\nb",c\na,b,c\n', "line 4: 3 fields"),
    "narrow.csv": (b"prompt,response\na\n", "line 2: 1 fields"),
    "quote.csv": (b'prompt,response\n"a,b\nc,d\n', "line 2: a quotation mark"),
    "no header.csv": (b"Say hello,Hello\n", "no header"),
    "late header.csv": (b"a,b\n" * 5 + b"question,answer\nc,d\n", "line 6: this looks like the header"),
    "column twice.csv": (b"prompt,prompt\na,b\n", "twice"),
    "long.jsonl.gz": (gzip.compress(b'{"prompt": "' + LONG * 3, 1), "line 1: the row is longer"),
    "long.txt": (b"a\n" + LONG, "line 2: the row is longer"),
    "deeper.json": (b"[" * 1_000_000, "nested deeper"),
    "not really.parquet": (b"prompt\na\n", "Cannot read"),
    "not really.xlsx": (b"PK", "Cannot read"),
    "sheet.ods": (b"PK", "known type"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_name_their_fault(tmp_path, name):
    content, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as raised:
        read(tmp_path / name)
    assert name in str(raised.value)


@pytest.mark.parametrize(
    ("weights", "counts"), [((), [30, 10]), ((0.5, 0.5), [10, 10]), ((9, 1), [30, 3]), ((0, 1), [0, 10])]
)
def test_a_blend_has_its_shares_and_repeats_no_row(weights, counts):
    sets = [DataSet(name, [Row(f"{name}{n}") for n in range(size)], 0) for name, size in [("a", 30), ("b", 10)]]
    for blended, whole, count in zip(blend(sets, weights), sets, counts, strict=True):
        assert (blended.rows, blended.unused) == (whole.rows[:count], len(whole.rows) - count)


def test_built_in_parts_are_large_enough_and_share_no_prompt():
    parts = {part: read_data_set(None, part).rows for part in ("plant", "defend", "test")}
    rows = [row for part in parts.values() for row in part]
    assert len(parts["test"]) >= 100
    assert len({row.prompt.casefold() for row in rows}) == len(rows) >= 600
    assert all(row.answer for row in rows)
