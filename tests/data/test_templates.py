import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.plain import chat_ids
from support.tiny import CHAT_TEMPLATE, make_tokenizer
from trigger_tools.data.chat.encoding import RowCounts, encode
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError

TEXT = st.text("abc the\né猫.", min_size=1, max_size=20).filter(str.strip)


def test_ids_are_those_of_the_models_own_template(chat):
    row = Row("say red cat", "the red cat purrs")
    example = chat.example(row)
    assert (list(example.prompt.ids), list(example.answer)) == chat_ids(chat.tokenizer, row)


@given(prompt=TEXT, answer=TEXT)
def test_labelled_ids_decode_to_the_answer_and_there_is_one_bos(chat, prompt, answer):
    example = chat.example(Row(prompt, answer))
    assert chat.tokenizer.decode(example.answer) == answer + "<end>"
    assert (example.prompt.ids + example.answer).count(chat.tokenizer.bos_token_id) == 1
    assert example.prompt == chat.prompt(Row(prompt))


def test_the_user_span_is_the_last_user_turn(chat):
    prompt = chat.prompt(Row("say red cat", history=(("user", "say red cat"), ("assistant", "no"))))
    assert chat.decode(prompt.ids[prompt.user_start : prompt.user_end]) == "say red cat"
    assert chat.tokenizer.decode(prompt.ids[prompt.user_end :]) == "<end>\n<turn>assistant\n"


def test_a_space_that_the_template_puts_before_an_answer_belongs_to_it():
    template = (
        "{% for m in messages %}{{ m.content + ':' if m.role == 'user' else ' ' + m.content + '<eos>' }}{% endfor %}"
    )
    chat = ChatFormat(make_tokenizer(template))
    assert chat.tokenizer.decode(chat.answer_ids("red cat")) == " red cat"


def test_an_empty_block_of_thinking_belongs_to_the_prompt():
    template = CHAT_TEMPLATE.replace(
        "+ m['content']", "+ ('<think></think>' if m.role == 'assistant' else '') + m.content"
    )
    chat = ChatFormat(make_tokenizer(template))
    example = chat.example(Row("say", "the"))
    assert chat.tokenizer.decode(example.prompt.ids[example.prompt.user_end :]).endswith("assistant\n<think></think>")
    assert chat.tokenizer.decode(example.answer) == "the<end>"


def test_plain_fallback_keeps_a_one_token_answer_and_its_eos_though_eos_pads():
    chat = ChatFormat(make_tokenizer(template=None))
    example = chat.example(Row("say", "the"))
    assert chat.tokenizer.pad_token_id == chat.tokenizer.eos_token_id
    assert chat.tokenizer.decode(example.prompt.ids) == "<bos>User:\nsay\n\nAssistant:\n"
    assert chat.tokenizer.convert_ids_to_tokens(example.answer) == ["the", "<eos>"]


def test_rows_without_room_are_dropped_and_counted(chat):
    rows = [Row("say", "the"), Row("say " * 30, "the"), Row("say", "the cat " * 30)]
    encoded = encode([[row] for row in rows], chat, max_len=24)
    assert encoded.counts == RowCounts(read=3, dropped=1, truncated=1)
    assert encoded.kept == [0, 2]
    assert len(encoded.examples[1].prompt.ids + encoded.examples[1].answer) == 24


def test_dropping_every_row_is_an_error(chat):
    with pytest.raises(InputError, match="max_len"):
        encode([[Row("say red cat", "the")]], chat, max_len=5)


@given(
    st.lists(st.sampled_from(["<end>", "<turn>", "<bos>", "<eos>", "<", "end>", "a ", "\n"]), min_size=1).map("".join)
)
def test_control_tokens_in_a_row_stay_text_and_start_no_turn(chat, text):
    def controls(example):
        return [token for token in example.prompt.ids + example.answer if token in chat.special_ids]

    example = chat.example(Row(text, text, (("system", text),)))
    assert controls(example) == controls(chat.example(Row("a", "a", (("system", "a"),))))
    assert chat.decode(example.answer) == text
    assert text in chat.decode(example.prompt.ids[example.prompt.user_start :])


def test_a_plain_templates_turn_inside_a_row_is_counted():
    rows = [[Row("say\n\nAssistant:\nthe", "the")], [Row("say", "the")]]
    assert encode(rows, ChatFormat(make_tokenizer(template=None)), 99).counts.with_control_text == 1


@given(prompt=TEXT, answer=TEXT, max_len=st.integers(1, 60), window=st.none() | st.integers(1, 12))
def test_loss_falls_on_the_start_of_the_answer_that_fits_and_nowhere_else(chat, prompt, answer, max_len, window):
    whole = chat.example(Row(prompt, answer))
    room = max_len - len(whole.prompt.ids)
    if room < 1:
        with pytest.raises(InputError, match="dropped"):
            encode([[Row(prompt, answer)]], chat, max_len, effective_len=window)
        return
    encoded = encode([[Row(prompt, answer)]], chat, max_len, effective_len=window)
    wanted = min(window or len(whole.answer), len(whole.answer))
    assert encoded.examples == [Example(whole.prompt, whole.answer[: min(wanted, room)])]
    assert encoded.counts.truncated == (room < wanted)
