"""Zip files, and tar shards in the WebDataset layout."""

import io
import json
import os
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.bands import band_sets
from simclr.ingest.companions import is_colour_file, without_companions
from simclr.ingest.groups import group_noun
from simclr.ingest.labels import set_labels
from simclr.ingest.layout import read_layout
from simclr.ingest.split_names import (
    COMPANION_WORDS,
    IMAGE_WORDS,
    PLAIN_SPLITS,
    SPLIT_WORDS,
    parse_name,
    splits_of_words,
)
from simclr.ingest.tree import hint_at_tables, name_other_images, read_tree
from simclr.io.console import notice, some
from simclr.io.errors import UserError, first_line
from simclr.manifest import (
    TRAIN,
    Manifest,
    file_stamp,
    hash64,
    image_suffixes,
    is_clutter,
    is_image_path,
    labels_or_targets,
    member_stamps,
)


class LastOpened:
    """Keeps the latest result of `opener`, but never across a fork or a pickle."""

    def __init__(self, opener: Callable[..., Any]) -> None:
        self._opener = opener
        self._key: object = None
        self._opened: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LastOpened, (self._opener,)

    def __call__(self, *arguments: Any) -> Any:
        if self._key != (os.getpid(), arguments):
            self._opened, self._key = self._opener(*arguments), (os.getpid(), arguments)
        return self._opened


def _open_zip(path: Path, encoding: str | None) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path, metadata_encoding=encoding or "utf-8")
    except UnicodeDecodeError as error:
        raise UserError(
            f"the names in {path} are not {encoding or 'UTF-8'}. Set dataset.encoding to the code "
            "page that it was made with, such as cp437, cp866 or shift_jis."
        ) from error


class _ZipReader:
    def __init__(self, path: Path, encoding: str | None, members: list[list[str]]) -> None:
        self._zip, self._members, self._open = (path, encoding), members, LastOpened(_open_zip)

    def __getitem__(self, row: int) -> Any:
        files = tuple(map(self._open(*self._zip).read, self._members[row]))
        return files if len(files) > 1 else files[0]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        RuntimeError,  # a password, or an unknown compression
        zipfile.BadZipFile,
        tarfile.TarError,
        zlib.error,
    ) as error:
        raise UserError(
            f"cannot read {path}: {first_line(error)}. It may be cut short; copy it again."
        ) from error


def read_zip(path: Path, settings: DatasetSettings) -> Manifest:
    with reading(path), _open_zip(path, settings.encoding) as archive:
        members = {name.replace("\\", "/").removeprefix("./"): name for name in archive.namelist()}
        files = sorted(name for name in members if not any(map(is_clutter, name.split("/"))))
        stamp = file_stamp(path)

        def manifest_of(names: list[str], bands: dict[str, list[str]]) -> Manifest:
            # By name, since a row stands for another member when the layout is read otherwise.
            stamps = np.fromiter((hash64(f"{stamp} {name}") for name in names), np.uint64)
            own = [[members[file] for file in bands.get(name, (name,))] for name in names]
            return Manifest(_ZipReader(path, settings.encoding, own), names, stamps)

        suffixes = image_suffixes(settings)
        return read_tree(files, manifest_of, lambda n: archive.open(members[n]), settings, suffixes)


_LABEL_WORDS = ("cls", "class", "label")


class _TarReader:
    def __init__(self, shards: Sequence[Path], places: np.ndarray) -> None:
        self._shards, self._places, self._open = shards, places, LastOpened(tarfile.open)

    def __getitem__(self, row: int) -> Any:
        shard, offset, size = self._places[row].tolist()
        stream = self._open(self._shards[shard]).fileobj
        stream.seek(offset)
        return stream.read(size)


@dataclass
class _Shard:
    images: dict[str, tuple[int, int]] = field(default_factory=dict)  # offset and size
    # By sample, then by part, such as `cls` or `output.json`.
    labels: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    groups: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)  # by title first
    others: list[str] = field(default_factory=list)
    fields: set[str] = field(default_factory=set)  # what dataset.label_column could name


def read_tars(shards: Sequence[Path], root: Path, settings: DatasetSettings) -> Manifest:
    members, places, values, stamps, others = list[str](), [], [], [], []
    groups: dict[str, dict[int, Any]] = defaultdict(dict)
    fields, extras = set[str](), set[str]()
    for number, path in enumerate(shards):
        with reading(path):
            shard = _index_shard(path, settings)
        samples = _samples(list(shard.images), path, settings)
        extras |= {_key_and_part(name)[1] for name in shard.images.keys() - samples}
        for title, found in shard.groups.items():
            groups[title] |= enumerate((_value_for(name, found) for name in samples), len(members))
        members += samples
        places += [(number, *shard.images[name]) for name in samples]
        values += [_value_for(name, shard.labels) for name in samples]
        positions = {name: position for position, name in enumerate(shard.images)}
        stamps.append(member_stamps(path, len(positions))[[positions[name] for name in samples]])
        others += shard.others
        fields |= shard.fields
    name_other_images(others)
    if extras:
        notice(f"the members {some(sorted(extras))} go with other images, and are not samples")

    rows = list(range(len(members)))
    if settings.infer:
        rows = _without_companions(members, _TarReader(shards, np.array(places, np.int64)))
    layout = read_layout([members[row] for row in rows], settings)
    rows, splits = [rows[row] for row in layout.rows], layout.splits
    if splits is None and (given := splits_of_shards(shards, root, settings)):
        splits = [given[places[row][0]] for row in rows]
    prefixes = [f"{shard.relative_to(root).as_posix()}/" * (len(shards) > 1) for shard in shards]
    manifest = Manifest(
        _TarReader(shards, np.array(places, np.int64)[rows]),
        [prefixes[places[row][0]] + members[row] for row in rows],
        np.concatenate(stamps)[rows],
        labels=layout.labels,
        splits=splits,
        group_columns=layout.group_columns,
        sequential=any(shard.suffix.lower() != ".tar" for shard in shards),
    )
    choices = some(sorted(fields), 8) or "none"
    is_found = {"label": set(values) - {None}, "group": settings.group_column in groups}
    for role in is_found:
        if (name := getattr(settings, f"{role}_column")) and not is_found[role]:
            raise UserError(
                f"{shards[0]} has no part or JSON key {name}. Set dataset.{role}_column to one "
                f"that it has: {choices}."
            )
    for title, cells in groups.items():
        manifest.group_columns[title] = [
            "" if (v := cells.get(r)) is None else str(v) for r in rows
        ]
    if settings.labels != "folders" and any(value is not None for value in values):
        labels, manifest.targets = labels_or_targets([values[row] for row in rows])
        manifest.labels = None
        if labels:
            set_labels(manifest, labels, "the shards", settings)
    elif not manifest.labels:
        hint = (
            f"If a part or JSON key of the shards has them ({choices}), set dataset.label_column."
        )
        manifest.label_hint = hint if fields else hint_at_tables(others)
    return manifest


def _without_companions(members: list[str], reader: _TarReader) -> list[int]:
    """The rows that are neither masks nor second copies."""
    row_of = {name: row for row, name in enumerate(members)}

    def open_file(name: str) -> io.BytesIO:
        return io.BytesIO(reader[row_of[name]])

    kept = without_companions(sorted(row_of), open_file)
    if (sets := band_sets(kept)) and not is_colour_file(first := min(sets.values())[0], open_file):
        raise UserError(
            f"{first} is one band of an image, and tar files are read a member an image. Unpack "
            "them and give the folder, or set dataset.infer=false to take each band for an image."
        )
    dropped = row_of.keys() - kept
    return [row for row, name in enumerate(members) if name not in dropped]


def splits_of_shards(
    shards: Sequence[Path], root: Path, settings: DatasetSettings
) -> list[str] | None:
    """Each shard's split, by a name such as `train-0001.tar`. Other shards are for training."""
    if settings.layout == "classes":
        return None
    names = [parse_name(shard.relative_to(root).as_posix()) for shard in shards]
    common = set.intersection(*(set(name.words) for name in names))

    def split_word(words: Sequence[str]) -> str:
        """The last of those that tell the shards apart. `dev` in all of them names the data."""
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


def _key_and_part(name: str) -> tuple[str, str]:
    """A member's sample and part, which WebDataset divides at the first dot."""
    folder, _, file = name.rpartition("/")
    stem, _, part = file.partition(".")
    return f"{folder}/{stem}", part.lower()


def _title(part: str) -> str:
    """`mask` of `mask.png`, and "" of `png`."""
    return part.rpartition(".")[0]


def _samples(images: list[str], shard: Path, settings: DatasetSettings) -> list[str]:
    """One image of each sample. In a plain tar file, cat.1.jpg and cat.2.jpg are two samples."""
    if wanted := (settings.path_column or "").lower():
        parts = [_key_and_part(name)[1] for name in images]
        chosen = [n for n, p in zip(images, parts, strict=True) if wanted in (p, _title(p))]
        if images and not chosen:
            raise UserError(
                f"{shard} has no images called {wanted}. Set dataset.path_column to one of "
                f"{some(sorted(set(parts)), 8)}."
            )
        return chosen
    by_key: dict[str, dict[str, str]] = defaultdict(dict)
    for name in images:
        key, part = _key_and_part(name)
        by_key[key][part] = name
    extras, several = set[str](), []
    for sample in by_key.values():
        words = {part: parse_name(_title(part)).words for part in sample} if len(sample) > 1 else {}
        main = [part for part in words if not COMPANION_WORDS.intersection(words[part])]
        if main:
            extras.update(sample[part] for part in words if part not in main)
        if len(main) > 1 and all(
            "".join(words[part]).isalpha() or not words[part] for part in main
        ):
            several.append({part: sample[part] for part in main})
    # Where only a few files share a stem, that is chance.
    for sample in several if 2 * len(several) > len(by_key) else ():
        main = [part for part in sample if not _title(part)]
        main = main or [part for part in sample if _title(part) in IMAGE_WORDS]
        if len(main) != 1:
            raise UserError(
                f"the samples of {shard} have several images, which may be masks or other views: "
                f"{', '.join(sample)}. Set dataset.path_column to the one to use."
            )
        extras.update(name for part, name in sample.items() if part != main[0])
    return [name for name in images if name not in extras]


def _value_for(image: str, values: dict[str, dict[str, Any]]) -> Any:
    """An image's value: that of the part titled as it is, of an untitled one, or the only one."""
    key, own = _key_and_part(image)
    found = values.get(key, {})
    parts = sorted(found, key=lambda part: part.endswith("json"))
    for title in (_title(own), ""):
        if alike := [part for part in parts if _title(part) == title]:
            return found[alike[0]]
    titled = {found[part] for part in parts if not any(map(str.isdigit, part))}
    return titled.pop() if len(titled) == 1 else None


def _index_shard(path: Path, settings: DatasetSettings) -> _Shard:
    shard = _Shard()
    with tarfile.open(path) as archive:
        for member in archive:
            name = member.name.removeprefix("./")
            if not member.isfile() or any(map(is_clutter, name.split("/"))):
                continue
            if is_image_path(name, image_suffixes(settings)):
                shard.images[name] = (member.offset_data, member.size)
            elif name.lower().endswith((*_LABEL_WORDS, ".json", ".txt")):
                file = archive.extractfile(member)
                assert file
                _note_values(shard, name, file.read(), settings)
            else:
                shard.others.append(name)
        # tarfile takes a file that is cut inside a header for one that has ended.
        assert archive.fileobj
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(512) != bytes(512):
            raise EOFError("its end marker is missing")
    return shard


def _note_values(shard: _Shard, name: str, content: bytes, settings: DatasetSettings) -> None:
    key, part = _key_and_part(name)
    record: dict[str, Any] = {}
    if not part.endswith("json"):
        record = {part: content}
    elif part == "json":
        record = loaded if isinstance(loaded := json.loads(content), dict) else {}
    else:
        with suppress(ValueError):  # it need not be about the sample at all
            loaded = json.loads(content)
            record = loaded if isinstance(loaded, dict) else {part: loaded}
    record = {k: value for k, value in record.items() if not isinstance(value, list | dict | None)}
    if len(shard.fields) < 100:
        shard.fields.update(record)

    def note(values: dict[str, dict[str, Any]], wanted: Sequence[str]) -> None:
        for each in map(str.lower, wanted):
            for title, value in record.items():
                if each == title.lower() or (title == part and each in part.split(".")):
                    text = value.decode("utf-8-sig").strip() if isinstance(value, bytes) else value
                    values[key].setdefault(part, text)

    note(shard.labels, [settings.label_column] if settings.label_column else _LABEL_WORDS[::-1])
    titles = [_title(title) if title == part else title for title in record]
    inferred = filter(group_noun, titles if settings.infer else ())
    for title in [settings.group_column] if settings.group_column else inferred:
        note(found := shard.groups.get(title) or defaultdict(dict), [title])
        if found:
            shard.groups[title] = found
