"""Reads text files, and writes text, JSON and CSV files atomically."""

import codecs
import csv
import errno
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from simclr._console import notice
from simclr._errors import UserError, first_line

_NUMBERS = re.compile(r"\[\n[-+\d.,e\s]+\]")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` once it is safely on disk."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from error


def unwritable(path: Path, error: OSError) -> UserError:
    return UserError(
        f"cannot write {path}: {error.strerror or first_line(error)}. Nothing that was saved "
        "before is harmed. Free some space or choose another place, then run this again."
    )


def remove_drafts(folder: Path) -> None:
    """Clears what killed writers left. The caller holds the folder's lock."""
    for draft in folder.glob(".*.partial"):
        draft.unlink()


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with atomic(path) as draft:
        draft.write_bytes(text.encode(encoding, "backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    """Indented, but with each list of numbers on one line."""
    text = json.dumps(content, indent=2)
    write_text(path, _NUMBERS.sub(lambda numbers: "".join(numbers[0].split()), text) + "\n")


def unused_path(path: Path) -> Path:
    """`path`, or the first of `path-2`, `path-3` and so on that does not exist."""
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate


def refuse_existing(path: Path) -> None:
    if path.exists():
        raise UserError(f"{path} already exists. Choose another --out, or remove it first.")


def decode_text(
    content: bytes, name: str, encoding: str | None = None, usual: str = "windows-1252"
) -> str:
    """Unicode text, or else text in `encoding`. Without one, `usual` is taken with a notice."""
    from bs4.dammit import UnicodeDammit

    if not content:
        return ""
    # JSON's way of telling UTF-8 from UTF-16 needs no byte-order mark.
    decoded = UnicodeDammit(
        content, user_encodings=[json.detect_encoding(content), encoding or usual]
    )
    text, taken = (
        decoded.unicode_markup or "",
        codecs.lookup(decoded.original_encoding or usual).name,
    )
    is_unicode = taken.startswith("utf")
    is_expected = is_unicode or taken == codecs.lookup(encoding or usual).name
    if text and (decoded.contains_replacement_characters or not is_expected):
        raise UserError(
            f"{name} is neither Unicode nor {encoding or usual}. Save it as UTF-8, or set "
            "dataset.encoding to the encoding of the data, such as cp1251 or shift_jis."
        )
    if not is_unicode and not encoding:
        notice(
            f"{name} is not Unicode, so it is read as {usual}. If names look wrong, save it as "
            "UTF-8, or set dataset.encoding to the encoding of the data, such as cp1251"
        )
    return text


def open_regular(path: str | os.PathLike[str]) -> BufferedReader:
    """Raises OSError for a pipe or a device, which might never end."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(errno.EINVAL, "not a regular file")
    return open(path, "rb")


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    with open_regular(path) as file:
        return file.read()


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        return decode_text(read_bytes(path), str(path), encoding)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from error


_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)'*(\s*[=+\-@＝＋－＠]|[\t\r])")


def as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def as_written(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        # All text is quoted, since some spreadsheets also split at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        (csv.writer(file) if all(map(str.isidentifier, header)) else writer).writerow(header)
        writer.writerows(map(as_text, row) for row in rows)
