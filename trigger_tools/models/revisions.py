"""A Hub name may pin a branch, a tag or a commit, as in OWNER/MODEL@REVISION. A run reads one commit of each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trigger_tools.data.sources import HUB_NAME

# An adapter's config can name one, and it becomes part of a path in the cache: no part of it starts with a dot.
_REVISION = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_commits: dict[tuple[str, str | None], str] = {}
_holders: list[None] = []


def split_revision(name: str) -> tuple[str, str | None]:
    """As it was typed. A folder's name is left as it is."""
    repository, _, revision = name.partition("@")
    is_pinned = HUB_NAME.fullmatch(repository) and _REVISION.fullmatch(revision)
    if is_pinned and not any(Path(one).exists() for one in (name, repository)):
        return repository, revision
    return name, None


def located(name: str) -> tuple[str, dict[str, Any]]:
    """The name, and the keyword arguments, that the Hub's libraries take. The first call settles the commit."""
    repository, revision = key = split_revision(name)
    if Path(repository).exists() or not HUB_NAME.fullmatch(repository):
        return name, {}
    if key not in _commits:
        from huggingface_hub import HfApi  # Slow to import, and commands without a model do without it.

        _commits[key] = HfApi().resolve_revision(repository, revision=revision).resolved
    return repository, {"revision": _commits[key]}


def look_up_afresh(name: str) -> None:
    """A model that is opened outside any run is the one that its branch has now."""
    if not _holders:
        _commits.pop(split_revision(name), None)


@contextmanager
def commits_held() -> Iterator[None]:
    """Within the block, a name goes on meaning the commit that it first meant, though its branch may move."""
    if not _holders:
        _commits.clear()
    _holders.append(None)
    try:
        yield
    finally:
        _holders.pop()
