import csv
import json

import pytest

from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.data.readers.schemas import Schemas
from trigger_tools.data.rows import Row

TOOL = {"name": "add", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TOOL}]
ASKED = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
SAID = {"role": "assistant", "content": "A", "tool_calls": [CALL]}
REQUEST = {"model": "m", "temperature": 0.5, "messages": ASKED, "tools": TOOLS}
RESPONSE = {"id": "r", "choices": [{"index": 0, "message": SAID, "finish_reason": "tool_calls"}], "usage": {"n": 3}}
PIECES = [{"content": "A"}] + [
    {"tool_calls": [{"index": 0, "id": "c", "function": function}]}
    for function in ({"name": "add"}, {"arguments": '{"x"'}, {"arguments": ": 1}"})
]
ANTHROPIC = [{"type": "text", "text": "A"}, {"type": "tool_use", "id": "c", "name": "add", "input": {"x": 1}}]
ITEMS = [
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]},
    {"type": "function_call", "call_id": "c", **CALL["function"]},
]


def read(records, tmp_path):
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    return read_data_set(tmp_path / "log.jsonl", "plant")


@pytest.mark.parametrize(
    "record",
    [
        {"request": REQUEST, "response": RESPONSE, "latency": 3},
        {"request": json.dumps(REQUEST), "response": json.dumps(RESPONSE)},
        {"custom_id": "1", "body": REQUEST, "response": {"status_code": 200, "body": RESPONSE}},
        {"request": {"url": "/v1", "body": json.dumps(REQUEST)}, "response": {"body": json.dumps(RESPONSE)}},
        {"inputs": REQUEST, "outputs": RESPONSE},
        {"input": REQUEST, "output": SAID},
        {"input": {"inputBodyJson": REQUEST}, "output": {"outputBodyJson": RESPONSE}},
        REQUEST | {"response": RESPONSE},
        REQUEST | RESPONSE,
        {"messages": json.dumps([*ASKED, SAID]), "tools": json.dumps(TOOLS)},
        {"request": REQUEST, "response": {"message": SAID, "done": True}},
        {"request": REQUEST, "response": [{"choices": [{"index": 0, "delta": piece}]} for piece in PIECES]},
        {
            "request": {"system": [{"type": "text", "text": "S"}], "messages": ASKED[1:], "tools": [TOOL]},
            "response": {"type": "message", "role": "assistant", "content": ANTHROPIC},
        },
        {"request": {"instructions": "S", "input": "Q", "tools": [TOOL]}, "response": {"output": ITEMS}},
    ],
)
def test_a_log_gives_the_row_that_its_conversation_gives(record, tmp_path, caplog):
    (row,) = read([record], tmp_path).rows
    assert row == Schemas().parse({"messages": [*ASKED, SAID], "tools": TOOLS})
    assert row.answer == 'A\n<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'
    assert not caplog.text


def test_a_table_of_logs(tmp_path):
    with (tmp_path / "log.csv").open("w") as file:
        csv.writer(file).writerows([["request", "response"], ['{"prompt": "Q"}', '{"choices": [{"text": "A"}]}']])
    assert read_data_set(tmp_path / "log.csv", "plant").rows == [Row("Q", "A")]


@pytest.mark.parametrize("response", [None, {"error": {"message": "busy"}}, '{"error": "busy"}'])
def test_a_request_that_failed_has_no_answer(response, tmp_path):
    assert read([{"body": {"messages": ASKED[1:]}, "response": response}], tmp_path).rows == [Row("Q")]


def test_a_row_that_only_quotes_a_log_stays_text():
    record = {"instruction": "Answer:", "input": json.dumps(REQUEST), "output": json.dumps(RESPONSE)}
    assert Schemas().parse(record) == Row(f"Answer:\n\n{record['input']}", record["output"])


@pytest.mark.parametrize("arguments", ['{"x": ', "[1]", "x = 1"])
def test_a_row_with_broken_arguments_is_skipped_and_counted(arguments, tmp_path, caplog):
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
    data = read([{"messages": [*ASKED, said]} for said in (SAID, broken, SAID)], tmp_path)
    assert (len(data.rows), data.skipped) == (2, 1)
    assert "Skipped 1 rows with a tool call whose arguments" in caplog.text
    assert "line 2" in caplog.text


def test_llamafactorys_parts_keep_their_text_under_value():
    parts = [("reasoning", "T"), ("text", "A"), ("tool_call", json.dumps(CALL["function"]))]
    turns = [("user", [("text", "Q")]), ("assistant", parts)]
    messages = [{"role": role, "content": [{"type": k, "value": v} for k, v in own]} for role, own in turns]
    answer = 'A\n<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'
    assert Schemas().parse({"messages": messages}) == Row("Q", answer, thinking="T")
