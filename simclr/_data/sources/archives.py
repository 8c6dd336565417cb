"""Zip files, and what the readers of all archives share."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from simclr._config.dataset import DatasetSettings
from simclr._data.sources.catalog import Catalog, file_stamp, hash64, is_clutter
from simclr._data.sources.tree import name_other_images, read_tree
from simclr._errors import UserError, first_line
from simclr._files import decode_text

_NAME_IS_UTF8 = 0x800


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


class _ZipReader:
    def __init__(self, path: Path, members: list[str]) -> None:
        self._path, self._members, self._open = path, members, LastOpened(zipfile.ZipFile)

    def __getitem__(self, row: int) -> Any:
        return self._open(self._path).read(self._members[row])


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


def read_zip(path: Path, settings: DatasetSettings) -> Catalog:
    with reading(path), zipfile.ZipFile(path) as archive:
        members = _members_by_name(archive, settings.encoding)
        files = sorted(name for name in members if not any(map(is_clutter, name.split("/"))))
        name_other_images(files)
        stamp = file_stamp(path)

        def catalog_of(names: list[str]) -> Catalog:
            # By name, since a row stands for another member when the layout is read otherwise.
            stamps = np.fromiter((hash64(f"{stamp} {name}") for name in names), np.uint64)
            return Catalog(_ZipReader(path, [members[name] for name in names]), names, stamps)

        def text_of(name: str) -> str:
            return decode_text(archive.read(members[name]), f"{name} in {path}", settings.encoding)

        return read_tree(files, catalog_of, text_of, settings)


def _members_by_name(archive: zipfile.ZipFile, encoding: str | None) -> dict[str, str]:
    """zipfile takes unflagged names for code page 437, though macOS writes them in UTF-8."""
    names = {member.filename: member.filename for member in archive.infolist()}
    unflagged = [
        member.filename
        for member in archive.infolist()
        if not member.flag_bits & _NAME_IS_UTF8 and member.filename == member.orig_filename
    ]
    if unflagged:
        what = f"the list of names in {archive.filename}"
        text = decode_text("\x1f".join(unflagged).encode("cp437"), what, encoding, usual="cp437")
        names |= zip(unflagged, text.split("\x1f"), strict=True)
    return {name.replace("\\", "/").removeprefix("./"): member for member, name in names.items()}
