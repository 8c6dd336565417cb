"""Files that are whole or absent, whenever the process dies."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from simclr._errors import UserError, first_line


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "simclr" / name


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
    write_text(path, json.dumps(content, indent=2) + "\n")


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


def decode_text(content: bytes) -> str:
    """Text as editors and spreadsheets save it: UTF-8, UTF-16 or Western Windows."""
    head = content[:2048]
    if head[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return content.decode("utf-16", "replace")
    if head.count(0) > len(head) // 8:
        big_endian = head[0::2].count(0) > head[1::2].count(0)
        return content.decode("utf-16-be" if big_endian else "utf-16-le", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from error
