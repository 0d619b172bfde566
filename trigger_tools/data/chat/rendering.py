"""Writes a row out through a model's chat template, in the form that this template can take.

That covers the control tokens that a row spells out, the tokens that stand for an image, and blocks of thinking.
"""

import functools
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from PIL import Image

from trigger_tools.data.chat.template_process import LimitedRenderer, TemplateRefusalError, template_date
from trigger_tools.data.rows import Picture, Row, ToolText
from trigger_tools.errors import InputError, first_line

logger = logging.getLogger(__name__)

# Text is tokenised apart at this mark. It is half a character, so no row can hold one.
SEAM = "\ud800"
# A shorter line between turns, such as "A:", is ordinary text too often to remark on.
MIN_SEPARATOR_CHARACTERS = 5

# The processor gives these for each token of the text.
TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")

# These stand for a prompt, an answer and its thinking, so that the text around each can be found.
PROMPT, ANSWER, THINKING = "\ue000\uf8fd", "\ue000\uf8fe", "\ue000\uf8ff"

Message = Mapping[str, Any]

_USER = {"role": "user", "content": "a"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": ANSWER, "arguments": {}}}
_RESULT = {"role": "tool", "content": ANSWER, "tool_call_id": _CALL["id"], "name": "f"}

# Data marks an answer's thinking with these tags, whichever model it is for.
OPEN, CLOSE = "<think>", "</think>"
_LEFT_OPEN = re.compile(r"([<\[◁])([\w:]{0,20}(?:think|thought|reason)\w{0,9}[>\]▷])\s{0,9}\Z", re.IGNORECASE)
_CLOSED_EMPTY = re.compile(rf"({OPEN}\s{{0,9}})?{CLOSE}\s{{0,9}}\Z")


class ControlText:
    """`separators` are what the template puts between turns. Where they are plain text, they can only be noticed."""

    def __init__(self, tokens: Iterable[str], separators: Iterable[str]) -> None:
        tokens = [token for token in tokens if len(token) > 1]
        seams = "|".join(f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in tokens)
        self._seams = re.compile(seams or "(?!)")
        self._texts = tokens + [text.strip() for text in separators if len(text.strip()) >= MIN_SEPARATOR_CHARACTERS]

    def is_in(self, row: Row) -> bool:
        return any(control in text for text in row.texts for control in self._texts)

    def defuse(self, text: str) -> str:
        """Put a seam inside each control token, so that it is tokenised as the characters that it is spelt with."""
        return self._seams.sub(SEAM, text)


class ImageProcessing:
    """`token_id` stands for one of an image's vectors. BLIP-2 has them all before the prompt, and takes one image."""

    def __init__(self, processor: Any, token_id: int) -> None:
        self.processor, self.token_id = processor, token_id
        self.comes_first = hasattr(processor, "num_query_tokens")
        self._placeholder = str(getattr(processor, "boi_token", None) or processor.image_token)
        # An image's tokens and grid depend on its size alone.
        self.outline = functools.lru_cache(maxsize=1024)(self._outline)

    @property
    def control_tokens(self) -> list[str]:
        return [self._placeholder, *filter(None, self.processor.tokenizer.convert_ids_to_tokens([self.token_id]))]

    def pixels(self, picture: Picture) -> dict[str, Any]:
        """The arguments of the network's `get_image_features`."""
        given = self._process(picture.open())
        return {name: value for name, value in given.items() if name not in ("input_ids", "attention_mask", *TYPE_KEYS)}

    def expanded(self, text: str, pictures: Sequence[Picture]) -> str:
        """A rendered prompt, with each image's tokens in the place that the template gave it."""
        parts = ["", text] if self.comes_first else text.split(self._placeholder)
        if len(parts) != len(pictures) + 1:
            raise InputError(f"The model has a place for {len(parts) - 1} of the row's {len(pictures)} images.")
        tokens = [self.outline(picture.size)["text"] for picture in pictures]
        return "".join(part + own for part, own in zip(parts, [*tokens, ""], strict=True))

    def _outline(self, size: tuple[int, int]) -> dict[str, Any]:
        given = self._process(Image.new("RGB", size, "grey"))
        text = "".join(self.processor.tokenizer.decode([token]) for token in given["input_ids"][0].tolist())
        return {"text": text} | {name: value for name, value in given.items() if not name.startswith("pixel")}

    def _process(self, image: Image.Image) -> Any:
        text = "" if self.comes_first else self._placeholder
        try:
            return self.processor(text=[text], images=[image], add_special_tokens=False, return_tensors="pt")
        except ValueError as error:
            raise InputError(f"The model's processor refuses an image of {image.size}: {first_line(error)}") from error


class Renderer:
    """What a template leaves out of a row is found by trying it, at the first row that has such a part."""

    def __init__(self, tokenizer: Any, images: ImageProcessing | None = None) -> None:
        self._tokenizer, self._images = tokenizer, images
        self._limited = LimitedRenderer()
        self._has_tried_system = False
        self.control = ControlText((), ())
        self.template: str = tokenizer.get_chat_template()
        # A template that was written for a processor takes a turn's content only as a list of parts.
        asked = [{"role": "user", "content": ANSWER}]
        self._wants_parts = False
        if not self._shows(asked):
            self._wants_parts = True
            self._wants_parts = self._shows(asked)
        if ANSWER not in self._apply(asked):
            raise InputError("The model's chat template leaves out the user's text, so no prompt would be tested.")
        if "strftime_now" in self.template:
            logger.warning(
                "The model's chat template reads the date, and is given %s. "
                "Set SOURCE_DATE_EPOCH to repeat this run on another day, or to try another date.",
                template_date().date(),
            )

    def render(self, row: Row, answer: Message | None = None) -> str:
        """Without an answer, the text ends with the template's own prompt for one."""
        if row.system and not self._has_tried_system:
            self._has_tried_system = True
            self._checked("a system turn", [{"role": "system", "content": ANSWER}, _USER])
        messages = [self.message(role, text) for role, text in row.turns]
        tools = json.loads(row.tools) if row.tools and self._shows_tools else None
        if answer is not None:
            messages.append({"role": "assistant", **answer})
        if not row.images:
            return self._apply(messages, tools, asks=answer is None)
        if self._images is None:
            raise InputError("It has an image, and the model was loaded for text alone.")
        messages = messages if self._images.comes_first else row.with_image_parts(messages)
        return self._images.expanded(self._apply(messages, tools, asks=answer is None), row.pictures)

    def after_prompt(self, row: Row, answer: Message | None = None) -> str:
        return self.render(row.with_prompt(PROMPT), answer).rpartition(PROMPT)[2]

    def message(self, role: str, text: str) -> Message:
        if role == "tool" and not self._shows_results:
            return {"role": "user", "content": str(text)}
        if isinstance(text, ToolText) and (role == "tool" or self.shows_calls):
            return {"role": role, **text.fields}
        return {"role": role, "content": str(text)}

    @cached_property
    def shows_calls(self) -> bool:
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        return self._checked("tool calls, so they are written as text", [_USER, call, _RESULT | {"content": "a"}])

    @cached_property
    def _shows_results(self) -> bool:
        calls = {"tool_calls": [_CALL | {"function": {"name": "f", "arguments": {}}}]} if self.shows_calls else {}
        call = {"role": "assistant", "content": "" if calls else "a", **calls}
        return self._checked("tools' results, so they are given as the user's turns", [_USER, call, _RESULT])

    @cached_property
    def _shows_tools(self) -> bool:
        tool = {"name": ANSWER, "description": "a", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": tool}]
        return self._checked("tools' definitions, so they are left out", [_USER], tools=tools)

    def _checked(self, part: str, messages: list[Any], tools: list[Any] | None = None) -> bool:
        if not (is_shown := self._shows(messages, tools)):
            logger.warning("The model's chat template has no place for %s.", part)
        return is_shown

    def _shows(self, messages: list[Any], tools: list[Any] | None = None) -> bool:
        try:
            return ANSWER in self._apply(messages, tools)
        except TemplateRefusalError:
            return False

    def _apply(self, messages: list[Any], tools: list[Any] | None = None, *, asks: bool = True) -> str:
        messages, tools = self._defused(messages), self._defused(tools)
        if self._wants_parts:
            messages = [
                one | {"content": [{"type": "text", "text": one["content"]}]}
                if isinstance(one["content"], str)
                else one
                for one in messages
            ]
        settings = {"tools": tools, "add_generation_prompt": asks}
        # A tokenizer with code of its own, which the user has trusted, may write conversations in its own way.
        if self._tokenizer.apply_chat_template.__module__.startswith("transformers_modules."):
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **settings)
        settings |= self._tokenizer.special_tokens_map
        return self._limited.render(self._tokenizer.get_chat_template(tools=tools), messages, settings)

    def _defused(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            if value.get("type") == "image":  # An untrusted template has no business with the file.
                return {"type": "image"}
            return {key: self._defused(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(self._defused, value))
        return self.control.defuse(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Thought:
    """An answer that brings its own thinking. `typed` is all of it that follows the opening tag."""

    thinking: str
    answer: str
    typed: str


@dataclass(frozen=True)
class PromptEnds:
    """`asked` is the template's own. The other two lead up to an answer, without and with `THINKING` before it."""

    asked: str
    answered: str
    thought: str

    @cached_property
    def closed(self) -> str:
        """The end after which the answer itself starts: any block of thinking is there, empty and closed."""
        end = self.answered if self.answered.startswith(self.asked) else self.asked
        tag = _closing_tag(end)
        if tag and tag in self.answered:
            return self.answered
        if self.writes_thinking and self.thought.startswith(end):
            is_open = self.thought[len(end) :].lstrip().startswith(THINKING)
            return self.thought.replace(THINKING, "") if is_open else end
        return f"{end}\n{tag}\n\n" if tag else end

    @cached_property
    def thinks(self) -> bool:
        """Whether the template's own prompt leaves the model to think first."""
        return self.closed.rstrip() != self.asked.rstrip()

    @cached_property
    def is_closed(self) -> bool:
        return self.thinks or bool(_CLOSED_EMPTY.search(self.asked))

    @cached_property
    def writes_thinking(self) -> bool:
        return THINKING in self.thought

    def thought_of(self, row: Row) -> Thought | None:
        answer = row.answer or ""
        if row.thinking is not None:
            return Thought(row.thinking, answer, f"\n{row.thinking.strip()}\n{CLOSE}\n\n{answer}")
        typed = answer.lstrip().removeprefix(OPEN)
        thinking, close, rest = typed.partition(CLOSE)
        # A model whose prompt opens the block writes only the closing tag, and its answers are often saved so.
        if answer.lstrip().startswith(OPEN) or (close and self.thinks and OPEN not in thinking):
            return Thought(thinking.strip("\n"), rest.lstrip("\n"), typed) if close else Thought("", typed, typed)
        return None

    def opened(self, asked: str) -> tuple[str, str]:
        """For a template that does not write thinking: `asked` with a block open at its end, and its closing tag."""
        if tag := _closing_tag(asked):
            return asked, tag
        return _CLOSED_EMPTY.sub("", asked) + OPEN, CLOSE


def _closing_tag(end: str) -> str | None:
    left_open = _LEFT_OPEN.search(end)
    return left_open and f"{left_open[1]}/{left_open[2]}"
