"""Finds the records of a file, a folder or a Hub data set, and sorts them into splits."""

import glob
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from trigger_tools.data.readers.tables import open_workbook, table_records
from trigger_tools.data.readers.text import MAX_ROW_CHARACTERS, json_records, lines, rows_within
from trigger_tools.errors import InputError

logger = logging.getLogger(__name__)

# Of a file that was saved in several formats, the first of these is read.
FILE_TYPES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".xlsx", ".txt")
# A path with several of these words belongs to the split of a word in the first group.
SPLIT_WORDS = (
    {"train": "train", "test": "test", "validation": "validation", "valid": "validation", "val": "validation"},
    {"training": "train", "testing": "test", "dev": "dev", "devtest": "dev", "eval": "eval", "evaluation": "eval"}
    | dict.fromkeys(("holdout", "heldout", "held"), "test"),
)
NOT_DATA = re.compile(r"readme|licen[cs]e|dataset_infos?|changelog|requirements", re.IGNORECASE)
OTHER_DATA_TYPES = (".xls", ".ods", ".arrow", ".zip", ".zst", ".bz2", ".xz")
_SHARD = re.compile(r"-\d+-of-\d+")

Part = TypeVar("Part")
# Each record comes with its place, such as "rows.csv, line 3".
Records = Iterator[tuple[str, Any]]

# A .json file can be one object that holds every row, which has to be read whole.
MAX_DOCUMENT_CHARACTERS = 200_000_000
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_SOURCE = re.compile(r"(?P<name>.*?)(?::(?P<config>[^:@/]+))?(?:@(?P<split>[^:@/]+))?", re.DOTALL)


@dataclass
class Split:
    """`left_out` has the files that a user might expect in this split, each with the reason why it is not."""

    files: list[Path] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)


def file_type(name: str) -> str:
    return PurePosixPath(name.strip().lower().removesuffix(".gz")).suffix


def split_named_in(name: str) -> str | None:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next((group[word] for group in SPLIT_WORDS for word in words if word in group), None)


def splits_of(folder: Path) -> dict[str, Split]:
    paths = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    paths = [path for path in paths if not any(part.startswith((".", "__", "~$")) for part in path.parts)]
    named = {path: split_named_in(str(path)) for path in paths if not NOT_DATA.fullmatch(path.stem)}
    data = [path for path in named if file_type(path.name) in FILE_TYPES]
    has_rows = any(named[path] or file_type(path.name) != ".txt" for path in data)
    has_train = any(named[path] == "train" for path in data)

    splits: dict[str, Split] = {}
    left_out = {path: "its type is not known" for path in named if file_type(path.name) in OTHER_DATA_TYPES}
    for path in data:
        if not named[path] and has_rows and file_type(path.name) == ".txt":
            left_out[path] = "it looks like notes"
        elif not named[path] and has_train:
            left_out[path] = "other files are named train"
        else:
            splits.setdefault(named[path] or "train", Split()).files.append(path)
    for name, split in splits.items():
        split.left_out = dict(left_out)
        if name == "train" and not has_train:
            split.left_out |= {path: f"its name puts it in the split {named[path]}" for path in data if named[path]}
        _drop_copies(split)
    return splits


def _drop_copies(split: Split) -> None:
    """Files of one name, shard numbers aside, hold the same rows if their formats differ."""
    read: dict[str, Path] = {}
    for path in sorted(split.files, key=lambda path: FILE_TYPES.index(file_type(path.name))):
        first = read.setdefault(_SHARD.sub("", PurePosixPath(path.name.lower().removesuffix(".gz")).stem), path)
        if _format(path) != _format(first):
            split.files.remove(path)
            split.left_out[path] = f"it looks like a copy of {first}"


def _format(path: Path) -> tuple[str, bool]:
    return file_type(path.name), path.suffix.lower() == ".gz"


class Sources:
    """`splits` are the ones to read, in order of preference, where a source has several and names none."""

    def __init__(self, splits: Sequence[str], is_known_column: Callable[[str], bool]) -> None:
        self.folder = Path()  # That of the file being read.
        self._splits = splits
        self._is_known_column = is_known_column

    def records(self, source: str) -> Records:
        """`source` is a file, `FILE.xlsx@SHEET`, or `NAME[:CONFIG][@SPLIT]` for a folder or a Hub name."""
        name, config, split = _parts_of(source)
        path = Path(name).expanduser()
        if path.is_file() and name == source:
            return self._file(str(path))
        if path.is_file() and file_type(name) == ".xlsx" and not config:
            return self._workbook(str(path), split)
        if name and path.is_dir():
            return self._folder(path, config, split)
        if file_type(name) in FILE_TYPES or not HUB_NAME.fullmatch(name):
            raise InputError(f"The data file or folder '{source}' does not exist.")
        return self._repository(name, config, split)

    def every_split(self, source: str) -> tuple[dict[str, Records], list[str]]:
        """The records of each split, and what the source holds that cannot be read. Training's split comes first."""
        name, config, split = _parts_of(source)
        path, unread = Path(name).expanduser(), list[str]()
        is_workbook = path.is_file() and file_type(name) == ".xlsx"
        is_named = file_type(name) not in FILE_TYPES and bool(HUB_NAME.fullmatch(name)) and not path.is_file()
        if split or not (is_workbook or is_named or (name and path.is_dir())):
            return {"train": self.records(source)}, []
        if is_workbook:
            with open_workbook(str(path), self._is_known_column) as book:
                found = {sheet: self._workbook(str(path), sheet) for sheet in book.tables()}
                unread = [f"the sheet {sheet}" for sheet in book.filled_sheets() if sheet not in found]
        elif _is_saved(path):
            found = {key: self._folder(path, None, key) for key in _saved_splits(path)}
        elif config or not path.is_dir() or _has_configs(path):
            name = str(path) if path.is_dir() else name
            builder = _datasets().load_dataset_builder(name, config)
            found = {str(key): self._repository(name, config, str(key)) for key in builder.config.data_files}
            others = [] if config else [key for key in builder.builder_configs if key != builder.config.name]
            unread = [f"the config {key}" for key in others]
        else:
            splits = self._plain_splits(path)
            found = {key: self._files(path, one.files) for key, one in splits.items()}
            read = {file for one in splits.values() for file in one.files}
            for file in sorted({file for one in splits.values() for file in one.left_out} - read):
                if file_type(file.name) in FILE_TYPES:
                    found[str(file)] = self._files(path, [file])
                else:
                    unread.append(f"the file {file}")
        return dict(sorted(found.items(), key=lambda pair: split_named_in(pair[0]) != "train")), unread

    def in_memory(self, rows: Any, name: str) -> Records:
        """A `DatasetDict` gives the split that suits the use. A data frame gives its rows, not its column names."""
        if hasattr(rows, "iterrows"):
            rows = _datasets().Dataset.from_pandas(rows, preserve_index=False)
        elif isinstance(rows, Mapping):
            if not all(hasattr(split, "features") for split in rows.values()):
                raise InputError(f"{name} is one mapping. Give a list of rows, or a datasets.Dataset.")
            rows = self._choose(rows, None, name)
        return _placed(name, "row", enumerate(rows, start=1))

    def _folder(self, folder: Path, config: str | None, split: str | None) -> Records:
        if _is_saved(folder):
            return _placed(str(folder), "row", enumerate(self._choose(_saved_splits(folder), split, folder), start=1))
        if config or _has_configs(folder):
            return self._repository(str(folder), config, split)
        chosen = self._choose(self._plain_splits(folder), split, folder)
        if chosen.left_out:
            reasons = [f"{path} ({reason})" for path, reason in chosen.left_out.items()]
            logger.warning("Left out %d files of %s: %s.", len(reasons), folder, ", ".join(reasons[:5]))
        if len(kinds := sorted({file_type(path.name) for path in chosen.files})) > 1:
            logger.warning("The rows of %s are joined from %d files of the types %s.", folder, len(chosen.files), kinds)
        return self._files(folder, chosen.files)

    def _plain_splits(self, folder: Path) -> dict[str, Split]:
        if not (found := splits_of(folder)):
            raise InputError(f"The folder {folder} holds no file of a known type: {', '.join(FILE_TYPES)}.")
        return found

    def _files(self, folder: Path, paths: Sequence[Path]) -> Records:
        return (record for path in paths for record in self._file(str(folder / path)))

    def _repository(self, name: str, config: str | None, split: str | None) -> Records:
        builder = _datasets().load_dataset_builder(name, config)
        split = self._choose({str(key): str(key) for key in builder.config.data_files}, split, name)
        files = builder.config.data_files[split]
        if all(file_type(file) in FILE_TYPES for file in files):
            return (record for file in files for record in self._file(file))
        return _placed(name, "row", enumerate(builder.as_streaming_dataset(split), start=1))

    def _choose(self, splits: Mapping[str, Part], split: str | None, name: object) -> Part:
        wanted = [split] if split else [*self._splits, *(splits if len(splits) == 1 else ())]
        if (found := next((key for key in wanted if key in splits), None)) is None:
            raise InputError(f"{name} has no split '{wanted[0]}'. Name one of {list(splits)}, as in {name}@SPLIT.")
        if not split and found not in self._splits:
            logger.warning("%s has no split '%s', so its only one, '%s', is read.", name, wanted[0], found)
        return splits[found]

    def _workbook(self, file: str, sheet: str | None) -> Records:
        self.folder = Path(file).parent
        with open_workbook(file, self._is_known_column) as book:
            tables = book.tables()
            by_split = {split_named_in(name): name for name in reversed(tables)}
            chosen = sheet or next((by_split[split] for split in self._splits if split in by_split), None)
            chosen = chosen or by_split.get(None, tables[0])
            if chosen not in tables:
                raise InputError(f"{file} has no sheet '{sheet}' with a known header. Name one of {tables}.")
            if not sheet and len(tables) > 1 and not (split_named_in(chosen) and len(by_split) == len(tables)):
                logger.warning(
                    "Of the sheets %s, only '%s' is read. Name another as in %s@SHEET.", tables, chosen, file
                )
            yield from _placed(f"{file}, sheet {chosen}", "row", book.records(chosen))

    def _file(self, file: str) -> Records:
        kind, self.folder = file_type(file), Path(file).parent
        if kind not in FILE_TYPES:
            raise InputError(f"{file} is not of a known type. Use one of {', '.join(FILE_TYPES)}, gzipped or not.")
        if kind == ".parquet":
            pattern = file if "://" in file else glob.escape(str(Path(file).resolve()))
            return _placed(file, "row", enumerate(_datasets().IterableDataset.from_parquet(pattern), start=1))
        if kind == ".xlsx":
            return self._workbook(file, None)
        if kind == ".txt":
            numbered = enumerate(lines(file), start=1)
            return _placed(file, "line", ((number, line.rstrip("\n")) for number, line in numbered if line.strip()))
        if kind in (".csv", ".tsv"):
            return _placed(file, "line", table_records(file, "\t" if kind == ".tsv" else ",", self._is_known_column))
        limit = MAX_DOCUMENT_CHARACTERS if kind == ".json" else MAX_ROW_CHARACTERS
        return self._unwrapped(_placed(file, "line", json_records(file, limit)))

    def _unwrapped(self, records: Records) -> Records:
        for place, record in records:
            rows = rows_within(record, self._is_known_column)
            yield from [(place, record)] if rows is None else _placed(place, "row", enumerate(rows, start=1))


def _parts_of(source: str) -> tuple[str, str | None, str | None]:
    if Path(source).expanduser().exists() or not (parts := _SOURCE.fullmatch(source)):
        return source, None, None
    return parts["name"], parts["config"], parts["split"]


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def _saved_splits(folder: Path) -> Mapping[str, Any]:
    saved = _datasets().load_from_disk(str(folder))
    return saved if isinstance(saved, dict) else {"train": saved}


def _has_configs(folder: Path) -> bool:
    return (card := folder / "README.md").is_file() and b"\nconfigs:" in card.read_bytes()


def _placed(name: str, unit: str, numbered: Iterable[tuple[int, Any]]) -> Records:
    return ((f"{name}, {unit} {number}", record) for number, record in numbered)


def _datasets() -> Any:
    import datasets  # A second and 100 MB, which text files do without.

    return datasets
