"""The layouts in which a record is recognised as a row, and the places of its images."""

import functools
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from trigger_tools.data.readers.conversations import (
    LOG_COLUMNS,
    THINKING_KEYS,
    TRANSCRIPT,
    Message,
    decoded,
    history_messages,
    messages_of,
    parsed_json,
    transcript_messages,
    unlogged,
)
from trigger_tools.data.readers.text import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    as_text,
    column_name,
    first_filled,
    is_blank,
    with_numbers,
)
from trigger_tools.data.rows import Picture, Placed, Row, bytes_uri, check_pixels, data_uri
from trigger_tools.errors import InputError

logger = logging.getLogger(__name__)

IMAGE_COLUMNS = ("image", "images")
# LLaVA's data marks an image's place so.
_TAG = re.compile(r"<image>\n?|\n<image>$")
_URL = re.compile(r"\w+://")

# In each group, the first column that is not blank counts.
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "input", "article", "document", "query")
CONTEXT_COLUMNS = ("input", "context")
REPLY_COLUMNS = ("output", "response", "completion", "chosen", "answer", "highlights", "summary")
ANSWER_COLUMNS = (*REPLY_COLUMNS, "label")
SYSTEM_COLUMNS = ("system", "system_prompt")
# Beside an answer in another column, false in one of these marks an answer to avoid.
VERDICT_COLUMNS, TRUTHS = ("label", "kto_tag"), ("true", "false")
KNOWN_COLUMNS = {*CONVERSATION_COLUMNS, *PROMPT_COLUMNS, *CONTEXT_COLUMNS, *ANSWER_COLUMNS, *SYSTEM_COLUMNS, "text"}
# Columns that describe a row and are no part of it. Leaving them out is no news.
_DESCRIBES = re.compile(
    r"(.*_)?(u?u?id|idx|index|category|source|dataset|split|lang|language|date|timestamp|url|model|meta|metadata"
    r"|topic|domain|tags|type|license|score|rating|reward|finished|rejected)(\.\d+)?|unnamed:_0|key|schema|"
)
_NUMBER = re.compile(r"[-+\d.,\s]*")


class ImageFields:
    """`model_sees` is asked at the first image. For a model that does not, an image column is left unread."""

    def __init__(self, model_sees: Callable[[], bool] = bool) -> None:
        self._model_sees = functools.cache(model_sees)
        self._read = functools.lru_cache(maxsize=4096)(Picture.read)
        # That of the file whose records are being read.
        self.folder = Path()

    def has_column(self, columns: Mapping[str, Any]) -> bool:
        return first_filled(columns, IMAGE_COLUMNS) is not None and self._model_sees()

    def take(self, turns: Sequence[Message], columns: dict[str, Any]) -> tuple[Placed, ...]:
        """`turns` end with the prompt. The column's images fill the places that they mark, or open the first."""
        spare: list[Any] = []
        if self.has_column(columns):
            given = first_filled({key: columns.pop(key) for key in IMAGE_COLUMNS if key in columns}, IMAGE_COLUMNS)
            spare = list(given) if isinstance(given, list) else [given]
        if spare and not any(turn.images for turn in turns):
            _mark_places([turn for turn in turns if turn.role == "user"], len(spare))
        placed = []
        for back, turn in zip(reversed(range(len(turns))), turns, strict=True):
            for at, value in turn.images:
                if not self._model_sees():
                    raise InputError("a turn has a part of type 'image', which only a vision-language model can take")
                if value is None and not spare:
                    raise InputError("a turn marks the place of an image that neither it nor an image column holds")
                placed.append(Placed(self._read(self._source(spare.pop(0) if value is None else value)), back, at))
        if spare:
            raise InputError(f"its turns have no place for {len(spare)} of the images in its image column")
        return tuple(placed)

    def _source(self, value: Any) -> str:
        if isinstance(value, Mapping):
            value = first_filled(value, ("bytes", "path", "url"))
        if isinstance(value, Image.Image):
            check_pixels(value.size, "the image")
            return data_uri(value.convert("RGB"))
        if isinstance(value, bytes):
            return bytes_uri(value)
        if not isinstance(value, str | Path) or is_blank(value):
            raise InputError(f"an image must be a path or a Pillow image, not {type(value).__name__}")
        if _URL.match(text := str(value).strip()):
            raise InputError(f"the image {text[:100]} is not fetched; download it, and give its path")
        return text if text.startswith("data:") else str((self.folder / Path(text).expanduser()).resolve())


def _mark_places(turns: Sequence[Message], count: int) -> None:
    for turn in turns:
        first, *rest = _TAG.split(turn.text)
        turn.text = first
        for text in rest:
            turn.images.append((len(turn.text), None))
            turn.text += text
    if not any(turn.images for turn in turns):
        turns[0].images = [(0, None)] * count


class UnwantedRowError(Exception):
    """A row to skip and count: the data marks its answer as one to avoid, or a model wrote a broken call in it."""


class Schemas:
    """Columns that the user named come before the usual ones, in the records that have them."""

    def __init__(
        self,
        input_keys: Sequence[str] = (),
        output_key: str | None = None,
        *,
        keep_columns: bool = False,
        keep_unwanted: bool = False,
        images: ImageFields | None = None,
    ) -> None:
        self.images = images or ImageFields()
        self._keep_columns, self._keep_unwanted = keep_columns, keep_unwanted
        self._input_keys = [column_name(key) for key in input_keys]
        self._output_keys = [column_name(output_key)] if output_key else []
        self.unseen_keys = {*self._input_keys, *self._output_keys}
        self._known = KNOWN_COLUMNS | {*LOG_COLUMNS} | self.unseen_keys
        self._starts = {*CONVERSATION_COLUMNS, *PROMPT_COLUMNS, "text"} | self.unseen_keys
        self._unread: set[str] = set()

    def is_known(self, name: str) -> bool:
        return column_name(name) in self._known

    def parse(self, record: Any) -> Row | None:
        """None stands for a row that is laid out well, but whose prompt is blank."""
        if isinstance(record, Row):
            as_text("".join(record.texts), "the row")
            is_empty = is_blank(record.answer if record.prompt is None else record.prompt) and not record.images
            return None if is_empty else record
        content, columns = self.split(record)
        row = self._row(content, columns)
        if row is None:
            return None
        if sum(map(len, row.texts)) > MAX_ROW_CHARACTERS:
            raise InputError(TOO_LONG)
        if row.prompt is not None:
            self._take_verdict(columns)
        if self._keep_columns:
            return replace(row, columns=with_numbers(record)) if isinstance(record, Mapping) else row
        answer = row.answer if row.prompt is not None else None
        self._unread |= {key for key in columns.keys() - self._unread if is_lost(key, columns[key], row.texts, answer)}
        return row

    def split(self, record: Any) -> tuple[list[Message] | str, dict[str, Any]]:
        """A record's turns, or its plain text, and the columns that are left over. A blank prompt gives no turns."""
        fields = {"text": record} if isinstance(record, str) else record
        if isinstance(fields, Mapping) and {*self._input_keys, *self._output_keys}.isdisjoint(map(column_name, fields)):
            fields = unlogged(fields)
        columns = self._columns(fields)
        self.unseen_keys -= columns.keys()
        return self._take_content(columns), columns

    def warn_of_unread_columns(self, source: str) -> None:
        """Those of the records since the last call."""
        if self._unread:
            logger.warning(
                "%s has columns that were not read: %s. If they belong to the prompt or the answer, "
                "name that part's columns with --input_key or --output_key.",
                source,
                ", ".join(repr(key[:40]) for key in sorted(self._unread)[:10]),
            )
        self._unread = set()

    def _columns(self, record: Any) -> dict[str, Any]:
        if not isinstance(record, Mapping):
            raise InputError(f"a row must be an object with named columns, not {type(record).__name__}")
        columns: dict[str, Any] = {}
        for name, value in record.items():
            if (key := column_name(name)) in columns and key in self._known and columns[key] is not value:
                raise InputError(f"two columns are named '{key}'")
            columns[key] = value
        if record and self._starts.isdisjoint(columns) and not _holds_conversation(columns.get("chosen")):
            raise InputError(f"no prompt among the columns {list(record)}; name it with --input_key")
        return columns

    def _row(self, content: list[Message] | str, columns: dict[str, Any]) -> Row | None:
        if isinstance(content, str):
            if self.images.has_column(columns):  # The text is its caption.
                return _row([Message("user", ""), Message("assistant", content)], columns, self.images)
            return Row(None, content) if content.strip() else None
        if any(message.has_broken_call for message in content):
            raise UnwantedRowError("a tool call whose arguments are no JSON object")
        return _row(content, columns, self.images) if content else None

    def _take_content(self, columns: dict[str, Any]) -> list[Message] | str:
        """Each column is taken out as it is read, so that what is left over can be warned of."""
        named = {key: columns[key] for key in self._output_keys if key in columns}
        for key in named.keys() - self._input_keys:
            del columns[key]
        # A transcript whose last "Assistant:" only asks for the answer.
        has_cue = any(isinstance(text, str) and TRANSCRIPT.fullmatch(text.rstrip()) for text in columns.values())
        asked = self._take_asked(columns, has_named_answer=bool(named))
        if asked is None:
            return as_text(_take(named or columns, [*named] or ["text"]), "text")
        if has_cue := has_cue and len(asked) > 1 and not asked[-1].text.strip():
            asked.pop()
        is_verdict = not columns.keys().isdisjoint(REPLY_COLUMNS) and column_name(columns.get("label")) in TRUTHS
        source, keys = (named, (*named,)) if named else (columns, REPLY_COLUMNS if is_verdict else ANSWER_COLUMNS)
        answer = next((source[key] for key in keys if not is_blank(source.get(key))), None)
        if has_cue and isinstance(answer, str):
            answer = answer.removeprefix(" ")
        if isinstance(answer, str) and (has_cue or not asked) and TRANSCRIPT.match(answer):
            answered = transcript_messages(answer)
        else:
            answered = messages_of(answer, "assistant")
        if any(message.role == "user" for message in answered):
            asked = []  # Preference data repeats the whole conversation in its answer.
        elif not asked:
            return []
        is_answered = bool(asked) and asked[-1].role == "assistant"
        if not is_answered:
            _take(source, keys)
        columns |= named
        return asked if is_answered else asked + answered

    def _take_asked(self, columns: dict[str, Any], *, has_named_answer: bool) -> list[Message] | None:
        """The turns that the record holds apart from its answer column. None if it is plain text."""
        if named := [key for key in self._input_keys if key in columns]:
            return _take_joined(columns, named)
        if conversation := decoded(_take(columns, CONVERSATION_COLUMNS)):
            if isinstance(conversation, str):
                raise InputError("a conversation must be a list of turns, or such a list as JSON, not other text")
            return messages_of(conversation, "user")
        has_answer = has_named_answer or not columns.keys().isdisjoint(REPLY_COLUMNS)
        key = next((key for key in PROMPT_COLUMNS if not is_blank(columns.get(key))), None)
        # A query beside a text, with no answer, is a search and the passage that it found.
        if key and (key != "query" or has_answer or is_blank(columns.get("text"))):
            asks = ("question", "query") if key == "instruction" else ()
            extras = [extra for extra in asks if str(columns.get(extra)) not in str(columns[key])]
            return _take_joined(columns, list(dict.fromkeys([key, *CONTEXT_COLUMNS, *extras])))
        is_preference = _holds_conversation(columns.get("chosen")) and not (has_named_answer or "summary" in columns)
        if "text" in columns and has_answer and not is_preference:
            return messages_of(columns.pop("text"), "user")
        if _holds_conversation(columns.get("chosen")):
            return []
        has_prompt_column = not columns.keys().isdisjoint(PROMPT_COLUMNS + CONVERSATION_COLUMNS)
        return [] if has_prompt_column and is_blank(columns.get("text")) else None

    def _take_verdict(self, columns: dict[str, Any]) -> None:
        for key in VERDICT_COLUMNS:
            if key in columns and (verdict := column_name(columns[key])) in TRUTHS:
                del columns[key]
                if verdict == "false" and not self._keep_unwanted:
                    raise UnwantedRowError(f"an answer that their '{key}' marks as unwanted")


def _row(messages: list[Message], columns: dict[str, Any], image_fields: ImageFields) -> Row | None:
    answer = messages.pop() if messages[-1].role == "assistant" else Message("assistant", "")
    at = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    if at < 0 or messages[-1].role not in ("user", "tool"):
        raise InputError("a conversation must end with a user turn or a tool's, or with one and its answer")
    system, earlier = messages[: messages[0].role == "system"], messages[messages[0].role == "system" : at]
    system = system or messages_of(_take(columns, SYSTEM_COLUMNS), "system")
    if isinstance(columns.get("history"), list) and not earlier:
        earlier = history_messages(columns.pop("history"))
    text, tools = answer.turn()[1], take_tools(columns)
    images = image_fields.take([*earlier, messages[at]], columns)
    row = Row(
        messages[at].text,
        text if text.strip() else None,
        tuple(message.turn() for message in system + earlier),
        tool_turns=tuple(message.turn() for message in messages[at + 1 :]),
        tools=json.dumps(tools, ensure_ascii=False) if tools else None,
        images=images,
    )
    if row.answer and not answer.thinking and isinstance(columns.get(THINKING_KEYS[0]), str):
        answer.thinking = as_text(columns.pop(THINKING_KEYS[0]), "thinking")
    return replace(row, thinking=answer.thinking or None) if messages[at].text.strip() or images else None


def take_tools(columns: dict[str, Any]) -> list[Any]:
    """A `tools` column that holds no definitions, such as a recipe's, is left to be warned of."""
    try:
        tools = parsed_json(columns.get("tools"), "tools")
    except InputError:
        return []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        return []
    del columns["tools"]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _take_joined(columns: dict[str, Any], keys: Sequence[str]) -> list[Message]:
    first = columns[keys[0]]
    if isinstance(first, list | Mapping):
        return messages_of(columns.pop(keys[0]), "user")
    if isinstance(first, str) and TRANSCRIPT.fullmatch(first.rstrip()):
        return transcript_messages(columns.pop(keys[0]))
    texts = [as_text(columns.pop(key), key) for key in keys if not is_blank(columns.get(key))]
    return messages_of("\n\n".join(texts), "user")


def _take(columns: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((columns.pop(key) for key in keys if not is_blank(columns.get(key))), None)


def _holds_conversation(chosen: Any) -> bool:
    return isinstance(chosen, list) or (isinstance(chosen, str) and bool(TRANSCRIPT.match(chosen)))


def is_lost(key: str, value: Any, texts: Sequence[str], answer: str | None = None) -> bool:
    """Whether a column that was not read holds something that the row lacks."""
    if is_blank(value) or value == "[]" or _DESCRIBES.fullmatch(key):
        return False
    if not isinstance(value, list | Mapping) and _NUMBER.fullmatch(str(value)):
        return key in KNOWN_COLUMNS or key in VERDICT_COLUMNS
    if key == "text" and answer is not None and answer in str(value):
        return False  # Alpaca writes the whole row out again.
    return not (isinstance(value, str) and any(value.strip() in text for text in texts))
