"""Cleans labels and groups, and holds the label sets of multilabel data."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.io.console import notice, some, warn
from simclr.io.errors import UserError
from simclr.io.files import read_text

if TYPE_CHECKING:
    from simclr.manifest import Manifest

# As in #N/A, #DIV/0! and #NAME?, in any language. A bare #3 or #red is a name.
_NO_VALUE = re.compile(r"#\S+[!?]|#\w/\w{1,2}|#NV|#{3,}|Err:\d{3}|(?i:n/a)|<NA>|NaN|nan|NULL|\\N")
_WHOLE = re.compile(r"([+-]?\d{1,99})(?:[.,]0+)?")
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([., '’])\d{3}(?:\2\d{3}){0,9})(?:(?!\2)[.,]0+)?")
_PLACEHOLDER = re.compile(
    r"(?:no|not(?:yet)?|non|un|without|to(?:be)?|needs?)"
    r"(label|tag|annotat|sort|classif|categor|assign|review)(?:s|l?ed|ged|l?ing|e|ions?|y|ied|i[sz]ed?)?"
    r"(?:images|data|yet)?"
)
_NUMBERED_TAGS = re.compile(r"\d+(?:(?:( )\d+)+|(?:(,)\d+){2,})")
_SEPARATORS = {"semicolon": ";", "comma": ",", "space": " "}


def tidy(cell: str) -> str:
    """The cell with accents composed, and one plain space for each run of spaces."""
    if not cell.isascii():
        cell = re.sub("[\ufeff\u200b\u2060\u00ad]", "", unicodedata.normalize("NFC", cell))
    return " ".join(cell.split())


def is_no_number(cell: str) -> bool:
    """Whether a cell in a column of numbers stands for none."""
    return cell.lower() in ("", "na", "nan", "null") or bool(_NO_VALUE.fullmatch(cell))


def identity(name: str) -> str:
    """A key that all spellings of a name share. A single letter keeps its case."""
    name = tidy(name)
    number = name.replace("−", "-")
    if match := _GROUPED.fullmatch(number):
        return str(int(match[1].replace(match[2], "")))
    if match := _WHOLE.fullmatch(number):
        return str(int(match[1]))
    return name.casefold() if len(name) > 1 else name


def clean_names(cells: Sequence[str], what: str, literal: Collection[str] = ()) -> list[str]:
    """Gives each name one spelling, and "" for no value. `literal` names stay as they are."""
    counts = Counter(cells)
    names = {cell: tidy(cell) for cell in counts}
    absent = _without_value(set(names.values())).difference(literal)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, name in names.items():
        if name not in absent:
            spellings[identity(name)][name] += counts[cell]

    chosen, merged = dict.fromkeys(absent, ""), []
    for key, found in spellings.items():
        commonest = max(sorted(found), key=found.__getitem__)
        usual = key if _WHOLE.fullmatch(key) and (key in found or " " in commonest) else commonest
        is_told_apart = len(found.keys() & literal) > 1
        chosen |= {name: name if is_told_apart else usual for name in found}
        if len(found) > 1 and not is_told_apart:
            merged.append(" = ".join(sorted(found)))
    if absent - {""}:
        count = sum(counts[cell] for cell, name in names.items() if name and name in absent)
        notice(f"{what}: {count:,} cells that read {some(sorted(absent - {''}))} count as empty")
    if merged:
        warn(f"{what}: these spellings count as one: {some(merged)}")
    if doubtful := sorted(spellings.keys() & {"na", "null"}):
        notice(f"{what}: {some(doubtful)} counts as a name. Empty those cells if it means none")
    if len({key.casefold() for key in spellings}) < len(spellings):
        warn(f"{what}: single letters that differ in case count as different names")
    return [chosen[names[cell]] for cell in cells]


def _without_value(names: set[str]) -> set[str]:
    marks = set(filter(is_no_number, names))
    others = names - marks
    if all(_WHOLE.fullmatch(identity(name)) for name in others):
        return marks
    # R writes NA for no value, but among codes such as EU and AS it is one of them.
    are_codes = all(re.fullmatch(r"[A-Z]{2}", name) for name in others)
    return {
        name
        for name in marks
        if not name or _NO_VALUE.fullmatch(name) or (name == "NA" and not are_codes)
    }


def set_labels(
    manifest: "Manifest", cells: Sequence[str], table: str, settings: DatasetSettings
) -> None:
    """Sets the labels from a table's cells, with several in one cell written as `a|b`."""
    distinct, how = set(cells), settings.label_separator
    lists = _lists_in(distinct) if settings.infer and how != "none" else {}
    if mark := known_separator(distinct, settings):
        lists = {cell: _parts(cell, mark) for cell in distinct if not is_no_number(cell)} | lists
    written = {cell: cell_of(names) for cell, names in lists.items()}
    cells = [written.get(cell, cell) for cell in cells]
    manifest.labels = _clean_labels(cells, table, settings)
    manifest.may_hold_tags = bool(settings.infer) and how == "auto" and not lists


def known_separator(cells: Collection[str], settings: DatasetSettings) -> str | None:
    """What the settings say lies between labels, or what does in numbered ones such as `16 0`."""
    if settings.label_separator != "auto" or not settings.infer:
        return _SEPARATORS.get(settings.label_separator)
    found = (_NUMBERED_TAGS.fullmatch(cell) for cell in set(cells) if not _GROUPED.fullmatch(cell))
    return next((match[1] or match[2] for match in found if match), None)


def _clean_labels(cells: Sequence[str], table: str, settings: DatasetSettings) -> list[str]:
    labels = clean_names(cells, f"the labels of {table}", _listed_classes(settings))
    distinct = set(labels) - {""}
    if not all(_WHOLE.fullmatch(identity(label)) for label in distinct):
        return labels
    # Classes that are numbers are named in digits alone, so that they sort and convert as such.
    marked = (label for label in distinct if not re.fullmatch(r"[+-]?\d+|\d+[.,]\d{3}", label))
    digits = {label: identity(label) for label in marked}
    return [digits.get(label, label) for label in labels]


def _listed_classes(settings: DatasetSettings) -> set[str]:
    return set(
        read_class_list(Path(settings.classes), settings.encoding) if settings.classes else ()
    )


def clear_placeholders(manifest: "Manifest", settings: DatasetSettings) -> None:
    """Empties the labels, such as `untagged` or `no_label`, that say that there is none."""
    names = set(manifest.labels or ()) - {""}
    matches = filter(None, (_PLACEHOLDER.fullmatch(_letters(name)) for name in names))
    # Beside `label`, `no_label` is a class.
    empty = {m[0] for m in matches if not any(_letters(n).startswith(m[1]) for n in names)}
    if manifest.labels and manifest.splits and "unknown" in map(_letters, names):
        # ImageFolder needs a class, so unlabelled test images are put in test/unknown.
        pairs = {
            (s, _letters(name))
            for s, name in set(zip(manifest.splits, manifest.labels, strict=True))
        }
        homes = {split for split, name in pairs if name == "unknown"}
        empty |= {"unknown"} if sum(split in homes for split, _ in pairs) == len(homes) else set()
    if {name for name in names if not _letters(name)} <= {"-", "?"}:  # not among signs such as +
        empty.add("")
    cleared = {name for name in names if _letters(name) in empty} - set(manifest.class_order or ())
    if manifest.labels and cleared and (cleared := cleared - _listed_classes(settings)):
        notice(
            f"the images of {some(sorted(cleared))} count as unlabelled. If that is a class, list "
            "it in the file that dataset.classes names"
        )
        manifest.labels = ["" if label in cleared else label for label in manifest.labels]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


def in_class_order(names: set[str]) -> list[str]:
    return sorted(names, key=int if all(name.isdecimal() for name in names) else str)


def read_class_list(path: Path, encoding: str | None) -> list[str]:
    lines = (tidy(line.strip("\x1a")) for line in read_text(path, encoding).splitlines())
    classes = list(filter(None, lines))
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(f"{path} lists the class {repeated[0]} twice. Keep one.")
    return classes


SEPARATOR = "|"
_YES = ("true", "t", "yes", "y", "x", "✓", "✔", "✅", "☑", "×", "wahr", "vrai", "verdadero")
_NO = ("false", "f", "no", "n", "-", "–", "☐", "falsch", "faux", "falso")
_NO_CLASSES = ("unlabeled", "unlabelled")
_EMPTY, _MINUS_ONE, _OTHER = -1, -2, -3


@dataclass(frozen=True, eq=False)
class LabelSets:
    """The classes that each image has, where it may have several."""

    classes: list[str]
    marks: np.ndarray  # [N, classes] of 1 and 0. The row of an image that is not labelled is -1
    # Sources may have such columns for other reasons, so these wait until the labels are used.
    remark: str | None = None
    flaw: str | None = None

    @classmethod
    def of_cells(cls, cells: Sequence[str], order: Sequence[str] | None = None) -> "LabelSets":
        """From `a|b` cells. An empty one is not labelled, and a lone `|` has no class."""
        parts = [[name for name in cell.split(SEPARATOR) if name.strip()] for cell in cells]
        names = clean_names([name for part in parts for name in part], "the labels")
        classes = list(order or in_class_order(set(names) - {""}))
        positions = {name: position for position, name in enumerate(classes)}
        rows = np.repeat(np.arange(len(cells)), list(map(len, parts)))
        columns = np.array([positions.get(name, -1) for name in names], np.int64)
        marks = np.zeros((len(cells), len(classes)), np.int8)
        marks[rows[columns >= 0], columns[columns >= 0]] = 1
        marks[[not cell for cell in cells]] = -1
        return cls(classes, marks)

    @classmethod
    def of_lists(cls, values: Sequence[Any], names: Sequence[str] = ()) -> "LabelSets":
        """From lists of names, of positions among `names`, or of a 0 or 1 for each class."""
        lists = [value for value in values if value is not None]
        items = {item for value in lists for item in value}
        width = len(lists[0]) if lists else 0
        # A list of positions repeats none, so only [0, 1] and [1, 0] can be read both ways.
        if width > 1 and items <= {0, 1} and all(len(value) == width for value in lists):
            marks = np.array([[-1] * width if row is None else row for row in values], np.int8)
            return cls(list(names) if len(names) == width else list(map(str, range(width))), marks)
        sets = cls.of_cells([cell_of(value) for value in values])
        if not names or not set(sets.classes) <= set(map(str, range(len(names)))):
            return sets
        return sets.as_classes(names, {name: int(name) for name in sets.classes})

    @classmethod
    def of_columns(cls, columns: Mapping[str, Sequence[str]], table: str) -> "LabelSets | None":
        """From a column for each class. An empty row is not labelled; an empty cell is a no."""
        found = {
            name: marks
            for name, cells in columns.items()
            if name.lower() not in _NO_CLASSES and (marks := column_marks(cells)) is not None
        }
        if len(found) < 2:
            return None
        names, marks = list(found), np.stack(list(found.values()), axis=1)
        if not (marks == 0).any():  # as CelebA writes them
            marks[marks == _MINUS_ONE] = 0
        if not (marks == 1).any():
            return None
        flaw = None
        if len(odd := np.argwhere(marks < _EMPTY)):
            row, column = odd[0].tolist()
            flaw = (
                f"the column {names[column]} of {table} holds {columns[names[column]][row]!r}. "
                "Write 1 or 0, yes or no, or x, or leave the cell empty."
            )
        is_blank = (marks == _EMPTY).all(axis=1)
        gaps = int((marks[~is_blank] == _EMPTY).sum())
        is_written_out = gaps < (marks == 0).sum()  # so that a gap may be a slip
        marks = (marks == 1).astype(np.int8)
        marks[is_blank] = -1
        remark = f"the classes are these columns of {table}: {some(names, 20)}"
        if count := int(is_blank.sum()):
            remark += (
                f". All are empty for {count:,} images, which count as not labelled. For an image "
                "with none of the classes, write 0 in one of them"
            )
        if gaps and is_written_out:
            remark += f". In labelled rows, {gaps:,} cells have no value, and count as no"
        return cls(list(map(tidy, names)), marks, remark, flaw)

    @property
    def has_several(self) -> bool:
        return bool(((self.marks == 1).sum(axis=1) > 1).any())

    def strata(self) -> np.ndarray:
        """Each image's rarest class, one more number if it has none, and -1 if not labelled."""
        has = np.c_[self.marks == 1, np.ones(len(self.marks), bool)]
        by_rarity = np.argsort(has.sum(axis=0), kind="stable")
        rarest = by_rarity[has[:, by_rarity].argmax(axis=1)]
        return np.where((self.marks < 0).any(axis=1), -1, rarest)

    def as_classes(self, classes: Sequence[str], positions: Mapping[str, int]) -> "LabelSets":
        """The same sets, with each class at its position among `classes`."""
        marks = np.zeros((len(self.marks), len(classes)), np.int8)
        marks[:, [positions[name] for name in self.classes]] = self.marks
        marks[(self.marks < 0).any(axis=1)] = -1
        return replace(self, classes=list(classes), marks=marks)


def with_label_sets(manifest: "Manifest") -> "Manifest":
    """The manifest with its labels, of whatever form, read as sets, and to be split by those."""
    _refuse_records(manifest)
    sets = manifest.label_sets
    if sets is None and manifest.labels and any(manifest.labels):
        cells = manifest.labels
        if all(cell.replace(SEPARATOR, "").isdecimal() for cell in set(cells) - {"", "-1"}):
            cells = ["" if cell == "-1" else cell for cell in cells]
        if manifest.may_hold_tags and (how := _likely_separator(cells)):
            if how == "space" and not _recombine(cells, " "):
                raise UserError(
                    "words recur among the labels, so spaces may separate several or lie within "
                    "one. Set dataset.label_separator=space or dataset.label_separator=none."
                )
            notice(f"a {how} separates labels. If not, set dataset.label_separator=none")
            cells = [cell and cell_of(_parts(cell, _SEPARATORS[how])) for cell in cells]
        sets = LabelSets.of_cells(cells, manifest.class_order)
    if sets is None:
        return manifest
    if sets.flaw:
        raise UserError(sets.flaw)
    if sets.remark:
        notice(sets.remark)
    return replace(manifest, labels=None, targets=None, label_sets=sets, is_multilabel=True)


def refuse_label_sets(manifest: "Manifest", settings: DatasetSettings) -> None:
    """Refuses cells that hold several labels, for a task that takes one class an image."""
    if not manifest.labels or not settings.infer or settings.label_separator == "none":
        return
    _refuse_records(manifest)
    how = _likely_separator(manifest.labels) if manifest.may_hold_tags else None
    mark = _SEPARATORS[how] if how and _recombine(manifest.labels, _SEPARATORS[how]) else SEPARATOR
    if several := sorted(
        {cell for cell in manifest.labels if mark in cell} - _listed_classes(settings)
    ):
        raise UserError(
            f"labels such as {several[0]!r} name several classes. Set task=multilabel, or "
            "dataset.label_separator=none if each is one class."
        )


def _refuse_records(manifest: "Manifest") -> None:
    if record := next(
        (c for c in set(manifest.labels or ()) if c.startswith(('{"', "[{", "[["))), None
    ):
        raise UserError(
            f"the label {record[:60]} is a JSON record, and no list of classes. Set "
            "dataset.label_column to another column."
        )


def _lists_in(cells: Collection[str]) -> dict[str, list[str]]:
    """The names in each cell that is a list. Rows of 0 and 1 become the positions of their ones."""
    lists = {cell: names for cell in cells if (names := _list_in(cell)) is not None}
    widths = set(map(len, lists.values()))
    items = {identity(name) for names in lists.values() for name in names}
    if len(widths) == 1 and min(widths) > 1 and items <= {"0", "1"}:
        ones = ([str(at) for at, n in enumerate(v) if identity(n) == "1"] for v in lists.values())
        return dict(zip(lists, ones, strict=True))
    return lists


def _list_in(cell: str) -> list[str] | None:
    """The names in a list as JSON, Python or NumPy writes it. None for any other cell."""
    if cell[:1] + cell[-1:] not in ("[]", "{}") and not re.fullmatch(r"""\(['"].*\)""", cell):
        return None
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        inner = re.sub(r"""^\{\s*(['"]).*?\1\s*:\s*(\[.*\])\s*\}$""", r"\2", cell)[1:-1]
        if re.search(r"""[\[{]|['"]\s*:""", inner):
            return None
        quoted = [name for _, name in re.findall(r"""(['"])(.*?)\1""", inner)]
        return quoted or _parts(inner, "," if "," in inner else " ")
    while isinstance(value, list | dict) and len(value) == 1:  # as in {"choices": [...]}
        (inner,) = value.values() if isinstance(value, dict) else value
        if not isinstance(inner, list | dict):
            break
        value = inner
    if isinstance(value, dict):
        if all(flag in (True, False) for flag in value.values()):
            return [name for name, flag in value.items() if flag]
        value = list(value.values()) if len(value) == 1 else [value]
    return None if any(isinstance(v, list | dict) for v in value) else list(map(str, value))


def _parts(cell: str, mark: str) -> list[str]:
    return [part.strip() for part in cell.split(mark) if part.strip()]


def _likely_separator(cells: Sequence[str]) -> str | None:
    """The first kind of separator in the cells, if a part between such recurs in another cell."""
    distinct = set(cells)
    if any(SEPARATOR in cell for cell in distinct):
        return None
    for how, mark in _SEPARATORS.items():
        if any(mark in cell for cell in distinct):
            counts = Counter(part for cell in distinct for part in set(_parts(cell, mark)))
            return how if max(counts.values(), default=0) > 1 else None
    return None


def _recombine(cells: Sequence[str], mark: str) -> bool:
    """Whether the parts of cells combine as tags do, unlike those of `red oak` and `red fox`."""
    lists = [_parts(cell, mark) for cell, _ in Counter(cells).most_common(300) if cell]
    sets = set(map(frozenset, lists))
    firsts, lasts = ({parts[end] for parts in lists if len(parts) > 1} for end in (0, -1))
    if firsts & lasts and len(sets) > len(frozenset().union(*sets)):
        return True
    singles = {part for parts in sets if len(parts) == 1 for part in parts}
    longer = [parts for parts in sets if len(parts) > 1]
    if 2 * sum(parts <= singles for parts in longer) >= len(longer):
        return True
    # A name grows at its front, as `terrier` does in `bull terrier`. Tags are added anywhere.
    pairs = ((one, two) for one in lists for two in lists if two[-len(one) :] != one)
    nested = {frozenset(parts) for pair in pairs if {*pair[0]} < {*pair[1]} for parts in pair}
    return len(sets) > 3 and len(set(map(len, sets))) > 2 and 2 * len(nested) >= len(sets)


def cell_of(names: Sequence[Any] | None) -> str:
    return "" if names is None else SEPARATOR.join(map(str, names)) or SEPARATOR


def column_marks(cells: Sequence[str]) -> np.ndarray | None:
    """Each cell as 1 for yes or 0 for no. None unless most of the filled cells say either."""
    counts = Counter(cells)
    known = {cell: _mark(cell) for cell in counts}
    weights = {_EMPTY: 0, _OTHER: -1}
    if sum(count * weights.get(known[cell], 1) for cell, count in counts.items()) <= 0:
        return None
    if {"f", "m"} <= {cell.lower() for cell in counts}:  # a column of sexes
        return None
    return np.array([known[cell] for cell in cells], np.int8)


def _mark(cell: str) -> int:
    word = tidy(cell).lower().removesuffix("\ufe0f")
    if is_no_number(cell) or not word:
        return _EMPTY
    if word in _YES + _NO:
        return int(word in _YES)
    try:
        return {0.0: 0, 1.0: 1, -1.0: _MINUS_ONE}.get(float(word.replace(",", ".")), _OTHER)
    except ValueError:
        return _OTHER
