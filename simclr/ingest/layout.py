"""Reads splits and classes from relative paths."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from simclr.config.dataset import DatasetSettings
from simclr.ingest.groups import TOP_FOLDER, group_noun
from simclr.ingest.split_names import (
    COMPANION_WORDS,
    IMAGE_WORDS,
    NUMBERED_BATCH,
    NUMBERED_GROUP,
    PLAIN_SPLITS,
    SPLIT_WORDS,
    Name,
    is_container,
    parse_name,
    splits_of_names,
)
from simclr.io.console import notice, some, warn
from simclr.io.errors import UserError
from simclr.manifest import TRAIN, UNLABELED, VALID

Folder = tuple[str, ...]
_DECIDE = "Set dataset.layout=classes or dataset.layout=splits."
_DOWNLOAD = re.compile(r"(images|imgs)[-_ ]?(part[-_ ]?)?\d+$", re.IGNORECASE)
_PATIENT = re.compile(r"(p|pt|pat|sub|subj|id)[-_ ]?\d+", re.IGNORECASE)


class Layout(NamedTuple):
    rows: list[int]  # the paths that belong to the data set
    labels: list[str] | None
    splits: list[str] | None
    group_columns: dict[str, list[str]]


def read_layout(names: Sequence[str], settings: DatasetSettings) -> Layout:
    paths = [name.rpartition("/")[0] for name in names]
    parts = {path: tuple(path.split("/")) if path else () for path in set(paths)}
    folders = [parts[path] for path in paths]
    companions = _companions(names, folders, settings)
    kept = [
        folder
        for folder in sorted(parts.values())
        if not any(folder[: depth + 1] in companions for depth in range(len(folder)))
    ]
    tree = _Tree(kept)
    places = _Reading(tree, settings).places(kept)
    found = {split for split, _ in places.values()} - {""}

    rows = [row for row, folder in enumerate(folders) if folder in places]
    strays = [names[row] for row in rows if not places[folders[row]][0]]
    if TRAIN in found and strays and not settings.is_unlabeled_source:
        warn(
            f"left out {len(strays):,} images that lie in no split folder: {some(strays)}. "
            "If the top folders are all classes, set dataset.layout=classes"
        )
        rows = [row for row in rows if places[folders[row]][0]]
    labels = tops = [places[folders[row]][1] for row in rows]
    splits = [places[folders[row]][0] or TRAIN for row in rows]
    below = {folder: _folder_below(folder, label) for folder, (_, label) in places.items()}
    kind: str = settings.layout
    if settings.infer and kind == "auto" and settings.labels != "none":
        _refuse_nested_data_set(places, tree)
        kind = _kind_of_top_folders({(*places[folder], below[folder]) for folder in places})
    if kind in ("groups", "parts"):
        labels = [below[folders[row]] for row in rows]
    has_classes = len(set(labels) - {""}) > 1
    groups = {TOP_FOLDER: tops} if kind == "groups" else {}
    return Layout(rows, labels if has_classes else None, splits if found else None, groups)


def _folder_below(folder: Folder, top: str) -> str:
    """The first folder inside `top` that may be a class, unlike `images`, `study1` or `train`."""
    for name in folder[folder.index(top) + 1 :] if top in folder else ():
        is_group = name[-1].isdigit() and group_noun(name.rstrip("0123456789") + " id")
        is_batch = is_container(name) or NUMBERED_BATCH.fullmatch(name)
        if not (is_group or is_batch or name.lower() in PLAIN_SPLITS):
            return name
    return ""


def _kind_of_top_folders(places: set[tuple[str, str, str]]) -> str:
    """Whether they are classes, groups or the parts of a download, by (split, top, below)."""
    tops, below = ({place[at] for place in places} - {""} for at in (1, 2))
    if len(tops) < 2 or not all(re.search(r"\d", name) for name in tops):
        return "classes"
    splits = {split for split, top, _ in places if top}
    are_apart = len(splits) > 1 and len({place[:2] for place in places if place[1]}) == len(tops)
    hold_classes = 1 < len(below) < min(len(tops), len({p[1:] for p in places if p[2]}))
    are_patients = all(NUMBERED_GROUP.search(name) or _PATIENT.fullmatch(name) for name in tops)
    listed = some(sorted(tops))
    otherwise = f"set dataset.layout={'splits' if any(splits) else 'classes'}"
    if all(map(_DOWNLOAD.search, tops)):
        kind = "parts"
    elif are_patients and (hold_classes or are_apart):  # alone, they may be faces to tell apart
        kind = "groups"
    elif hold_classes and max(map(len, tops)) > 1:
        raise UserError(
            f"the folders {listed} hold {some(sorted(below))}. If they are patients or slides "
            f"that hold the classes, set dataset.layout=groups. If they are classes, {otherwise}."
        )
    else:
        return "classes"
    notice(f"{listed} count as {kind} of the data. If they are classes, {otherwise}")
    return kind


def _refuse_nested_data_set(places: dict[Folder, tuple[str, str]], tree: "_Tree") -> None:
    """Refuses a class whose folders are named as the other classes, like a resized copy's."""
    classes = {label for _, label in places.values()} - {""}
    for folder, inside in tree.children.items():
        if (
            folder
            and folder[-1] in classes
            and len(inside) > 1
            and inside <= classes - {folder[-1]}
        ):
            raise UserError(
                f"{'/'.join(folder)} holds the classes {some(sorted(inside))} again, so it may be "
                "a second copy of the data. Move it out, or set dataset.layout=classes."
            )


class _Tree:
    """The folders of a source, each with the names of those inside it."""

    def __init__(self, folders: Iterable[Folder]) -> None:
        folders = [folder for folder in folders if folder]
        # A folder that wraps everything, as in most archives, is not a class.
        self.top: Folder = tuple(os.path.commonprefix(folders))
        self.children: dict[Folder, set[str]] = defaultdict(set)
        for folder in folders:
            for depth, name in enumerate(folder):
                self.children[folder[:depth]].add(name)

    def inside(self, folder: Folder) -> Folder:
        """Steps through a lone `images`, and through train/train as some data sets unpack."""
        own = SPLIT_WORDS.get(parse_name(folder[-1]).split_word)
        while len(names := self.children.get(folder, set())) == 1:
            (name,) = names
            parsed = parse_name(name)
            repeats = own and own == SPLIT_WORDS.get(parsed.split_word) and not parsed.core
            wraps = (*folder, name) in self.children and set(parsed.words) <= IMAGE_WORDS
            if not (is_container(name) or repeats or wraps or name.lower() == folder[-1].lower()):
                break
            folder = (*folder, name)
        return folder

    def classes_in(self, folder: Folder) -> set[str]:
        return self.children.get(self.inside(folder), set())


def _companions(
    names: Sequence[str], folders: Sequence[Folder], settings: DatasetSettings
) -> set[Folder]:
    """Folders of masks and the like. The name alone is not enough: `mask` may be a class."""
    tree, found = _Tree(set(folders)), set[Folder]()
    stems: dict[Folder, Counter[str]] = defaultdict(Counter)

    def mirrors(parent: Folder, name: str) -> bool:
        """Whether it has a file for each other image of its parent, with stems all different."""
        if not stems:
            for path, folder in zip(names, folders, strict=True):
                stem = path.rpartition("/")[2].rpartition(".")[0]
                for depth in range(len(folder) + 1):
                    stems[folder[:depth]][stem] += 1
        return stems[parent] == Counter(dict.fromkeys(stems[(*parent, name)], 2))

    for parent, children in tree.children.items():
        if settings.layout == "classes" and parent == tree.top:
            continue
        of_images = [
            parsed
            for parsed in map(parse_name, children)
            if parsed.split_word or IMAGE_WORDS.intersection(parsed.words)
        ]
        for name in children:
            core = parse_name(name).core
            if not COMPANION_WORDS.intersection(core):
                continue
            # Two classes may well number their files alike.
            if any(_accompanies(parse_name(name), other) for other in of_images) or (
                len(children) != 2 and set(core) <= COMPANION_WORDS and mirrors(parent, name)
            ):
                found.add((*parent, name))
    if found:
        listed = some(sorted(map("/".join, found)))
        notice(
            f"passed over {listed}, as masks or annotations of other images. If the top folders "
            "are all classes, set dataset.layout=classes"
        )
    return found


def _accompanies(own: Name, its: Name) -> bool:
    """Whether a folder goes with another, as `train_masks` does with `train`."""
    added = [word for word in own.core if word not in its.core]
    return (
        own.split_word == its.split_word
        and set(its.core) < set(own.core)
        and set(added) <= COMPANION_WORDS
    )


class _Reading:
    """Decides which folders of a tree are splits, and which are classes."""

    def __init__(self, tree: _Tree, settings: DatasetSettings) -> None:
        self._tree, self._settings = tree, settings
        self._splits: dict[Folder, str] = {}
        self._named_classes: dict[Folder, str] = {}  # cat_train beside dog_train
        self._containers: set[Folder] = set()

    def places(self, folders: Sequence[Folder]) -> dict[Folder, tuple[str, str]]:
        """Each folder's split and class."""
        if self._settings.layout == "classes":
            top = len(self._tree.top)
            return {folder: ("", "".join(folder[top:][:1])) for folder in folders}
        self._find_splits(())
        places = {folder: self._place(folder) for folder in folders}
        if self._containers and self._settings.labels != "none":
            listed = some(sorted(map("/".join, self._containers)))
            notice(f"{listed} is not taken for a class, so its images have none")
        return places

    def _find_splits(self, parent: Folder) -> None:
        names = self._tree.children.get(parent, set())
        splits = self._splits_among(parent)
        if len(names) == 1 and splits and self._holds_only_splits((*parent, *names)):
            splits = {}
        # Among unlabelled images, what may be a test split is taken for one.
        is_asked = self._settings.layout == "auto" and not self._settings.is_unlabeled_source
        if parent == self._tree.top and is_asked:
            splits = self._unless_classes(splits)
        cores = {name: parse_name(name).core for name in splits}
        shared = Counter(cores.values())
        if len(shared) > 1 and () not in shared and min(shared.values()) > 1:
            common = set.intersection(*map(set, shared))
            for name, core in cores.items():
                own = (word for word in core if word not in common)
                self._named_classes[(*parent, name)] = "_".join(own)
        for name in names:
            if name in splits:
                self._splits[(*parent, name)] = splits[name]
            else:
                self._find_splits((*parent, name))

    def _holds_only_splits(self, folder: Folder) -> bool:
        splits = self._splits_among(folder)
        return len(set(splits.values())) > 1 and splits.keys() == self._tree.children[folder]

    def _splits_among(self, parent: Folder) -> dict[str, str]:
        """The splits inside a folder. A name such as `test_tube` needs more to go by."""
        names = self._tree.children.get(parent, set())
        worded = splits_of_names(names)
        plain = {name: split for name, split in worded.items() if name.lower() in PLAIN_SPLITS}
        worded = {name: split for name, split in worded.items() if split not in plain.values()}
        worded |= plain
        is_top = parent == self._tree.top
        cores = {name: parse_name(name).core for name in worded}
        classes = {name: self._tree.classes_in((*parent, name)) for name in worded}

        def is_split(name: str) -> bool:
            others = [other for other in worded if worded[other] != worded[name]]
            if parse_name(name).split_word == "pred":
                return bool(cores[name]) and any(cores[other] == cores[name] for other in others)
            if name in plain or any(cores[other] == cores[name] for other in others):
                return True
            if others and (len(worded) == len(names) or TRAIN in plain.values()):
                bare = (other for other in others if not (cores[other] and cores[name]))
                if any(classes[name] & classes[other] for other in bare):
                    return True
                if any(len(classes[other]) > 1 and not cores[other] for other in others):
                    return True
            if not is_top or list(worded.values()).count(worded[name]) > 1:
                return False
            says_only_split = not cores[name] and name.lower() not in SPLIT_WORDS
            return says_only_split or len(classes[name] & names) > 1

        told = is_top and self._settings.layout == "splits"
        return {name: split for name, split in worded.items() if told or is_split(name)}

    def _unless_classes(self, splits: dict[str, str]) -> dict[str, str]:
        """The splits, without a `train` or `test` that is one more class among others."""
        tree, top = self._tree, self._tree.top
        names = tree.children.get(top, set())
        others = sorted(name for name in names - splits.keys() if not is_container(name))
        doubtful = sorted(name for name in splits if splits[name] != UNLABELED)
        if not splits and len(set((worded := splits_of_names(names)).values())) > 1:
            listed = some(sorted(worded))
            shared = set.intersection(*(tree.classes_in((*top, name)) for name in worded))
            if shared and worded.keys() == names:
                raise UserError(f"the folders {listed} may be classes or splits. {_DECIDE}")
            notice(f"{listed} count as classes. If they are splits, set dataset.layout=splits")
        if not doubtful or not others:
            return splits
        inner = set().union(*(tree.classes_in((*top, name)) for name in doubtful))
        first, is_alone = doubtful[0], len(doubtful) == 1
        if is_alone and not inner and PLAIN_SPLITS.get(first.lower()) in (TRAIN, VALID):
            notice(
                f"the folder {first} lies among class folders, so it counts as a class. "
                "If it is a split, set dataset.layout=splits"
            )
            return {name: split for name, split in splits.items() if name != first}
        if TRAIN in splits.values():
            one_stray = len(others) == 1 and not tree.classes_in((*top, others[0]))
            has_val = any(name.lower().startswith(VALID) for name in splits)  # `dev` says less
            is_clear = has_val or (bool(inner) and (not is_alone or one_stray))
        else:
            is_clear = bool(inner.intersection(others))
        if not is_clear:
            raise UserError(
                f"beside {some(others)}, a folder called {' or '.join(doubtful)} may be a class "
                f"or a split. {_DECIDE}"
            )
        return splits

    def _place(self, folder: Folder) -> tuple[str, str]:
        top = len(self._tree.top)
        for depth in range(1, len(folder) + 1):
            if split := self._splits.get(folder[:depth]):
                if split == UNLABELED:
                    return split, ""
                above = [name for name in folder[top : depth - 1] if not is_container(name)]
                return split, (
                    self._class_below(self._tree.inside(folder[:depth]), folder)
                    or self._named_classes.get(folder[:depth])
                    or "".join(above[-1:])
                )
        return "", self._class_below(self._tree.top, folder)

    def _class_below(self, parent: Folder, folder: Folder) -> str:
        if len(folder) <= len(parent):
            return ""
        name = folder[len(parent)]
        if not is_container(name):
            return name
        own = (*parent, name)
        others = sorted(
            other
            for other in self._tree.children[parent]
            if not is_container(other) and (*parent, other) not in self._splits
        )
        is_asked = self._settings.layout == "auto" and self._settings.labels != "none"
        if is_asked and others and (len(others) == 1 or own in self._tree.children):
            raise UserError(
                f"beside {some(others)}, the folder {'/'.join(own)} may be a class or just hold "
                "the images. Set dataset.layout=classes if the top folders are classes, and "
                "otherwise dataset.layout=splits, or give --data the right folder."
            )
        if len(folder) > len(own):
            return self._class_below(own, folder)
        if others:
            self._containers.add(own)
        return ""
