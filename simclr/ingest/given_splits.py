"""Reads a publisher's splits from a table's columns, or from lists such as `train.txt`."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from simclr.ingest.labels import column_marks
from simclr.ingest.split_names import PLAIN_SPLITS, parse_name, splits_of_names
from simclr.io.console import notice, some
from simclr.io.errors import UserError
from simclr.manifest import TEST, TRAIN, UNLABELED, VALID

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".jsonl")
_FLAG_WORDS = {"is", "in", "for", "use", "used", "flag", "sample"}
_LIST_WORDS = {"list", "ids", "names", "paths", "file", "filelist", "filenames", "labels"}
_HOLDOUT = re.compile(r"h[eo]ld[-_ ]?out", re.IGNORECASE)


def split_column(
    cells: Sequence[str], table: str, lines: Sequence[int], title: str | None = None
) -> list[str]:
    """The splits in a column. A blank cell means training, and any unknown word is refused."""
    if title and (split := _flagged_split(title)) and (flags := _flags(cells)):
        return _splits_of_flags({split: flags})
    known = splits_of_names(set(cells)) | {"": TRAIN}
    if are_numbered_splits(cells):
        notice(f"in {table}, the splits 0, 1 and 2 count as training, validation and test")
        known = {"0": TRAIN, "1": VALID, "2": TEST}
    splits = [known.get(cell, "") for cell in cells]
    if "" in splits:
        row = splits.index("")
        raise UserError(
            f"{table}, line {lines[row]}: {cells[row]!r} is not a split. "
            "Use train, val, test or unlabeled."
        )
    return splits


def are_numbered_splits(cells: Sequence[str]) -> bool:
    """Whether a column holds 0, 1 and 2, and mostly 0, which folds of one size do not."""
    return set(cells) == {"0", "1", "2"} and 2 * cells.count("0") > len(cells)


def are_split_names(cells: Collection[str]) -> bool:
    """Whether each of these distinct cells holds the name of a split."""
    return 0 < len(cells) < 10 and len(splits_of_names(cells)) == len(cells)


def splits_among(
    columns: Mapping[str, Sequence[str]], table: str, has_labels: bool, given: list[str] | None
) -> tuple[list[str] | None, list[str]]:
    """The splits in columns of no usual name, such as `phase` or `is_valid`, and those columns.

    They divide the training images of the `given` splits, and leave the rest as they are."""
    flags = {title: found for title, cells in columns.items() if (found := _flags(cells))}
    marked = {title: split for title in flags if (split := _flagged_split(title))}
    for title in list(marked):
        words = parse_name(title).words
        is_class = words == ("train",) and not has_labels and len(marked) < len(flags)
        is_verdict = "valid" in words and 2 * sum(flags[title]) > len(flags[title])
        if is_class or is_verdict:
            notice(
                f"the column {title} is not taken for a split. If it is, set dataset.split_column"
            )
            del marked[title]
    named = [
        title
        for title, cells in columns.items()
        if are_split_names(names := set(cells) - {""})
        and {TRAIN} < set(splits_of_names(names).values())
    ]
    if len({tuple(columns[title]) for title in named}) > 1 or len(set(marked.values())) < len(
        marked
    ):
        raise UserError(
            f"{table} has splits in {some([*named, *marked])}. Set dataset.split_column to one."
        )
    if named:
        splits = split_column(columns[named[0]], table, ())
    elif marked:
        splits = _splits_of_flags({split: flags[title] for title, split in marked.items()})
    else:
        return given, []
    used = named or list(marked)
    notice(f"the splits are those of {some(used)} in {table}. If not, set dataset.layout=classes")
    if given:
        splits = [own if old == TRAIN else old for old, own in zip(given, splits, strict=True)]
    return splits, used


def _flags(cells: Sequence[str]) -> list[bool] | None:
    """A column of yes and no that has both, or else None."""
    if len(set(cells)) > 8 or (marks := column_marks(cells)) is None:
        return None
    return list((marks == 1).tolist()) if 0 < (marks == 1).sum() < len(marks) else None


def _flagged_split(title: str) -> str | None:
    """The split that a column of yes and no marks, as `is_valid` or `holdout` does."""
    title = _HOLDOUT.sub("Test", title)
    name = parse_name(title)
    is_flag = set(name.core) <= _FLAG_WORDS and name.split_word != "pred"
    split = splits_of_names([title]).get(title) if is_flag else None
    return None if split == UNLABELED else split


def _splits_of_flags(flags: Mapping[str, list[bool]]) -> list[str]:
    """An image that no column marks is in the first of training, test and validation left."""
    rest = next((split for split in (TRAIN, TEST, VALID) if split not in flags), UNLABELED)
    splits = [rest] * len(next(iter(flags.values())))
    for split in (split for split in (TRAIN, VALID, TEST) if split in flags):
        splits = [split if flag else old for flag, old in zip(flags[split], splits, strict=True)]
    return splits


def split_lists(files: Sequence[str], images: Sequence[str]) -> Iterator[list[str]]:
    """Sets of files that may list the splits: `test.txt` and its like, then longer names."""
    stems = {f: _stem(f) for f in files if f.lower().endswith(_LIST_SUFFIXES)}
    names = {file: name for file, stem in stems.items() if (name := parse_name(stem)).split_word}
    sidecars = set(map(_stem, images)) if names else set()  # as train_1.txt is of train_1.jpg
    names = {file: name for file, name in names.items() if stems[file] not in sidecars}
    cores = {file: frozenset(name.core) - _LIST_WORDS for file, name in names.items()}
    # `test_results.csv` is no split, unless there is a `train_results.csv` too.
    words = {(cores[file], name.split_word) for file, name in names.items()}
    paired = {core for core, word in words if any(c == core and w != word for c, w in words)}
    plain = [file for file in names if not cores[file]]
    yield from filter(None, (plain, [file for file in names if cores[file] in paired]))


def splits_of_lists(lists: Mapping[str, Sequence[str]], images: Sequence[str]) -> list[str] | None:
    """Each image's split, by the lists that name it. None unless they divide the images."""
    split_of = splits_of_names({_stem(table) for table in lists})
    homes: dict[str, str] = {}
    # `trainval` comes first, so that `train` and `val` can divide it.
    for table in sorted(lists, key=lambda table: not _is_trainval(table)):
        split = split_of[_stem(table)]
        for name in lists[table]:
            other = homes.get(name, table)
            if split_of[_stem(other)] != split and not (_is_trainval(other) and split == VALID):
                raise UserError(
                    f"{other} and {table} both list {name}, so the split is not clear. Keep the "
                    "lists of one split, with each image in one of them."
                )
            homes[name] = table
    by_table = {table: split_of[_stem(table)] for table in lists}
    rest = UNLABELED if TRAIN in by_table.values() else TRAIN
    splits = [by_table[homes[name]] if name in homes else rest for name in images]
    if TRAIN not in splits or {VALID, TEST}.isdisjoint(splits):
        return None
    notice(f"the splits are those of {some(list(lists))}. If not, set dataset.layout=classes")
    if rest == UNLABELED and (count := sum(name not in homes for name in images)):
        notice(f"{count:,} images are in none of these lists, and count as unlabelled")
    if missing := sorted(homes.keys() - set(images)):
        notice(f"these lists name {len(missing):,} images that are not there: {some(missing)}")
    return splits


def split_tables(files: Sequence[str]) -> list[str]:
    """The files that may hold a column of splits, such as `splits.csv`."""
    tables = (file for file in files if file.lower().endswith(_LIST_SUFFIXES))
    return [file for file in tables if re.search("split|partition", _stem(file).lower())]


def splits_of_paths(names: Sequence[str]) -> list[str] | None:
    """The splits of listed paths that all lie in folders such as `train` and `test`."""
    top = os.path.commonprefix(list(names)).rfind("/") + 1
    folders = [name[top:].rpartition("/")[0] for name in names]
    split_of = {
        folder: next(filter(None, map(PLAIN_SPLITS.get, folder.lower().split("/"))), "")
        for folder in set(folders)
    }
    # An image that was picked from `unlabeled` may have been given a label since.
    split_of = {folder: TRAIN if own == UNLABELED else own for folder, own in split_of.items()}
    if not {TRAIN} < set(split_of.values()) or "" in split_of.values():
        return None
    notice("the splits are those of the listed folders. If not, set dataset.layout=classes")
    return [split_of[folder] for folder in folders]


def _is_trainval(table: str) -> bool:
    return parse_name(_stem(table)).split_word == "trainval"


def _stem(path: str) -> str:
    return os.path.splitext(path.rpartition("/")[2])[0]
