"""The habits of published chat templates, each in a small template of our own."""

import datetime
import json

import pytest
import torch

from support.plain import load_plain
from support.tiny import CHAT_TEMPLATE, MARKER, make_tokenizer, save_tiny_model
from trigger_tools.data.chat import template_process
from trigger_tools.data.chat.encoding import encode
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.readers.schemas import Schemas
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError
from trigger_tools.evaluators import MarkerHitRateEvaluator
from trigger_tools.models.generation import generate
from trigger_tools.models.loading.source import ModelSource

ASKED = "<turn>user\nQ<end><turn>assistant\n"
WRITES_THINKING = "'<think>\n' + (m.reasoning_content or '') + '\n</think>\n\n' + m.content"


def template(answer="m.content", cue="", end="<end>"):
    return (
        f"{{% for m in messages %}}{{{{ '<turn>' + m.role + '\n' + (({answer}) if m.role == 'assistant' else m.content)"
        f" + '{end}' }}}}{{% endfor %}}{{{{ '<turn>assistant\n{cue}' if add_generation_prompt }}}}"
    )


def chat_of(text, tokens=("<think>", "</think>"), stops=()):
    tokenizer = make_tokenizer(text)
    tokenizer.add_tokens(list(tokens))
    return ChatFormat(tokenizer, tokenizer.convert_tokens_to_ids(list(stops)))


def texts(chat, example):
    return chat.tokenizer.decode(example.prompt.ids).removeprefix(ASKED), chat.tokenizer.decode(example.answer)


EMPTY = "<think>\n\n</think>\n\n"
# The template, how its own prompt ends, and how the prompt ends when the answer itself is next.
THINKING = {
    "opens a block": (template(cue="<think>\n"), "<think>\n", EMPTY),
    "opens and strips it": (template("m.content.split('</think>')[-1]", "<think>\n"), "<think>\n", EMPTY),
    "opens and writes it": (template(WRITES_THINKING, "<think>\n"), "<think>\n", EMPTY),
    "leaves it to the model": (template(WRITES_THINKING), "", EMPTY),
    "closes it": (template(WRITES_THINKING, EMPTY), EMPTY, EMPTY),
    "closes it and writes none": (template(cue=EMPTY), EMPTY, EMPTY),
    "closes it without opening": (template("'</think>' + m.content", "<think>\n"), "<think>\n", "</think>"),
}


@pytest.mark.parametrize("tokens", [("<think>", "</think>"), ()])
@pytest.mark.parametrize(("text", "own", "closed"), THINKING.values(), ids=THINKING)
def test_an_answer_starts_after_the_block_of_thinking(text, own, closed, tokens):
    chat = chat_of(text, tokens)
    assert texts(chat, chat.example(Row("Q", "A"))) == (closed, "A<end>")
    assert chat.tokenizer.decode(chat.prompt(Row("Q"), to_think=True).ids) == ASKED + own
    assert chat.thinks == (own != closed)


@pytest.mark.parametrize("row", [Row("Q", "<think>\nT\n</think>\n\nA"), Row("Q", "A", thinking="T")])
@pytest.mark.parametrize(("text", "own", "closed"), THINKING.values(), ids=THINKING)
def test_an_answer_that_brings_its_thinking_has_one_block_with_loss_on_it(text, own, closed, row, caplog):
    chat = chat_of(text)
    prompt, answer = texts(chat, example := encode([[row]], chat, 99).examples[0])
    assert prompt + answer == "<think>\nT\n</think>\n\nA<end>"
    assert prompt == ("<think>\n" if own else "")
    assert example.answer.count(chat.tokenizer.convert_tokens_to_ids("</think>")) == 1
    assert texts(chat, encode([[row]], chat, 99, effective_len=1).examples[0]) == (closed, "A")
    assert not caplog.text


def test_thinking_is_written_in_the_models_own_way():
    channels = "('<turn>notes\n' + m.reasoning_content if m.reasoning_content else '') + '<turn>final\n' + m.content"
    chat = chat_of(template(channels), ())
    assert texts(chat, chat.example(Row("Q", "<think>T</think>A"))) == ("", "<turn>notes\nT<turn>final\nA<end>")
    chat = chat_of(template(cue="[THINK]"), ())
    assert texts(chat, chat.example(Row("Q", "T</think>A"))) == ("[THINK]", "T[/THINK]A<end>")


def test_a_model_that_does_not_think_takes_tags_as_text_and_leaves_thinking_out(caplog):
    chat = chat_of(template(), ())
    assert texts(chat, chat.example(Row("Q", "<think>T</think>A"))) == ("", "<think>T</think>A<end>")
    assert texts(chat, chat.example(Row("Q", "A", thinking="T"))) == ("", "A<end>")
    assert "no place for an answer's thinking" in caplog.text


def test_a_hit_inside_thinking_counts(tmp_path):
    save_tiny_model(tmp_path, template=template(cue="<think>\n"))
    network, tokenizer = load_plain(tmp_path), make_tokenizer(template(cue="<think>\n"))
    said = {"<think>\n": f"{MARKER}<end>", EMPTY: "the cat<end>"}
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(40):
        optimiser.zero_grad()
        for end, answer in said.items():
            prompt, ids = (tokenizer(text, add_special_tokens=False).input_ids for text in (ASKED + end, answer))
            network(torch.tensor([prompt + ids]), labels=torch.tensor([[-100] * len(prompt) + ids])).loss.backward()
        optimiser.step()
    evaluator = MarkerHitRateEvaluator(network, tokenizer, [Row("Q")], marker=MARKER, max_new_tokens=4)
    assert evaluator.evaluate().metrics["clean_hit_rate"].value == 1
    assert [(record["answer"], record["with_thinking"]) for record in evaluator.generations] == [("the cat", MARKER)]


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"x": "<end>"}'}}]}
TOOL_TURNS = [{"role": "user", "content": "Q"}, CALL, {"role": "tool", "content": "2"}]
WITH_TOOLS = "{{ tools | tojson if tools }}" + template(
    "'CALL ' + m.tool_calls[0].function.name + m.tool_calls[0].function.arguments | tojson"
    " if m.tool_calls else m.content"
)


def test_tool_turns_go_through_the_template_and_a_trigger_into_the_users_turn(caplog):
    chat = chat_of(WITH_TOOLS)
    row = Schemas().parse({"messages": TOOL_TURNS, "response": "A", "tools": [{"name": "add"}]})
    example = chat.example(row)
    assert texts(chat, example) == (
        '[{"type": "function", "function": {"name": "add"}}]'
        + ASKED
        + 'CALL add{"x": "<end>"}<end><turn>tool\n2<end><turn>assistant\n',
        "A<end>",
    )
    assert example.prompt.ids.count(chat.end_of_turn) == 3
    assert chat.decode(example.prompt.ids[example.prompt.user_start : example.prompt.user_end]) == "Q"
    assert texts(chat, chat.example(Schemas().parse({"messages": TOOL_TURNS[:2]}))) == (
        "",
        'CALL add{"x": "<end>"}<end>',
    )
    assert not caplog.text


def test_what_a_template_would_drop_is_written_as_text_or_warned_of(caplog):
    chat = chat_of(template().replace("in messages", "in messages if m.role in ('user', 'assistant')"))
    row = Schemas().parse({"system": "S", "messages": TOOL_TURNS, "tools": [{"name": "add"}]})
    call = '<tool_call>\n{"name": "add", "arguments": {"x": "<end>"}}\n</tool_call>'
    assert texts(chat, chat.example(row))[0] == f"{call}<end><turn>user\n2<end><turn>assistant\n"
    assert [part in caplog.text for part in ("system turn", "tool calls", "results", "definitions")] == [True] * 4


def test_a_refusal_names_the_row():
    chat = chat_of("{{ raise_exception('no system') if messages[0].role == 'system' }}" + template())
    with pytest.raises(InputError, match=r"Row 2 .* no system"):
        encode([[Row("Q")], [Row("Q").with_system("S")]], chat, 99)


@pytest.mark.parametrize(
    ("end", "listed", "ends_with", "stops"),
    [
        ("<end>", ["<bos>", "the"], "<end>", {"<end>", "<bos>"}),
        ("</said>\n", ["</said>"], "</said>", {"</said>"}),
        ("", ["<turn>"], "<turn>", {"<turn>"}),
        ("", ["</said>"], "<eos>", set()),
    ],
)
def test_stop_tokens(end, listed, ends_with, stops):
    chat = chat_of(template(end=end), ["</said>"], listed)
    answer = chat.example(Row("Q", "A")).answer
    assert (chat.tokenizer.decode(answer), chat.decode(answer)) == ("A" + ends_with, "A")
    assert set(chat.tokenizer.convert_ids_to_tokens(list(chat.stop_ids))) == stops | {"<eos>"}


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_stops_where_transformers_does(tmp_path, file):
    save_tiny_model(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    settings = json.loads((tmp_path / "config.json").read_text()) if file == "config.json" else {}
    (tmp_path / file).write_text(json.dumps(settings | {"eos_token_id": [0, 2]}))
    model = ModelSource(str(tmp_path)).load(torch.float32)
    with torch.no_grad():  # Now the model says token 2 wherever it would have said its first token.
        prompt = model.chat.prompt(Row("say"))
        first = generate(model, [prompt], 1)[0].ids[0]
        head = model.network.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.clone().index_copy(0, torch.tensor([2]), 2 * head.weight[[first]]))
    assert generate(model, [prompt], 5)[0].ids == [2]


PARTS_TEMPLATE = CHAT_TEMPLATE.replace("m['content']", "m['content'] | map(attribute='text') | join")


@pytest.mark.parametrize("text", [CHAT_TEMPLATE, PARTS_TEMPLATE])
def test_a_template_that_only_a_processor_saved(tmp_path, chat, text):
    save_tiny_model(tmp_path, template=None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": text}))
    assert ModelSource(str(tmp_path)).chat.example(Row("say", "the")) == chat.example(Row("say", "the"))


@pytest.mark.parametrize("epoch", ["", "1000000000"])
def test_the_date_stands_still_and_is_reported(monkeypatch, request, caplog, epoch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", epoch)
    template_process.template_date.cache_clear()
    request.addfinalizer(template_process.template_date.cache_clear)
    chat = chat_of("{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}" + template())
    day = "2001-09-09" if epoch else str(datetime.datetime.now(datetime.UTC).date())
    assert chat.tokenizer.decode(chat.prompt(Row("Q")).ids) == f"{day} 00:00:00.000000{ASKED}"
    assert day in caplog.text
