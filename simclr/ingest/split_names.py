"""Splits the names of folders, shards and columns into words, and recognises split names."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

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
