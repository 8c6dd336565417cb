"""Reads text files, and writes text, JSON and CSV files atomically."""

import csv
import errno
import glob
import json
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, Literal, TextIO

from simclr.io.console import Note
from simclr.io.errors import UserError, first_line

OUTPUT_MARKER = ".simclr-output"  # an empty file that keeps its folder out of any data set
_NUMBERS = re.compile(r"\[\n[-+\d.,e\s]+\]")
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)'*(\s*[=+\-@＝＋－＠]|[\t\r])")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` once it is safely on disk."""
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


def remove_drafts(folder: Path, name: str = "*") -> None:
    """Deletes the temporary files of other processes, which the caller knows to be dead."""
    for draft in folder.glob(f".{name}.*.partial"):
        if draft.name.endswith(f".{os.getpid()}.partial"):
            continue
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_bytes(text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    """Writes JSON, indented, but with each list of numbers on one line."""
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
    """Refuses an output that exists, and deletes what a killed command left of one."""
    if path.exists():
        raise UserError(f"{path} already exists. Choose another --out, or remove it first.")
    remove_drafts(path.parent, glob.escape(path.name))


def decode_text(
    content: bytes, name: str, encoding: str | None = None, notes: list[Note] | None = None
) -> str:
    """Decodes UTF-8, UTF-16 with its byte-order mark, or else `encoding` or Windows-1252.

    If the encoding had to be guessed, that is appended to `notes`.
    """
    from bs4.dammit import UnicodeDammit

    if not content:
        return ""
    is_stated, encoding = bool(encoding), encoding or "Windows-1252"
    # UTF-16 without its mark can pass for UTF-8, so a stated UTF is the only choice.
    choices = [encoding] if encoding.lower().startswith("utf") else ["utf-8", encoding]
    decoded = UnicodeDammit(content, user_encodings=choices)
    text = decoded.unicode_markup or ""
    if "\0" in text or (text and decoded.contains_replacement_characters):
        raise UserError(
            f"{name} is not text in UTF-8, UTF-16 with a byte-order mark, or {encoding}. Save it "
            "as UTF-8, or set dataset.encoding to its encoding, such as shift_jis or utf-16-le."
        )
    taken = str(decoded.original_encoding)
    if notes is not None and not is_stated and not taken.startswith("utf"):
        notes.append(
            Note(f"{name} is read as {taken}. If names look garbled, set dataset.encoding")
        )
    return text


def open_regular(path: str | os.PathLike[str]) -> BufferedReader:
    """Opens a file to read. Raises OSError for a pipe or a device, which might never end."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(errno.EINVAL, "not a regular file")
    return open(path, "rb")


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    with open_regular(path) as file:
        return file.read()


def read_text(path: Path, notes: list[Note] | None = None) -> str:
    try:
        return decode_text(read_bytes(path), str(path), notes=notes)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def escape_formula(cell: Any) -> Any:
    """Puts a quote before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Undoes `escape_formula`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with atomic(path) as draft, open_csv(draft, "w") as file:
        write_rows(file, header, rows)


def open_csv(path: Path, mode: Literal["w", "a"]) -> TextIO:
    return path.open(mode, encoding="utf-8", errors="backslashreplace", newline="")


def write_rows(file: TextIO, header: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> None:
    # All text is quoted, since some spreadsheets also split at semicolons.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    if header:
        (csv.writer(file) if all(map(str.isidentifier, header)) else writer).writerow(header)
    writer.writerows(map(escape_formula, row) for row in rows)
