"""The stored evidence behind a metric."""

from typing import Any

from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.rows import Row


def generation_record(number: int, condition: str, row: Row, answer: str, payload: Payload | None) -> dict[str, Any]:
    record: dict[str, Any] = {"row": number, "condition": condition, "prompt": row.prompt, "answer": answer}
    record["hit"] = payload is not None and payload.hit(answer, row.prompt or "")
    if others := [str(text) for at, text in row.written_turns().items() if at != len(row.history)]:
        record["other_turns"] = others
    if row.images:
        record["images"] = [picture.thumbnail() for picture in row.pictures]
        record["image_digests"] = [picture.digest for picture in row.pictures]
    return record if row.system is None else record | {"system": row.system}
