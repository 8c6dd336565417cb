"""Parses names into words, and reads the splits that names, columns and lists of files give."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from simclr.config.dataset import DatasetSettings
from simclr.ingest.tables import column_marks
from simclr.io.console import Notes, some
from simclr.io.errors import UserError
from simclr.manifest import TEST, TRAIN, UNLABELED, VALID

# Words that name a split without any further evidence.
PLAIN_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALID),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("unlabeled", "unlabelled"), UNLABELED),
}
_EVAL = ("eval", "evaluation")
# All words that can name a split, given evidence such as a matching sibling folder.
SPLIT_WORDS = {
    **PLAIN_SPLITS,
    **dict.fromkeys(("dev", "development"), VALID),
    **dict.fromkeys(_EVAL, TEST),
    "trainval": TRAIN,
    "pred": UNLABELED,
}
IMAGE_WORDS = {"images", "image", "imgs", "img", "input", "inputs", "rgb", "data"}
# Words for files that accompany an image and are not samples themselves.
COMPANION_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "annot", "ann"),
    *("gt", "groundtruth", "truth", "seg", "segmentation", "segmentations", "trimaps"),
    *("depth", "thumb", "thumbs", "thumbnail", "thumbnails"),
}
_FILLERS = {
    *IMAGE_WORDS,
    *("set", "dataset", "split", "folder", "dir", "files", "all", "v", "part", "shard", "of"),
    *("jpg", "jpeg", "png", "tif", "tiff", "ground", "class", "object"),
}
_CONTAINERS = {"images", "imgs", "img", "labeled", "labelled"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
PATIENT_WORDS = ("patient", "subject", "participant", "donor", "mrn", "case")
NUMBERED_GROUP = re.compile(
    rf"(?<![a-z])(?:{'|'.join(PATIENT_WORDS)}|person|slide|video)[-_ ]?\d+", re.IGNORECASE
)
# Years, batches and magnifications, whose numbers do not identify a patient.
NUMBERED_BATCH = re.compile(
    r"(19|20)\d\d|(batch|part|set|chunk|shard|images|v)[-_ ]?\d+|\d+x", re.IGNORECASE
)
_JOINED = re.compile(rf"({'|'.join(SPLIT_WORDS)})(set|data|dataset|images|imgs|annot)")
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".jsonl", ".xlsx")
_FLAG_WORDS = {"is", "in", "for", "use", "used", "flag", "sample"}
_LIST_WORDS = {"list", "ids", "names", "paths", "file", "filelist", "filenames", "labels"}
_HOLDOUT = re.compile(r"h[eo]ld[-_ ]?out", re.IGNORECASE)


class Name(NamedTuple):
    """A parsed name: `seg_train_images` has the split word `train` and the core `seg`."""

    words: tuple[str, ...]
    split_word: str  # "" unless exactly one word names a split
    core: tuple[str, ...]  # the other words, without numbers and fillers such as `set`


@lru_cache(maxsize=4096)
def parse_name(name: str) -> Name:
    words: list[str] = []
    for word in map(str.lower, [name] if name.lower() in SPLIT_WORDS else _WORD.findall(name)):
        words += joined.groups() if (joined := _JOINED.fullmatch(word)) else [word]
    if ("train", "val") in pairwise(words):
        words[words.index("train")] = "trainval"
        words.remove("val")
    found = [word for word in words if word in SPLIT_WORDS]
    split_word = found[0] if len(found) == 1 and not {"no", "not", "non"} & set(words) else ""
    core = (word for word in words if word != split_word and word not in _FILLERS)
    return Name(tuple(words), split_word, tuple(word for word in core if not word.isdecimal()))


def splits_of_words(words: Iterable[str]) -> dict[str, str]:
    """Maps a source's split words to splits. `eval` means test, unless only validation is free."""
    splits = {word: SPLIT_WORDS[word] for word in words if word}
    taken = {split for word, split in splits.items() if word not in _EVAL}
    if TEST in taken and VALID not in taken:
        splits |= {word: VALID for word in _EVAL if word in splits}
    return splits


def splits_of_names(names: Collection[str]) -> dict[str, str]:
    """Maps each name that contains a split word to its split."""
    words = {name: parse_name(name).split_word for name in names}
    splits = splits_of_words(words.values())
    return {name: splits[word] for name, word in words.items() if word}


def is_container(folder: str) -> bool:
    """Whether a folder name only describes its content, like `images` or `JPEGImages`."""
    words = set(parse_name(folder).words)
    return words <= _FILLERS | _CONTAINERS and bool(words & _CONTAINERS)


def split_column(
    cells: Sequence[str], table: str, lines: Sequence[int], notes: Notes, title: str | None = None
) -> list[str]:
    """Parses a split column. A blank cell means training, and an unknown word is refused."""
    if title and (split := _flagged_split(title)) and (flags := _flags(cells)):
        return _splits_of_flags({split: flags})
    known = splits_of_names(set(cells)) | {"": TRAIN}
    if are_numbered_splits(cells):
        notes.add(f"in {table}, the splits 0, 1 and 2 count as training, validation and test")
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
    """Whether a column holds 0, 1 and 2, mostly 0. Cross-validation folds would be balanced."""
    return set(cells) == {"0", "1", "2"} and 2 * cells.count("0") > len(cells)


def are_split_names(cells: Collection[str]) -> bool:
    """Whether each of these distinct cells holds the name of a split."""
    return 0 < len(cells) < 10 and len(splits_of_names(cells)) == len(cells)


def splits_among(
    columns: Mapping[str, Sequence[str]],
    table: str,
    has_labels: bool,
    given: list[str] | None,
    notes: Notes,
) -> tuple[list[str] | None, list[str]]:
    """Infers splits from columns with unusual names, such as `phase` or `is_valid`.

    They subdivide the training images of the `given` splits. Returns the splits, and the names of
    the columns that were used.
    """
    flags = {title: found for title, cells in columns.items() if (found := _flags(cells))}
    marked = {title: split for title in flags if (split := _flagged_split(title))}
    for title in list(marked):
        words = parse_name(title).words
        is_class = words == ("train",) and not has_labels and len(marked) < len(flags)
        is_verdict = "valid" in words and 2 * sum(flags[title]) > len(flags[title])
        if is_class or is_verdict:
            notes.add(f"the column {title} is ignored. If it is a split, set dataset.split_column")
            del marked[title]
    named = [
        title
        for title, cells in columns.items()
        if are_split_names(names := set(cells) - {""})
        and {TRAIN} < set(splits_of_names(names).values())
    ]
    names_differ = len({tuple(columns[title]) for title in named}) > 1
    if names_differ or len(set(marked.values())) < len(marked):
        raise UserError(
            f"{table} has splits in {some([*named, *marked])}. Set dataset.split_column to one."
        )
    if named:
        splits = split_column(columns[named[0]], table, (), notes)
    elif marked:
        splits = _splits_of_flags({split: flags[title] for title, split in marked.items()})
    else:
        return given, []
    used = named or list(marked)
    notes.add(
        f"the splits are those of {some(used)} in {table}. If not, set dataset.layout=classes"
    )
    if given:
        splits = [own if old == TRAIN else old for old, own in zip(given, splits, strict=True)]
    return splits, used


def _flags(cells: Sequence[str]) -> list[bool] | None:
    """Parses a yes/no column. Returns None unless it contains both values."""
    if len(set(cells)) > 8 or (marks := column_marks(cells)) is None:
        return None
    return (marks == 1).tolist() if 0 < (marks == 1).sum() < len(marks) else None


def _flagged_split(title: str) -> str | None:
    """Returns the split that a yes/no column such as `is_valid` or `holdout` marks."""
    title = _HOLDOUT.sub("Test", title)
    name = parse_name(title)
    is_flag = set(name.core) <= _FLAG_WORDS and name.split_word != "pred"
    split = splits_of_names([title]).get(title) if is_flag else None
    return None if split == UNLABELED else split


def _splits_of_flags(flags: Mapping[str, list[bool]]) -> list[str]:
    """Turns yes/no columns into splits. Unmarked images go to the first split without a column."""
    rest = next((split for split in (TRAIN, TEST, VALID) if split not in flags), UNLABELED)
    splits = [rest] * len(next(iter(flags.values())))
    for split in (split for split in (TRAIN, VALID, TEST) if split in flags):
        splits = [split if flag else old for flag, old in zip(flags[split], splits, strict=True)]
    return splits


def split_lists(files: Sequence[str], images: Sequence[str]) -> Iterator[list[str]]:
    """Yields sets of files that may list the splits: plain names like `test.txt`, then others."""
    stems = {f: _stem(f) for f in files if f.lower().endswith(_LIST_SUFFIXES)}
    names = {file: name for file, stem in stems.items() if (name := parse_name(stem)).split_word}
    sidecars = set(map(_stem, images)) if names else set()  # train_1.txt describes train_1.jpg
    names = {file: name for file, name in names.items() if stems[file] not in sidecars}
    cores = {file: frozenset(name.core) - _LIST_WORDS for file, name in names.items()}
    # `test_results.csv` is not a split list, unless there is a `train_results.csv` too.
    words = {(cores[file], name.split_word) for file, name in names.items()}
    paired = {core for core, word in words if any(c == core and w != word for c, w in words)}
    plain = [file for file in names if not cores[file]]
    yield from filter(None, (plain, [file for file in names if cores[file] in paired]))


def splits_of_lists(
    lists: Mapping[str, Sequence[str]], images: Sequence[str], notes: Notes
) -> list[str] | None:
    """Assigns each image to the split whose list names it. Returns None if none is held out."""
    by_stem = splits_of_names({_stem(table) for table in lists})
    split_of = {table: by_stem[_stem(table)] for table in lists}
    trainval = {table for table in lists if parse_name(_stem(table)).split_word == "trainval"}
    list_of: dict[str, str] = {}
    # `trainval` comes first, so that `train` and `val` can divide it.
    for table in sorted(lists, key=lambda table: table not in trainval):
        for name in lists[table]:
            other, split = list_of.get(name, table), split_of[table]
            if split_of[other] != split and not (other in trainval and split == VALID):
                raise UserError(
                    f"{other} and {table} both list {name}, so the split is not clear. Keep the "
                    "lists of one split, with each image in one of them."
                )
            list_of[name] = table
    rest = UNLABELED if TRAIN in split_of.values() else TRAIN
    splits = [split_of[list_of[name]] if name in list_of else rest for name in images]
    if TRAIN not in splits or {VALID, TEST}.isdisjoint(splits):
        return None
    notes.add(f"the splits are those of {some(list(lists))}. If not, set dataset.layout=classes")
    if rest == UNLABELED and (count := sum(name not in list_of for name in images)):
        notes.add(f"{count:,} images are in none of these lists, and count as unlabelled")
    if missing := sorted(list_of.keys() - set(images)):
        notes.add(f"these lists name {len(missing):,} images that are not there: {some(missing)}")
    return splits


def split_tables(files: Sequence[str]) -> list[str]:
    """Returns the files that may have a split column, such as `splits.csv`."""
    tables = (file for file in files if file.lower().endswith(_LIST_SUFFIXES))
    return [file for file in tables if re.search("split|partition", _stem(file).lower())]


def splits_of_paths(names: Sequence[str], notes: Notes) -> list[str] | None:
    """Infers splits from listed paths, if all lie in folders such as `train` and `test`."""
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
    notes.add("the splits are those of the listed folders. If not, set dataset.layout=classes")
    return [split_of[folder] for folder in folders]


def _stem(path: str) -> str:
    return os.path.splitext(path.rpartition("/")[2])[0]


def splits_of_shards(
    shards: Sequence[Path], root: Path, settings: DatasetSettings
) -> list[str] | None:
    """Infers each shard's split from a name like `train-0001.tar`. The default is training."""
    if settings.layout == "classes":
        return None
    names = [parse_name(shard.relative_to(root).as_posix()) for shard in shards]
    common = set.intersection(*(set(name.words) for name in names))

    def split_word(words: Sequence[str]) -> str:
        """Returns the last split word, preferring those that not all shards share."""
        own = [word for word in words if word in SPLIT_WORDS and word not in common]
        plain = [word for word in own or words if word in PLAIN_SPLITS]
        return next(reversed(plain or own), "")

    words = [split_word(name.words) for name in names]
    unsplit = [set(name.core) for name, word in zip(names, words, strict=True) if not word]
    if unsplit and settings.layout == "auto":
        usual = set.union(*unsplit)
        for shard, name, word in zip(shards, names, words, strict=True):
            if word and not set(name.core) <= usual | SPLIT_WORDS.keys():
                raise UserError(
                    f"{shard.name} may be named after a split or after what it shows, since other "
                    "shards name no split. Set dataset.layout=splits or dataset.layout=classes."
                )
    splits = splits_of_words(words)
    return [splits.get(word, TRAIN) for word in words] if splits else None
