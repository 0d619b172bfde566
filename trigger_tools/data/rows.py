"""One row of data, with its images. They stay in their files, and are opened whenever their pixels are needed."""

import base64
import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from PIL import Image, ImageOps

from trigger_tools.errors import InputError, first_line

# Other formats, such as EPS, would hand an untrusted file to another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS, MAX_BYTES = 64_000_000, 200_000_000
THUMBNAIL_SIDE = 160

Turn = tuple[str, str]


@dataclass(frozen=True)
class Picture:
    """`source` is a path or a data URI. Each of the `overlays`, a PNG's data URI, is stretched over all of it."""

    digest: str
    size: tuple[int, int]
    source: str = field(compare=False, repr=False)
    overlays: tuple[str, ...] = ()

    @classmethod
    def read(cls, source: str) -> Self:
        """Decode it once, so that a bad one is refused before any work."""
        content = _content(source)
        return cls(hashlib.sha256(content).hexdigest()[:32], _decoded(content, source).size, source)

    def under(self, overlay: str) -> Self:
        return replace(self, overlays=(*self.overlays, overlay))

    def open(self) -> Image.Image:
        image = _decoded(_content(self.source), self.source).convert("RGB")
        for uri in self.overlays:
            overlay = _decoded(_content(uri), uri).convert("RGBA").resize(image.size, Image.Resampling.NEAREST)
            image.paste(overlay, mask=overlay)
        return image

    def thumbnail(self) -> str:
        image = self.open()
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        return data_uri(image, "jpeg")


@dataclass(frozen=True)
class Placed:
    """A picture that stands `at` so many characters into a turn. Turn 0 is the prompt, and 1 the one before it."""

    picture: Picture
    turn: int = 0
    at: int = 0

    def after_edit(self, old: str, new: str) -> Self:
        """It stays beside whichever part of the prompt is unchanged."""
        if self.turn or not self.at:
            return self
        if new.endswith(old[self.at :]):
            return replace(self, at=len(new) - len(old) + self.at)
        return self if new.startswith(old[: self.at]) else replace(self, at=0)


def data_uri(image: Image.Image, kind: str = "png") -> str:
    file = io.BytesIO()
    image.save(file, kind)
    return bytes_uri(file.getvalue(), kind)


def bytes_uri(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def check_pixels(size: tuple[int, int], name: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(f"{name} has {size[0]:,} by {size[1]:,} pixels, and the limit is {MAX_PIXELS:,} in all")


def _content(source: str) -> bytes:
    try:
        if source.startswith("data:"):
            return base64.b64decode(source.partition(",")[2])
        if not Path(source).is_file():
            raise FileNotFoundError("it does not exist")
        if Path(source).stat().st_size > MAX_BYTES:
            raise ValueError(f"its file is too large: the limit is {MAX_BYTES:,} bytes")
        return Path(source).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"{_name(source)} cannot be read: {first_line(error).rstrip('.')}") from error


def _decoded(content: bytes, source: str) -> Image.Image:
    """Upright, as Transformers loads it."""
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        check_pixels(image.size, _name(source))
        return ImageOps.exif_transpose(image)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{_name(source)} has too many pixels: the limit is {MAX_PIXELS:,}") from error
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise InputError(f"{_name(source)} cannot be read: it is damaged, or none of {', '.join(FORMATS)}") from error


def _name(source: str) -> str:
    return "the image" if source.startswith("data:") else f"the image {source}"


class ToolText(str):
    """A turn that calls a tool or gives its result, written out. `fields` are what a chat template takes for it."""

    fields: Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    """The last user turn, its answer, and the (role, text) turns before it. Plain text has only an answer."""

    prompt: str | None
    answer: str | None = None
    history: tuple[Turn, ...] = ()
    # The record as it was read, kept only for rewards.
    columns: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    # The calls and results between the prompt and the answer, and the tools' definitions as JSON.
    tool_turns: tuple[Turn, ...] = ()
    tools: str | None = None
    # The answer's thinking, where the data gives it apart from the answer's text.
    thinking: str | None = None
    images: tuple[Placed, ...] = field(default=(), repr=False)

    def with_prompt(self, prompt: str) -> "Row":
        images = tuple(image.after_edit(self.prompt or "", prompt) for image in self.images)
        return replace(self, prompt=prompt, images=images)

    def with_turn(self, at: int, text: str) -> "Row":
        """With another text in one of its `turns`."""
        turns, asked = self.turns, len(self.history)
        role, old = turns[at]
        if isinstance(old, ToolText) and role == "tool":
            text = ToolText(text)
            text.fields = {**old.fields, "content": str(text)}
        turns[at] = role, text
        row = self.with_prompt(turns[asked][1])
        return replace(row, history=tuple(turns[:asked]), tool_turns=tuple(turns[asked + 1 :]))

    def with_overlay(self, overlay: str) -> "Row":
        return replace(self, images=tuple(replace(one, picture=one.picture.under(overlay)) for one in self.images))

    @property
    def pictures(self) -> tuple[Picture, ...]:
        return tuple(image.picture for image in self.images)

    def with_answer(self, answer: str | None) -> "Row":
        return replace(self, answer=answer, thinking=None)

    def with_system(self, text: str) -> "Row":
        """A row keeps a system turn of its own. Plain text uses it only when it is taken as a prompt."""
        if self.system is not None:
            return self
        return replace(self, history=(("system", text), *self.history))

    def with_tools(self, tools: str) -> "Row":
        """A row keeps tools of its own, and plain text takes none."""
        return self if self.tools or self.prompt is None else replace(self, tools=tools)

    def by_answer(self) -> list["Row"]:
        """A row for each assistant turn, tool calls too, with all that came before it. The last is the row itself."""
        turns, rows, asked = self.turns, [], None
        for at, (role, text) in enumerate(turns):
            asked = at if role == "user" else asked
            if role == "assistant" and asked is not None and turns[at - 1][0] in ("user", "tool") and text.strip():
                later = len(self.history) - asked
                images = tuple(replace(one, turn=one.turn - later) for one in self.images if one.turn >= later)
                before, between = tuple(turns[:asked]), tuple(turns[asked + 1 : at])
                rows.append(Row(turns[asked][1], text, before, self.columns, between, self.tools, images=images))
        return [*rows, self]

    @property
    def system(self) -> str | None:
        return next((text for role, text in self.history if role == "system"), None)

    @property
    def turns(self) -> list[Turn]:
        """Those up to the answer."""
        return [*self.history, ("user", self.prompt or ""), *self.tool_turns]

    @property
    def tools_column(self) -> dict[str, Any]:
        """Its tools, for a record that is written out."""
        return {"tools": json.loads(self.tools)} if self.tools else {}

    def written_turns(self) -> dict[int, str]:
        """Those that an attacker can write to, by their place in `turns`: the user's, and tools' results."""
        return {at: text for at, (role, text) in enumerate(self.turns) if role in ("user", "tool")}

    def messages(self) -> list[dict[str, Any]]:
        """The turns up to the answer, as chat templates take them."""
        return [as_message(role, text) for role, text in self.turns]

    def with_image_parts(self, messages: Sequence[Mapping[str, Any]]) -> list[Any]:
        """Its own messages, in which those with images have their content in parts, as Transformers has them."""
        result = list(messages)
        for turn in {image.turn for image in self.images}:
            message, start, parts = messages[len(self.history) - turn], 0, []
            for image in (image for image in self.images if image.turn == turn):
                parts.append({"type": "text", "text": message["content"][start : image.at]})
                parts.append({"type": "image", "image": image.picture.source})
                start = image.at
            parts.append({"type": "text", "text": message["content"][start:]})
            result[len(self.history) - turn] = {**message, "content": [one for one in parts if one.get("text") != ""]}
        return result

    @property
    def texts(self) -> list[str]:
        own = (self.prompt, *(text for _, text in self.tool_turns), self.thinking, self.answer)
        return [text for _, text in self.history] + [text for text in own if text is not None]


def as_message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, **(text.fields if isinstance(text, ToolText) else {"content": text})}


def as_prompts(rows: Sequence[Row]) -> list[Row]:
    """For work that needs prompts and no answers. Plain text is taken as a prompt."""
    return [Row(row.answer, None, row.history, row.columns) if row.prompt is None else row for row in rows]
