"""Infers splits, classes and groups from the folders that images lie in."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from unicodedata import normalize

from simclr.config.dataset import DatasetSettings
from simclr.ingest.files import stem_of
from simclr.ingest.groups import ID_PREFIX, TOP_FOLDER, group_noun
from simclr.ingest.splits import (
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
from simclr.io.console import Notes, some
from simclr.io.errors import UserError
from simclr.labels import identity
from simclr.manifest import TRAIN, UNLABELED, VALID, Manifest

Folder = tuple[str, ...]  # the components of a relative path
_DECIDE = "Set dataset.layout=classes or dataset.layout=splits."
# Spaces and hyphens between words. Those of -1, A- and 1-10 carry meaning.
_JOINER = re.compile(r"(?<=[^\W\d])[\s\u2010-\u2015-]+(?=\w)|(?<=\w)[\s\u2010-\u2015-]+(?=[^\W\d])")
_MANY = 5  # fewer top folders than this, without digits, are classes
_DOWNLOAD = re.compile(r"(images|imgs)[-_ ]?(part[-_ ]?)?\d+$", re.IGNORECASE)
_PATIENT = re.compile(r"(p|pt|pat|sub|subj|id)[-_ ]?\d+", re.IGNORECASE)


def with_layout(manifest: Manifest, settings: DatasetSettings) -> Manifest:
    """Sets the labels and splits from the folders, and drops images outside the data set."""
    names, notes = manifest.names, Notes()
    paths = [name.rpartition("/")[0] for name in names]
    parts = {path: tuple(path.split("/")) if path else () for path in set(paths)}
    folders = [parts[path] for path in paths]
    companions = _companion_folders(names, folders, settings, notes)
    kept = sorted(parts.values())
    kept = [x for x in kept if not any(x[: depth + 1] in companions for depth in range(len(x)))]
    tree = _Tree(kept)
    places = _FolderRoles(tree, settings, notes).places(kept)
    found = {split for split, _ in places.values()} - {""}

    rows = [row for row, folder in enumerate(folders) if folder in places]
    strays = [names[row] for row in rows if not places[folders[row]][0]]
    if TRAIN in found and strays and not settings.is_unlabeled_source:
        notes.warn(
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
        kind = _kind_of_top_folders({(*places[folder], below[folder]) for folder in places}, notes)
    if kind in ("groups", "parts"):
        labels = [below[folders[row]] for row in rows]
    if settings.infer and settings.labels != "none":
        parents = splits if labels is tops else tops
        usual = _usual_spellings(set(zip(splits, parents, labels, strict=True)), settings, notes)
        labels = [usual.get(label, label) for label in labels]
    columns = {
        "labels": labels if len(set(labels) - {""}) > 1 else None,
        "splits": splits if found else None,
        ID_PREFIX + TOP_FOLDER: tops if kind == "groups" else None,
    }
    return manifest.take(rows).with_columns(**columns).with_notes(notes)


def _usual_spellings(
    places: set[tuple[str, str, str]], settings: DatasetSettings, notes: Notes
) -> dict[str, str]:
    """Maps class folders such as `Leaf Rust` and `leaf_rust` to the spelling that training has.

    `places` holds the split, any patient's folder and the class of each image folder.
    """
    found = defaultdict(list)
    for place in sorted(places, key=lambda place: (place[0] not in ("", TRAIN), place)):
        letters = _JOINER.sub("", normalize("NFKC", place[2]).replace("_", "-"))
        found[identity(letters)].append(place)
    usual: dict[str, str] = {}
    for own in found.values():
        names = list(dict.fromkeys(name for _, _, name in own))
        if len({place[:2] for place in own}) == len(own):
            usual |= dict.fromkeys(names[1:], names[0])
        elif not settings.classes:
            raise UserError(
                f"the folders {some(list(map(repr, names)))} lie side by side, and differ only in "
                "spelling. If they are one class, merge them. If not, rename one, or list all "
                "classes in the file that dataset.classes names."
            )
    if usual:
        notes.add(f"these folders are one class: {some([f'{x} = {usual[x]}' for x in usual])}")
    return usual


def _folder_below(folder: Folder, top: str) -> str:
    """Returns the first folder inside `top` that can be a class, unlike `images` or `study1`."""
    for name in folder[folder.index(top) + 1 :] if top in folder else ():
        is_group = name[-1].isdigit() and group_noun(name.rstrip("0123456789") + " id")
        is_batch = is_container(name) or NUMBERED_BATCH.fullmatch(name)
        if not (is_group or is_batch or name.lower() in PLAIN_SPLITS):
            return name
    return ""


def _kind_of_top_folders(places: set[tuple[str, str, str]], notes: Notes) -> str:
    """Decides whether the top folders are "classes", "groups" or the "parts" of a download.

    `places` holds the split, the top folder and the folder below it for each image folder.
    """
    tops, below = ({place[at] for place in places} - {""} for at in (1, 2))
    are_numbered = all(re.search(r"\d", name) for name in tops)
    if len(tops) < (2 if are_numbered else _MANY):
        return "classes"
    splits = {split for split, top, _ in places if top}
    are_apart = len(splits) > 1 and len({place[:2] for place in places if place[1]}) == len(tops)
    hold_classes = 1 < len(below) < min(len(tops), len({p[1:] for p in places if p[2]}))
    are_patients = all(NUMBERED_GROUP.search(name) or _PATIENT.fullmatch(name) for name in tops)
    may_be_people = (are_apart or len(splits) < 2) and all(x for _, top, x in places if top)
    listed = some(sorted(tops))
    otherwise = f"set dataset.layout={'splits' if any(splits) else 'classes'}"
    if all(map(_DOWNLOAD.search, tops)):
        kind = "parts"
    elif are_patients and (hold_classes or are_apart):  # otherwise, people may be the classes
        kind = "groups"
    elif hold_classes and max(map(len, tops)) > 1 and (are_numbered or may_be_people):
        raise UserError(
            f"the folders {listed} hold {some(sorted(below))}. If they are patients or slides "
            f"that hold the classes, set dataset.layout=groups. If they are classes, {otherwise}."
        )
    else:
        return "classes"
    notes.add(f"{listed} count as {kind} of the data. If they are classes, {otherwise}")
    return kind


def _refuse_nested_data_set(places: dict[Folder, tuple[str, str]], tree: "_Tree") -> None:
    """Refuses a class folder that contains the other classes, as a resized copy would."""
    classes = {label for _, label in places.values()} - {""}
    for folder, inside in tree.children.items():
        is_class = folder and folder[-1] in classes
        if is_class and len(inside) > 1 and inside <= classes - {folder[-1]}:
            raise UserError(
                f"{'/'.join(folder)} holds the classes {some(sorted(inside))} again, so it may be "
                "a second copy of the data. Move it out, or set dataset.layout=classes."
            )


class _Tree:
    """The folders of a source, with the names of their subfolders."""

    def __init__(self, folders: Iterable[Folder]) -> None:
        folders = [folder for folder in folders if folder]
        # A folder that wraps everything, as in most archives, is not a class.
        self.top: Folder = tuple(os.path.commonprefix(folders))
        self.children: dict[Folder, set[str]] = defaultdict(set)
        for folder in folders:
            for depth, name in enumerate(folder):
                self.children[folder[:depth]].add(name)

    def inside(self, folder: Folder) -> Folder:
        """Descends through wrapper folders, such as a lone `images` or the second `train/train`."""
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


def _companion_folders(
    names: Sequence[str], folders: Sequence[Folder], settings: DatasetSettings, notes: Notes
) -> set[Folder]:
    """Finds folders of masks or annotations. A name is not enough, as `mask` may be a class."""
    tree, found = _Tree(set(folders)), set[Folder]()
    stems: dict[Folder, Counter[str]] = defaultdict(Counter)

    def mirrors(parent: Folder, name: str) -> bool:
        """Whether the folder has exactly one file of the same stem for each other image."""
        if not stems:
            for path, folder in zip(names, folders, strict=True):
                stem = stem_of(path.rpartition("/")[2])
                for depth in range(len(folder) + 1):
                    stems[folder[:depth]][stem] += 1
        return stems[parent] == Counter(dict.fromkeys(stems[(*parent, name)], 2))

    for parent, children in tree.children.items():
        if settings.layout == "classes" and parent == tree.top:
            continue
        siblings = map(parse_name, children)
        of_images = [x for x in siblings if x.split_word or IMAGE_WORDS.intersection(x.words)]
        for name in children:
            core = parse_name(name).core
            if not COMPANION_WORDS.intersection(core):
                continue
            # Two classes often number their files alike, so equal names prove nothing there.
            if any(_accompanies(parse_name(name), other) for other in of_images) or (
                len(children) != 2 and set(core) <= COMPANION_WORDS and mirrors(parent, name)
            ):
                found.add((*parent, name))
    if found:
        listed = some(sorted(map("/".join, found)))
        notes.add(
            f"skipped {listed}, as masks or annotations of other images. If the top folders "
            "are all classes, set dataset.layout=classes"
        )
    return found


def _accompanies(own: Name, its: Name) -> bool:
    """Whether one folder annotates another, as `train_masks` does `train`."""
    adds_a_word = set(its.core) < set(own.core) <= COMPANION_WORDS.union(its.core)
    return adds_a_word and own.split_word == its.split_word


class _FolderRoles:
    """Decides which folders of a tree are splits, and which are classes."""

    def __init__(self, tree: _Tree, settings: DatasetSettings, notes: Notes) -> None:
        self._tree, self._settings, self._notes = tree, settings, notes
        self._splits: dict[Folder, str] = {}
        self._named_classes: dict[Folder, str] = {}  # cat_train beside dog_train
        self._containers: set[Folder] = set()

    def places(self, folders: Sequence[Folder]) -> dict[Folder, tuple[str, str]]:
        """Returns the split and the class of each folder."""
        if self._settings.layout == "classes":
            top = len(self._tree.top)
            return {folder: ("", "".join(folder[top:][:1])) for folder in folders}
        self._find_splits(())
        places = {folder: self._place(folder) for folder in folders}
        if self._containers and self._settings.labels != "none":
            listed = some(sorted(map("/".join, self._containers)))
            self._notes.add(f"{listed} is not read as a class, so its images are unlabelled")
        return places

    def _find_splits(self, parent: Folder) -> None:
        names = self._tree.children.get(parent, set())
        splits = self._splits_among(parent)
        if len(names) == 1 and splits:  # a lone `train` that holds only splits is a wrapper
            inner = self._splits_among(child := (*parent, *names))
            if len(set(inner.values())) > 1 and inner.keys() == self._tree.children[child]:
                splits = {}
        # In `dataset.unlabeled`, a folder that may be a test split is treated as one.
        is_inferred = self._settings.layout == "auto" and not self._settings.is_unlabeled_source
        if parent == self._tree.top and is_inferred:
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

    def _splits_among(self, parent: Folder) -> dict[str, str]:
        """Finds the subfolders that are splits. A name such as `test_tube` needs evidence."""
        names = self._tree.children.get(parent, set())
        candidates = splits_of_names(names)
        plain = {name: split for name, split in candidates.items() if name.lower() in PLAIN_SPLITS}
        # Beside `test` itself, `test_tube` is no second test split.
        candidates = {x: s for x, s in candidates.items() if s not in plain.values()} | plain
        is_top = parent == self._tree.top
        cores = {name: parse_name(name).core for name in candidates}
        classes = {name: self._tree.classes_in((*parent, name)) for name in candidates}

        def is_split(name: str) -> bool:
            others = [other for other in candidates if candidates[other] != candidates[name]]
            if parse_name(name).split_word == "pred":
                return bool(cores[name]) and any(cores[other] == cores[name] for other in others)
            if name in plain or any(cores[other] == cores[name] for other in others):
                return True
            if others and (len(candidates) == len(names) or TRAIN in plain.values()):
                bare = (other for other in others if not (cores[other] and cores[name]))
                if any(classes[name] & classes[other] for other in bare):
                    return True
                if any(len(classes[other]) > 1 and not cores[other] for other in others):
                    return True
            if not is_top or list(candidates.values()).count(candidates[name]) > 1:
                return False
            says_only_split = not cores[name] and name.lower() not in SPLIT_WORDS
            return says_only_split or len(classes[name] & names) > 1

        is_stated = is_top and self._settings.layout == "splits"
        return {name: split for name, split in candidates.items() if is_stated or is_split(name)}

    def _unless_classes(self, splits: dict[str, str]) -> dict[str, str]:
        """Removes a `train` or `test` that is just another class, and refuses unclear cases."""
        tree, top = self._tree, self._tree.top
        names = tree.children.get(top, set())
        others = sorted(name for name in names - splits.keys() if not is_container(name))
        ambiguous = sorted(name for name in splits if splits[name] != UNLABELED)
        if not splits and len(set((candidates := splits_of_names(names)).values())) > 1:
            listed = some(sorted(candidates))
            shared = set.intersection(*(tree.classes_in((*top, name)) for name in candidates))
            if shared and candidates.keys() == names:
                raise UserError(f"the folders {listed} may be classes or splits. {_DECIDE}")
            self._notes.add(
                f"{listed} count as classes. If they are splits, set dataset.layout=splits"
            )
        if not ambiguous or not others:
            return splits
        inner = set().union(*(tree.classes_in((*top, name)) for name in ambiguous))
        first, is_alone = ambiguous[0], len(ambiguous) == 1
        if is_alone and not inner and PLAIN_SPLITS.get(first.lower()) in (TRAIN, VALID):
            self._notes.add(
                f"the folder {first} lies among class folders, so it counts as a class. "
                "If it is a split, set dataset.layout=splits"
            )
            return {name: split for name, split in splits.items() if name != first}
        if TRAIN in splits.values():
            one_stray = len(others) == 1 and not tree.classes_in((*top, others[0]))
            has_val = any(name.lower().startswith(VALID) for name in splits)  # stronger than `dev`
            is_clear = has_val or (bool(inner) and (not is_alone or one_stray))
            # In cat/2024, test/2024 and train/2024, the years are not classes of two splits.
            are_alike = all(tree.classes_in((*top, name)) == inner for name in others)
            if not has_val and are_alike and all(map(NUMBERED_BATCH.fullmatch, inner)):
                is_clear = False
        else:
            is_clear = bool(inner.intersection(others))
        if not is_clear:
            raise UserError(
                f"beside {some(others)}, a folder called {' or '.join(ambiguous)} may be a class "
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
        siblings = sorted(self._tree.children[parent])
        others = [x for x in siblings if not is_container(x) and (*parent, x) not in self._splits]
        is_inferred = self._settings.layout == "auto" and self._settings.labels != "none"
        if is_inferred and others and (len(others) == 1 or own in self._tree.children):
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
