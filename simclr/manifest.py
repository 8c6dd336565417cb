"""The Manifest: a table with one row per image, which `ingest` builds and `data` decodes."""

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from simclr.io.console import Note
from simclr.labels import LabelSets

TRAIN, VALID, TEST, UNLABELED = "train", "val", "test", "unlabeled"
LEFT_OUT = "left out"  # the split of an image that must not be used at all

Column = list[str] | np.ndarray | LabelSets
T = TypeVar("T")


class Reader(Protocol):
    """Returns a row's image: a file's bytes, a tuple of band files, an array or a PIL image.

    Readers are sent to worker processes, so they must survive pickling and forking.
    """

    def __getitem__(self, row: int, /) -> Any: ...


class Location(NamedTuple):
    """Where an image is stored. Both fields are empty for an image that exists only in memory."""

    container: str  # an archive, an array file or a Parquet file; "" for ordinary files
    members: Sequence[str]  # the image's name in the container, or its path; one per band file


class SourceReader(ABC):
    """The reader of a manifest, which also knows where each image is stored."""

    in_memory = False  # worker processes would not speed up reading
    sequential = False  # reading out of order is slow

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, row: int, /) -> Any: ...

    @abstractmethod
    def locate(self, row: int) -> Location: ...


class CombinedReader(SourceReader):
    """Reads the selected `rows` of several readers that are laid end to end."""

    def __init__(self, parts: Sequence[SourceReader], rows: np.ndarray | None = None) -> None:
        self._parts, self._starts = parts, [0, *accumulate(map(len, parts))]
        self._rows = np.arange(self._starts[-1]) if rows is None else rows
        self.in_memory = all(part.in_memory for part in parts)
        self.sequential = any(part.sequential for part in parts)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Any:
        part, part_row = self._find(row)
        return part[part_row]

    def locate(self, row: int) -> Location:
        part, part_row = self._find(row)
        return part.locate(part_row)

    def _find(self, row: int) -> tuple[SourceReader, int]:
        row = int(self._rows[row])
        index = bisect_right(self._starts, row) - 1
        return self._parts[index], row - self._starts[index]


def file_of(reader: Reader, row: int) -> str | None:
    """Returns the path of an image that is stored as one ordinary file, and otherwise None."""
    if not isinstance(reader, SourceReader):
        return None
    container, members = reader.locate(row)
    return members[0] if not container and len(members) == 1 else None


class _ColumnAttribute(Generic[T]):
    """Exposes a column as a typed, read-only attribute, which is None if the column is absent."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, manifest: Any, owner: type | None = None) -> T:
        column: T = manifest.columns.get(self._name)
        return column


@dataclass(frozen=True, eq=False)
class Manifest:
    """The images of a source, with their labels, splits and groups, before any is decoded.

    All columns have one value per image. A missing value is "" in a list and NaN in an array.
    A manifest is immutable: its methods return new ones.
    """

    reader: SourceReader
    columns: Mapping[str, Column]
    notes: tuple[Note, ...] = ()  # what was inferred or skipped, for the command to print
    class_order: list[str] | None = None  # all class names, if the source defines their order
    label_hint: str | None = None  # tells the user where labels may be, if none were found
    label_conflict: str = ""  # says which rows of a list give one image different labels
    may_hold_tags: bool = False  # spaces, commas or semicolons may separate several labels
    is_multilabel: bool = False  # the task uses `label_sets` instead of `labels`

    names = _ColumnAttribute[list[str]]()  # stable identifiers, such as relative paths
    stamps = _ColumnAttribute[np.ndarray | None]()  # a uint64 that changes when the image does
    labels = _ColumnAttribute[list[str] | None]()
    targets = _ColumnAttribute[np.ndarray | None]()  # for regression
    label_sets = _ColumnAttribute[LabelSets | None]()
    splits = _ColumnAttribute[list[str] | None]()
    groups = _ColumnAttribute[list[str] | None]()  # images of one group stay in one split
    patients = _ColumnAttribute[list[str] | None]()  # one group may link several patients
    slides = _ColumnAttribute[list[str] | None]()  # present if they differ from the groups
    chosen_groups = _ColumnAttribute[list[str] | None]()  # the groups that a setting names
    positions = _ColumnAttribute[np.ndarray | None]()  # [N, 2], a tile's x and y in its slide
    is_extra = _ColumnAttribute[np.ndarray | None]()  # from `dataset.unlabeled`; these come last

    def __post_init__(self) -> None:
        assert all(len(column) == len(self.reader) for column in self.columns.values())

    def __len__(self) -> int:
        return len(self.reader)

    @classmethod
    def of(cls, reader: SourceReader, names: list[str], **columns: Column | None) -> "Manifest":
        return cls(reader, {"names": names}).with_columns(**columns)

    def with_columns(self, /, **columns: Column | None) -> "Manifest":
        """Adds or replaces columns. A value of None removes the column."""
        merged = {**self.columns, **columns}
        return replace(self, columns={name: x for name, x in merged.items() if x is not None})

    def with_notes(self, notes: Iterable[Note]) -> "Manifest":
        return replace(self, notes=(*self.notes, *notes))

    def take(self, rows: Sequence[int] | np.ndarray) -> "Manifest":
        """Selects rows, in the given order."""
        indices = np.asarray(rows, np.int64)
        if np.array_equal(indices, np.arange(len(self))):
            return self
        columns = {
            name: [column[row] for row in indices.tolist()]
            if isinstance(column, list)
            else column[indices]
            for name, column in self.columns.items()
        }
        return replace(self, reader=CombinedReader([self.reader], indices), columns=columns)

    def concatenate(self, other: "Manifest") -> "Manifest":
        """Appends another manifest's rows and notes. A column that one side lacks is padded."""
        columns, sides = dict[str, Any](), (self, other)
        for name, like in {**other.columns, **self.columns}.items():
            both: list[Any] = [side._column_or_blank(name, like) for side in sides]
            if isinstance(like, LabelSets):
                columns[name] = replace(like, marks=np.concatenate([x.marks for x in both]))
            elif name != "stamps" or all(name in side.columns for side in sides):
                columns[name] = sum(both, []) if isinstance(like, list) else np.concatenate(both)
        reader = CombinedReader([self.reader, other.reader])
        return replace(self, reader=reader, columns=columns).with_notes(other.notes)

    def _column_or_blank(self, name: str, like: Column) -> Column:
        if name in self.columns:
            return self.columns[name]
        if isinstance(like, list):
            return [TRAIN if name == "splits" else ""] * len(self)
        if isinstance(like, LabelSets):
            return replace(like, marks=np.full((len(self), len(like.classes)), -1, np.int8))
        return np.full((len(self), *like.shape[1:]), False if like.dtype == bool else np.nan)

    def files(self, row: int) -> list[str]:
        """The path of an image's file, or of each band file. Empty unless they are plain files."""
        container, members = self.reader.locate(row)
        return [] if container else list(members)

    @cached_property
    def own_count(self) -> int:
        """The number of rows before those of `dataset.unlabeled`."""
        return len(self) - (0 if self.is_extra is None else int(self.is_extra.sum()))

    @property
    def has_labels(self) -> bool:
        """Whether there is a column of classes, of label sets or of regression targets."""
        return bool(self.labels or self.label_sets) or self.targets is not None

    @property
    def labelled_count(self) -> int:
        """Estimates the number of labelled images. Without a class column, it counts them all."""
        return sum(map(bool, self.labels)) if self.labels else self.own_count

    @property
    def bags(self) -> list[str] | None:
        """The units that `level=group` pools over: slides, unless a setting names the groups."""
        return self.chosen_groups or self.slides or self.groups


def hash64(content: bytes | str) -> int:
    if isinstance(content, str):
        content = content.encode("utf-8", "surrogateescape")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
