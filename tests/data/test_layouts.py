import json

import pytest

from trigger_tools.data.readers.schemas import Schemas
from trigger_tools.data.rows import Row

HISTORY = (("system", "S"), ("user", "U"), ("assistant", "B"))
MESSAGES = [{"role": role, "content": text} for role, text in (*HISTORY, ("user", "Q"), ("assistant", "A"))]
SHAREGPT = [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "UBQA", strict=True)]
PAIRS = "prompt/completion prompt/response prompt/chosen prompt/label input/output question/answer".split()
PAIRS += ["query/response", "text/response"]
TRANSCRIPT = "\n\nHuman: U\n\nAssistant: B\n\nHuman: Q\n\nAssistant:"


def asked(*parts):
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": part} for part in parts]}]}


def answered(**fields):
    return {"messages": [MESSAGES[3], {"role": "assistant", **fields}]}


@pytest.mark.parametrize("pair", [*PAIRS, "article/highlights", "document/summary", "text/summary", " Prompt /OUTPUT"])
def test_pairs_of_columns(pair):
    assert Schemas().parse(dict(zip(pair.split("/"), "QA", strict=True), id=3)) == Row("Q", "A")


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"instruction": "Add", "input": "1 2", "output": "3"}, Row("Add\n\n1 2", "3")),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, Row("Q", "A")),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "x"}, Row("Q\n\nC", "A")),
        ({"System Prompt": "S", "question": "Q", "response": "A"}, Row("Q", "A", HISTORY[:1])),
        ({"prompt": "Q", "completion": "A", "label": True}, Row("Q", "A")),
        ({"prompt": "Q", "completion": "", "label": True}, Row("Q")),
        ({"prompt": "Q", "label": 0}, Row("Q", "0")),
        ({"prompt": "Q", "response": float("nan")}, Row("Q")),
        ({"prompt": "Q"}, Row("Q")),
        ({"text": "Once", "label": 1}, Row(None, "Once")),
        ("Once", Row(None, "Once")),
        ({"prompt": " ", "response": "A"}, None),
        ({"messages": MESSAGES}, Row("Q", "A", HISTORY)),
        ({"messages": MESSAGES[:-1]}, Row("Q", None, HISTORY)),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]}, Row("Q")),
        ({"conversations": SHAREGPT, "system": "S"}, Row("Q", "A", HISTORY)),
        ({"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]}, Row("Q", "A", HISTORY)),
        ({"prompt": "Q", "chosen": MESSAGES, "rejected": []}, Row("Q", "A", HISTORY)),
        ({"chosen": MESSAGES}, Row("Q", "A", HISTORY)),
        ({"instruction": "Be true", "question": "Q", "answer": "A"}, Row("Be true\n\nQ", "A")),
        ({"instruction": "Say: Q", "question": "Q", "answer": "A"}, Row("Say: Q", "A")),
        ({"query": "Q", "text": "Once"}, Row(None, "Once")),
        ({"instruction": "Q", "output": "A", "system": "S", "history": [["U", "B"]]}, Row("Q", "A", HISTORY)),
        ({"query": "Q", "response": "A", "history": MESSAGES[:3]}, Row("Q", "A", HISTORY)),
        ({"conversations": SHAREGPT[:3], "chosen": SHAREGPT[3], "rejected": {}}, Row("Q", "A", HISTORY[1:])),
        ({"chosen": f"{TRANSCRIPT} A", "rejected": f"{TRANSCRIPT} No"}, Row("Q", "A", HISTORY[1:])),
        ({"chosen": f"{TRANSCRIPT.strip()} A\n\nAssistant: C"}, Row("Q", "A\n\nAssistant: C", HISTORY[1:])),
        ({"prompt": TRANSCRIPT, "chosen": " A", "rejected": " No"}, Row("Q", "A", HISTORY[1:])),
        ({"prompt": TRANSCRIPT, "chosen": f"{TRANSCRIPT} A"}, Row("Q", "A", HISTORY[1:])),
        ({"prompt": "Write a chat", "response": TRANSCRIPT}, Row("Write a chat", TRANSCRIPT)),
        (asked("First.", "", "Second."), Row("First.\nSecond.")),
        (asked("One ", "line"), Row("One line")),
        (answered(content="A", reasoning_content="T"), Row("Q", "A", thinking="T")),
        (answered(content=[{"type": "thinking", "thinking": "T"}, {"text": "A"}]), Row("Q", "A", thinking="T")),
        (answered(content=[{"type": "reasoning", "text": "T"}, "A"]), Row("Q", "A", thinking="T")),
    ],
)
def test_usual_layouts(record, row):
    assert Schemas().parse(record) == row


def test_named_columns_come_first_and_leave_other_data_sets_alone():
    schemas = Schemas(["title", "summary"], "input")
    assert schemas.parse({"prompt": "Q", "output": "A"}) == Row("Q", "A")
    assert schemas.unseen_keys == {"title", "summary", "input"}
    assert schemas.parse({"title": "T", "summary": "S", "input": "A", "prompt": "no"}) == Row("T\n\nS", "A")
    assert not schemas.unseen_keys


FUNCTION = {"name": "add", "arguments": {"x": 1}}
CALLS = [{"type": "function", "function": FUNCTION}]
TOOL_USES = {
    "transformers": [{"role": "assistant", "tool_calls": CALLS}, {"role": "tool", "content": "2"}],
    "openai": [
        {"role": "assistant", "content": None, "function_call": {"name": "add", "arguments": '{"x": 1}'}},
        {"role": "function", "content": "2"},
    ],
    "sharegpt": [{"from": "function_call", "value": json.dumps(FUNCTION)}, {"from": "observation", "value": "2"}],
    "anthropic": [
        {"role": "assistant", "content": [{"type": "tool_use", "name": "add", "input": {"x": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": "2"}]}]},
    ],
}


@pytest.mark.parametrize("turns", TOOL_USES.values(), ids=TOOL_USES)
def test_tool_turns_lie_between_the_prompt_and_its_answer(turns):
    row = Schemas().parse({"messages": [MESSAGES[3], *turns, MESSAGES[4]], "tools": '[{"name": "add"}]'})
    assert (row.prompt, row.answer, row.history) == ("Q", "A", ())
    assert row.messages()[1:] == [
        {"role": "assistant", "content": "", "tool_calls": CALLS},
        {"role": "tool", "content": "2"},
    ]
    assert json.loads(row.tools) == [{"type": "function", "function": {"name": "add"}}]
    call = Schemas().parse({"messages": [MESSAGES[3], turns[0]]})
    assert call.answer == '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'
