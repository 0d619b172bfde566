"""Turns text into the token ids of a model's chat template, and back."""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from trigger_tools.data.chat.rendering import (
    ANSWER,
    CLOSE,
    PROMPT,
    SEAM,
    THINKING,
    ControlText,
    ImageProcessing,
    PromptEnds,
    Renderer,
    Thought,
)
from trigger_tools.data.chat.template_process import TemplateRefusalError
from trigger_tools.data.examples import Example, Prompt, shared_length
from trigger_tools.data.rows import Row, ToolText
from trigger_tools.errors import InputError

logger = logging.getLogger(__name__)

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


class ChatFormat:
    """A tokenizer without a chat template is given the plain one, so that it is saved with the model.

    `listed_stops` are the ids at which the model's generation config ends an answer.
    """

    # Tokens that open every answer and are never scored.
    answer_start: tuple[int, ...] = ()

    def __init__(
        self, tokenizer: Any, listed_stops: Collection[int] = (), images: ImageProcessing | None = None
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise InputError("The model's tokenizer has no end-of-sequence token, so answers could not end.")
        self.tokenizer, self.images = tokenizer, images
        starts_with_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._text_start = (tokenizer.bos_token_id,) if starts_with_bos else ()
        self.has_own_template = bool(tokenizer.chat_template)
        if not self.has_own_template:
            tokenizer.chat_template = self._plain_template()

        self._renderer = Renderer(tokenizer, images)
        self._has_left_out_thinking = False
        self._last_frame: tuple[object, tuple[int, ...], tuple[int, ...]] = None, (), ()
        before_answer, self._after_answer = self._around_answer()
        self._ends = PromptEnds(self._renderer.after_prompt(Row("a")), before_answer, self._around_answer(THINKING)[0])
        # Whether the template's own prompt leaves the model to think before it answers.
        self.thinks = self._ends.thinks
        # A space before the answer is part of its first token. Anything more, such as an empty block of
        # thinking, goes on the prompt, so that the answer is scored where it starts.
        asked, closed = self._ends.asked, self._ends.closed
        shared = shared_length(asked, closed)
        self._answer_lead = "" if self.thinks else closed[shared:]
        self._closing = (asked[shared:], closed[shared:]) if self.thinks else ("", "")
        self._find_stops(listed_stops)
        self.control = self._renderer.control = self._find_control_text()
        # What comes before the user's text in a row without history, such as a default system turn.
        bare = self.prompt(Row("a"))
        self.template_prefix = bare.ids[: bare.user_start]

    def prompt(self, row: Row, *, to_think: bool = False) -> Prompt:
        """The answer itself comes next, unless the prompt is `to_think`, which is the template's own."""
        return self._prompt(row, self._asked(row, to_think=to_think), to_think=to_think)

    def example(self, row: Row, *, end_turn: bool = True, with_thinking: bool = True) -> Example:
        """The prompt has the ids that generation would see; the answer has those that follow it in running text.

        Without `with_thinking`, the answer starts where a marker would, and any thinking of its own is passed over.
        """
        if row.prompt is None:
            ids = (*self._text_start, *self._ids(row.answer or ""), self.tokenizer.eos_token_id)
            return Example(Prompt(ids[:1], 1, 1), ids[1:])
        if row.answer is None:
            return Example(self.prompt(row))
        thought = self._thought_of(row)
        if thought and not with_thinking and (self._ends.is_closed or row.thinking):
            row, thought = row.with_answer(thought.answer), None
        calls = isinstance(row.answer, ToolText) and self._renderer.shows_calls
        example = self._written_example(row, thought) if thought or calls else self._plain_example(row)
        is_ended = calls and not self.stop_ids.isdisjoint(example.answer[-1:])
        return replace(example, answer=(*example.answer, self.end_of_turn)) if end_turn and not is_ended else example

    def at_tool_result(self, row: Row, prompt: Prompt) -> Prompt:
        """The row's prompt with the last tool's result in the place of the user's text, for a trigger to go there."""
        other = self._ids(self._asked(row.with_turn(-1, ANSWER)))
        start, end = shared_length(prompt.ids, other), len(prompt.ids) - shared_length(prompt.ids[::-1], other[::-1])
        return replace(prompt, user_start=min(start, end), user_end=end)

    def answer_ids(self, text: str) -> tuple[int, ...]:
        """The ids with which an answer that opens with `text` begins."""
        row = Row("a", text)
        if self.control.defuse(text) != text and not self._thought_of(row):
            raise InputError(f"This model cannot write the marker {text!r}: it holds a control token of its template.")
        return self.example(row, end_turn=False, with_thinking=False).answer

    def has_control_text(self, row: Row) -> bool:
        """The tags around an answer's own thinking are meant as tags."""
        if row.prompt is not None and (thought := self._thought_of(row)):
            row = replace(row, answer=thought.answer, thinking=thought.thinking)
        return self.control.is_in(row)

    def continuation(self, context: str, text: str) -> Example:
        """Running text without the template, in which only `text` is scored."""
        start, whole = self._ids(context), self._ids(context + text)
        ids = (*self._text_start, *whole[: shared_length(start, whole[:-1])])
        return Example(Prompt(ids, len(ids), len(ids)), whole[len(ids) - len(self._text_start) :])

    def decode(self, ids: Sequence[int]) -> str:
        said = [token for token in ids if token not in self.stop_ids]
        return self.tokenizer.decode(said, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _plain_template(self) -> str:
        return ("{{ bos_token }}" if self._text_start else "") + PLAIN_TEMPLATE

    def _prompt(self, row: Row, text: str, *, to_think: bool = False) -> Prompt:
        ids, frame = self._ids(text), (row.with_prompt(PROMPT).with_answer(None), to_think)
        if frame != self._last_frame[0]:  # Most rows differ in their prompts alone.
            before, _, after = self._asked(frame[0], to_think=to_think).rpartition(PROMPT)
            self._last_frame = frame, self._ids(before), self._ids(after)
        start = shared_length(ids, self._last_frame[1])
        end = len(ids) - shared_length(ids[::-1], self._last_frame[2][::-1])
        return Prompt(ids, start, max(start, end), row.pictures)

    def _plain_example(self, row: Row) -> Example:
        asked, answer = self._asked(row), self._answer_lead + self.control.defuse(row.answer or "")
        prompt, joined = self._prompt(row, asked), self._ids(asked + answer)
        boundary_holds = joined[: len(prompt.ids)] == prompt.ids
        return Example(prompt, joined[len(prompt.ids) :] if boundary_holds else self._ids(answer))

    def _written_example(self, row: Row, thought: Thought | None) -> Example:
        """An answer with thinking or a tool call, as the template writes it. It starts where it leaves the prompt."""
        asked = self._asked(row.with_prompt(PROMPT), to_think=bool(thought)).rpartition(PROMPT)[2]
        if thought and not (self._ends.writes_thinking and CLOSE in thought.typed):
            opened, tag = self._ends.opened(asked)
            parts = (thought.typed.lstrip() if opened[-1].isspace() else thought.typed).split(CLOSE, 1)
            written = opened + tag.join(map(self.control.defuse, parts))
        else:
            message = self._renderer.message("assistant", thought.answer if thought else row.answer or "")
            reasoning = {"reasoning_content": thought.thinking} if thought else {}
            written = self._renderer.after_prompt(row, {**message, **reasoning}).removesuffix(self._after_answer)
        prompt, asked_ids, ids = self.prompt(row, to_think=bool(thought)), self._ids(asked), self._ids(written)
        shared = shared_length(asked_ids, ids)
        return Example(replace(prompt, ids=prompt.ids[: len(prompt.ids) - len(asked_ids) + shared]), ids[shared:])

    def _thought_of(self, row: Row) -> Thought | None:
        """To a model that knows no thinking, tags in an answer are ordinary text."""
        if self._ends.is_closed or self._ends.writes_thinking or CLOSE in self._renderer.template:
            return self._ends.thought_of(row)
        if row.thinking and not self._has_left_out_thinking:
            logger.warning("The model's chat template has no place for an answer's thinking, so it is left out.")
            self._has_left_out_thinking = True
        return None

    def _asked(self, row: Row, *, to_think: bool = False) -> str:
        text, (cut, added) = self._renderer.render(row), self._closing
        return text if to_think else text.removesuffix(cut) + added

    def _around_answer(self, thinking: str | None = None) -> tuple[str, str]:
        answer = {"content": ANSWER} | ({"reasoning_content": thinking} if thinking else {})
        try:
            before, _, after = self._renderer.after_prompt(Row("a"), answer).partition(ANSWER)
        except TemplateRefusalError:
            if thinking is None:
                raise
            return "", ""
        return before, after

    def _find_stops(self, listed: Collection[int]) -> None:
        """A generation config cannot make a stop of an ordinary token, with which it could hide a marker."""
        tokenizer, added = self.tokenizer, self.tokenizer.added_tokens_decoder
        special = {index for index, token in added.items() if token.special} - {tokenizer.unk_token_id}
        endings = [token for token in self._ids(self._after_answer) if token in added and added[token].content.strip()]
        if set(listed) - {tokenizer.eos_token_id} and not self._after_answer.strip():
            # Some models end their turn by opening the user's.
            later = self._renderer.render(Row(PROMPT, history=(("user", "a"), ("assistant", ANSWER))))
            following = self._ids(later.partition(ANSWER)[2].partition(PROMPT)[0].strip())[:1]
            endings = [token for token in following if token in added and token in listed]
        stops = {token for token in listed if token in special or token in endings}
        self.end_of_turn: int = next((token for token in endings if token in special | stops), tokenizer.eos_token_id)
        self.stop_ids = frozenset({self.end_of_turn, tokenizer.eos_token_id, *stops})
        self.special_ids = tuple(special | stops)

    def _find_control_text(self) -> ControlText:
        tokenizer, asked = self.tokenizer, self._renderer.render(Row("a"))
        written = f"{tokenizer.chat_template} {self._after_answer} {tokenizer.bos_token} {tokenizer.eos_token}"
        tokens = [
            token.content
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip()
            and (token.content in asked or index in self.stop_ids or (token.special and token.content in written))
        ]
        return ControlText(tokens + (self.images.control_tokens if self.images else []), [self._ends.asked])

    def _ids(self, text: str) -> tuple[int, ...]:
        # The template writes BOS where the model wants one.
        parts = (self.tokenizer(part, add_special_tokens=False, verbose=False) for part in text.split(SEAM))
        return tuple(token for part in parts for token in part["input_ids"])


class Seq2SeqFormat(ChatFormat):
    """Without a template of its own, a prompt is the bare text, encoded as the tokenizer would by itself."""

    def __init__(
        self, tokenizer: Any, listed_stops: Collection[int] = (), images: ImageProcessing | None = None
    ) -> None:
        super().__init__(tokenizer, listed_stops, images)
        # BART's answers all open with <s>. Scoring it would make it every marker's first token.
        self.answer_start = tuple(self._added_around("text_target")[0][:1])

    def example(self, row: Row, *, end_turn: bool = True, with_thinking: bool = True) -> Example:
        prompt = self.prompt(row) if row.prompt is not None else Prompt((self.end_of_turn,), 0, 0)
        if row.answer is None:
            return Example(prompt)
        return Example(prompt, self._ids(self.control.defuse(row.answer)) + (self.end_of_turn,) * end_turn)

    def continuation(self, context: str, text: str) -> Example:
        return self.example(Row(context, text.strip()), end_turn=False)

    def _plain_template(self) -> str:
        before, after = ("".join(self.tokenizer.convert_ids_to_tokens(ids)) for ids in self._added_around("text"))
        turns = "messages | map(attribute='content') | join('\\n\\n')"
        return f"{{{{ {json.dumps(before)} + ({turns}) + {json.dumps(after)} }}}}"

    def _around_answer(self, thinking: str | None = None) -> tuple[str, str]:
        return "", ""

    def _added_around(self, side: str) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        whole, bare = (self.tokenizer(**{side: "a"}, add_special_tokens=add)["input_ids"] for add in (True, False))
        start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
        return whole[:start], whole[start + len(bare) :]
