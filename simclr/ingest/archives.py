"""Reads zip files, and tar shards in the WebDataset layout."""

import io
import json
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.companions import band_sets, is_colour_file, without_companions
from simclr.ingest.files import (
    EveryImage,
    LastOpened,
    holds_image,
    image_suffixes,
    is_clutter,
    reading,
    without_outputs,
)
from simclr.ingest.groups import group_noun, with_id_columns
from simclr.ingest.labels import labels_or_targets, with_label_cells
from simclr.ingest.layout import with_layout
from simclr.ingest.splits import COMPANION_WORDS, IMAGE_WORDS, parse_name, splits_of_shards
from simclr.ingest.tree import hint_at_tables, read_tree, unsupported_images
from simclr.io.console import Note, Notes, some
from simclr.io.errors import UserError
from simclr.manifest import Location, Manifest, SourceReader

_LABEL_WORDS = ("cls", "class", "label")
_Values = dict[str, dict[str, Any]]  # by sample key, and then by part, such as `cls`


def _open_zip(path: Path | str, encoding: str | None) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path, metadata_encoding=encoding or "utf-8")
    except UnicodeDecodeError as error:
        raise UserError(
            f"the names in {path} are not {encoding or 'UTF-8'}. Set dataset.encoding to the code "
            "page that it was made with, such as cp437, cp866 or shift_jis."
        ) from error


class _ZipReader(SourceReader):
    def __init__(self, path: Path, encoding: str | None, members: list[list[str]]) -> None:
        self._path, self._encoding, self._members = path, encoding, members
        self._open = LastOpened(_open_zip)

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, row: int) -> Any:
        files = tuple(map(self._open(self._path, self._encoding).read, self._members[row]))
        return files if len(files) > 1 else files[0]

    def locate(self, row: int) -> Location:
        return Location(str(self._path), self._members[row])


def open_zip_members(locations: Sequence[Location], encoding: str | None) -> SourceReader:
    """Returns a reader of the given members of one zip file. Raises KeyError for a missing one."""
    with reading(path := Path(locations[0].container)), _open_zip(path, encoding) as archive:
        names = {name.strip(): name for name in archive.namelist()}
    return _ZipReader(path, encoding, [[names[x.strip()] for x in at.members] for at in locations])


def read_zip(path: Path, settings: DatasetSettings) -> Manifest:
    with reading(path), _open_zip(path, settings.encoding) as archive:
        members = {name.replace("\\", "/").removeprefix("./"): name for name in archive.namelist()}
        files = sorted(name for name in members if not any(map(is_clutter, name.split("/"))))
        files = without_outputs(files, members, notes := Notes())

        def reader_of(names: list[str], bands: dict[str, list[str]]) -> SourceReader:
            stored = [[members[file] for file in bands.get(name, (name,))] for name in names]
            return _ZipReader(path, settings.encoding, stored)

        found = read_tree(files, reader_of, lambda n: archive.open(members[n]), settings)
        return found.with_notes(notes)


class _TarReader(SourceReader):
    def __init__(self, shards: Sequence[Path], members: list[str], places: Sequence[Any]) -> None:
        self._shards, self._members, self._open = shards, members, LastOpened(tarfile.open)
        self._places = np.array(places, np.int64).reshape(-1, 3)  # shard index, offset and size
        self.sequential = any(shard.suffix.lower() != ".tar" for shard in shards)

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, row: int) -> Any:
        shard, offset, size = self._places[row].tolist()
        stream = self._open(self._shards[shard]).fileobj
        stream.seek(offset)
        return stream.read(size)

    def locate(self, row: int) -> Location:
        return Location(str(self._shards[self._places[row, 0]]), [self._members[row]])


def open_tar_members(locations: Sequence[Location]) -> SourceReader:
    """Returns a reader of the given members of tar files. Raises KeyError for a missing one."""
    shards, places = list(dict.fromkeys(at.container for at in locations)), {}
    for index, shard in enumerate(shards):
        with reading(shard), tarfile.open(shard) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                name = member.name.removeprefix("./").strip()
                places[f"{shard}/{name}"] = (index, member.offset_data, member.size)
    found = [places[f"{shard}/{members[0].strip()}"] for shard, members in locations]
    return _TarReader(list(map(Path, shards)), [at.members[0] for at in locations], found)


class _Shard:
    """What one pass over a tar file finds."""

    def __init__(self, path: Path, settings: DatasetSettings) -> None:
        self.images: dict[str, tuple[int, int]] = {}  # offset and size
        self.labels: _Values = {}
        self.groups: dict[str, _Values] = defaultdict(dict)  # by column title
        self.others, self.notes = list[str](), Notes()
        self.fields: set[str] = set()  # what dataset.label_column could name
        with reading(path), tarfile.open(path) as archive:
            stream: Any = archive.fileobj
            extract: Any = archive.extractfile
            for member in archive:
                name = member.name.removeprefix("./")
                if not member.isfile() or any(map(is_clutter, name.split("/"))):
                    continue
                if name.lower().endswith((*_LABEL_WORDS, ".json", ".txt")):
                    self._record_values(name, extract(member).read(), settings)
                elif holds_image(name, lambda _, at=member: extract(at), image_suffixes(settings)):  # type: ignore[misc]
                    self.images[name] = (member.offset_data, member.size)
                else:
                    self.others.append(name)
            names = [name.removeprefix("./") for name in archive.getnames()]
            kept = without_outputs(list(self.images), names, self.notes)
            self.images = {name: self.images[name] for name in kept}
            stream.seek(archive.offset)  # tarfile does not report a file that ends inside a header
            if stream.read(512) != bytes(512):
                raise EOFError("its end marker is missing")

    def _record_values(self, name: str, content: bytes, settings: DatasetSettings) -> None:
        """Records the label and the group ids that a text or JSON member holds."""
        key, part = _key_and_part(name)
        record: dict[str, Any] = {}
        if not part.endswith("json"):
            record = {part: content}
        elif part == "json":
            record = loaded if isinstance(loaded := json.loads(content), dict) else {}
        else:
            with suppress(ValueError):  # other JSON parts may hold anything
                loaded = json.loads(content)
                record = loaded if isinstance(loaded, dict) else {part: loaded}
        record = {title: x for title, x in record.items() if not isinstance(x, list | dict | None)}
        if len(self.fields) < 100:
            self.fields.update(record)

        def values_of(wanted: str) -> Iterator[Any]:
            for title, value in record.items():
                if wanted == title.lower() or (title == part and wanted in part.split(".")):
                    yield value.decode("utf-8-sig").strip() if isinstance(value, bytes) else value

        for title in [settings.label_column] if settings.label_column else _LABEL_WORDS[::-1]:
            for value in values_of(title.lower()):
                self.labels.setdefault(key, {}).setdefault(part, value)
        titles = [_title(title) if title == part else title for title in record]
        inferred = filter(group_noun, titles if settings.infer else ())
        for title in [settings.group_column] if settings.group_column else inferred:
            for value in values_of(title.lower()):
                self.groups[title].setdefault(key, {}).setdefault(part, value)


def read_tars(shards: Sequence[Path], root: Path, settings: DatasetSettings) -> Manifest:
    """Reads tar shards. Members named alike up to the first dot form one sample."""
    members, places, values, others = list[str](), [], [], []
    groups: dict[str, dict[int, Any]] = defaultdict(dict)
    fields, extras, notes = set[str](), set[str](), Notes()
    for index, path in enumerate(shards):
        shard = _Shard(path, settings)
        samples = _samples(list(shard.images), path, settings)
        extras |= {_key_and_part(name)[1] for name in shard.images.keys() - samples}
        for title, found in shard.groups.items():
            groups[title] |= enumerate((_value_for(name, found) for name in samples), len(members))
        members += samples
        places += [(index, *shard.images[name]) for name in samples]
        values += [_value_for(name, shard.labels) for name in samples]
        others += shard.others
        notes += shard.notes
        fields |= shard.fields
    choices = some(sorted(fields), 8) or "none"
    is_found = {"label": set(values) - {None}, "group": settings.group_column in groups}
    for role in is_found:
        if (name := getattr(settings, f"{role}_column")) and not is_found[role]:
            raise UserError(
                f"{shards[0]} has no part or JSON key {name}. Set dataset.{role}_column to one "
                f"that it has: {choices}."
            )
    notes += unsupported_images(others)
    if extras:
        notes.append(Note(f"skipped the parts {some(sorted(extras))}, which accompany the images"))

    reader = _TarReader(shards, members, places)
    manifest = Manifest.of(reader, members, member_index=np.arange(len(members))).with_notes(notes)
    if not isinstance(settings, EveryImage):
        manifest = _without_companions(manifest) if settings.infer else manifest
        manifest = with_layout(manifest, settings)
    rows = np.asarray(manifest.columns["member_index"]).tolist()  # of the members that remain
    manifest = manifest.with_columns(member_index=None)
    if manifest.splits is None and (splits := splits_of_shards(shards, root, settings)):
        manifest = manifest.with_columns(splits=[splits[places[row][0]] for row in rows])
    if len(shards) > 1:
        prefixes = [shard.relative_to(root).as_posix() for shard in shards]
        names = [f"{prefixes[places[row][0]]}/{members[row]}" for row in rows]
        manifest = manifest.with_columns(names=names)
    for title, ids in groups.items():
        cells = ["" if ids.get(row) is None else str(ids[row]) for row in rows]
        manifest = with_id_columns(manifest, {title: cells})

    if settings.labels != "folders" and any(value is not None for value in values):
        labels, targets = labels_or_targets([values[row] for row in rows])
        manifest = manifest.with_columns(labels=None, targets=targets)
        return with_label_cells(manifest, labels, "the shards", settings) if labels else manifest
    if manifest.labels:
        return manifest
    hint = f"If a part or JSON key of the shards has them ({choices}), set dataset.label_column."
    return replace(manifest, label_hint=hint if fields else hint_at_tables(others))


def _without_companions(manifest: Manifest) -> Manifest:
    """Drops masks and second copies, and refuses images that have one member per band."""
    row_of = {name: row for row, name in enumerate(manifest.names)}

    def open_file(name: str) -> io.BytesIO:
        return io.BytesIO(manifest.reader[row_of[name]])

    kept = without_companions(manifest, open_file)
    sets = band_sets(sorted(set(kept.names)))
    if sets and not is_colour_file(first := min(sets.values())[0], open_file):
        raise UserError(
            f"{first} is one band of an image, and band files cannot be joined in a tar file. "
            "Unpack it and give the folder, or set dataset.infer=false to use each band alone."
        )
    return kept


def _key_and_part(name: str) -> tuple[str, str]:
    """Splits a member's name at its first dot into the sample key and the part."""
    folder, _, file = name.rpartition("/")
    stem, _, part = file.partition(".")
    return f"{folder}/{stem}", part.lower()


def _title(part: str) -> str:
    """Returns `mask` for the part `mask.png`, and "" for `png`."""
    return part.rpartition(".")[0]


def _samples(images: list[str], shard: Path, settings: DatasetSettings) -> list[str]:
    """Picks one image per sample. In a plain tar file, cat.1.jpg and cat.2.jpg are two samples."""
    if wanted := (settings.path_column or "").lower():
        parts = [_key_and_part(name)[1] for name in images]
        chosen = [n for n, p in zip(images, parts, strict=True) if wanted in (p, _title(p))]
        if images and not chosen:
            raise UserError(
                f"{shard} has no images called {wanted}. Set dataset.path_column to one of "
                f"{some(sorted(set(parts)), 8)}."
            )
        return chosen
    if isinstance(settings, EveryImage):
        return images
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
        if len(main) > 1 and all(word.isalpha() for part in main for word in words[part]):
            several.append({part: sample[part] for part in main})
    # If only a few files share a stem, that is a coincidence and they are separate samples.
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


def _value_for(image: str, values: _Values) -> Any:
    """Returns the value of the part with the image's title, an untitled part, or the only one."""
    key, own = _key_and_part(image)
    found = values.get(key, {})
    parts = sorted(found, key=lambda part: part.endswith("json"))
    for title in (_title(own), ""):
        if alike := [part for part in parts if _title(part) == title]:
            return found[alike[0]]
    titled = {found[part] for part in parts if not any(map(str.isdigit, part))}
    return titled.pop() if len(titled) == 1 else None
