"""What the words in the name of a folder, a shard or a split say."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from simclr.manifest import TEST, TRAIN, UNLABELED, VALID

# These mean a split even when they stand alone.
PLAIN_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALID),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("unlabeled", "unlabelled"), UNLABELED),
}
_EVAL = ("eval", "evaluation")
SPLIT_WORDS = {
    **PLAIN_SPLITS,
    **dict.fromkeys(("dev", "development"), VALID),
    **dict.fromkeys(_EVAL, TEST),
    "trainval": TRAIN,
    "pred": UNLABELED,
}
IMAGE_WORDS = {"images", "image", "imgs", "img", "input", "inputs", "rgb", "data"}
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
# Years, batches and magnifications: their numbers identify nobody.
NUMBERED_BATCH = re.compile(
    r"(19|20)\d\d|(batch|part|set|chunk|shard|images|v)[-_ ]?\d+|\d+x", re.IGNORECASE
)
_JOINED = re.compile(rf"({'|'.join(SPLIT_WORDS)})(set|data|dataset|images|imgs|annot)")


class Name(NamedTuple):
    """A name in words: `seg_train_images` has the split word `train` and the core `seg`."""

    words: tuple[str, ...]
    split_word: str  # "" unless there is exactly one
    core: tuple[str, ...]  # without that word, numbers, and fillers such as `set`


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
    """The splits of one source. `eval` is validation where only that place is free."""
    splits = {word: SPLIT_WORDS[word] for word in words if word}
    taken = {split for word, split in splits.items() if word not in _EVAL}
    if TEST in taken and VALID not in taken:
        splits |= {word: VALID for word in _EVAL if word in splits}
    return splits


def splits_of_names(names: Collection[str]) -> dict[str, str]:
    """The split of each name that holds a split word."""
    words = {name: parse_name(name).split_word for name in names}
    splits = splits_of_words(words.values())
    return {name: splits[word] for name, word in words.items() if word}


def is_container(folder: str) -> bool:
    """Whether a name only says what is inside, as `images`, `JPEGImages` or `labelled` do."""
    words = set(parse_name(folder).words)
    return words <= _FILLERS | _CONTAINERS and bool(words & _CONTAINERS)
