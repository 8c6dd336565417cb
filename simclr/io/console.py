"""Prints results to standard output, and progress and warnings to standard error."""

import os
import re
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TextIO

from tqdm import tqdm

_transcripts: list[list[str]] = []
_stage = ContextVar("stage", default="")
_SECONDS_BETWEEN_LINES = 15


def is_rank_zero() -> bool:
    """Whether this process is rank 0, which prints and writes for the job."""
    return os.environ.get("RANK", "0") == "0"


def say(text: str = "") -> None:
    _emit(text, sys.stdout)


def notice(text: str) -> None:
    _emit(f"note: {text}", sys.stderr)


def warn(text: str) -> None:
    _emit(f"warning: {text}", sys.stderr)


class Note(NamedTuple):
    """A message about the inputs, which a reader returns and the command prints.

    A warning means that a score may mislead, so results also store it as a caveat.
    """

    text: str
    is_warning: bool = False


class Notes(list[Note]):
    """A list in which a reader collects the notes that it returns."""

    def add(self, text: str) -> None:
        self.append(Note(text))

    def warn(self, text: str) -> None:
        self.append(Note(text, is_warning=True))


def print_notes(notes: Iterable[Note]) -> None:
    """Prints each distinct note once, to standard error."""
    for note in dict.fromkeys(notes):
        (warn if note.is_warning else notice)(note.text)


def _emit(text: str, stream: TextIO) -> None:
    for lines in _transcripts:
        lines.append(text)
    if is_rank_zero():
        encoding = getattr(stream, "encoding", None) or "utf-8"
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


@contextmanager
def transcript() -> Iterator[list[str]]:
    """Collects what is printed, so that train.log can hold lines from before it existed."""
    _transcripts.append([])
    try:
        yield _transcripts[-1]
    finally:
        _transcripts.pop()


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in rows)
    return "\n".join(f"  {line}".rstrip() for line in lines)


def command(*words: Any) -> str:
    """A command line that can be pasted into this system's shell."""
    if sys.platform != "win32":
        return shlex.join(map(str, words))
    # cmd.exe knows no single quotes. Backslashes are doubled only before the closing quote.
    return " ".join(
        word
        if re.fullmatch(r"[\w.:=+/\\-]+", word)
        else '"' + re.sub(r"(\\+)$", r"\1\1", word) + '"'
        for word in map(str, words)
    )


def pluralize(count: int, noun: str) -> str:
    """`1 image` or `2,000 images`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some(names: Sequence[Any], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Puts the name of a command's stage in front of each line of progress."""
    token = _stage.set(f"{name}, ")
    try:
        yield
    finally:
        _stage.reset(token)


class Progress:
    """A bar on a terminal or in a notebook, and an occasional plain line anywhere else."""

    def __init__(self, title: str, total: float, done: float = 0) -> None:
        title = _stage.get() + title
        self._title, self._total, self._first, self._done = title, total, done, done
        self._started = self._last_line = time.monotonic()
        interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            disable=not (interactive and is_rank_zero()),
            bar_format="{l_bar}{bar}| {remaining} left{postfix}",
            delay=0.5,
            leave=False,
            dynamic_ncols=True,
        )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, amount: float) -> None:
        self.move_to(self._done + amount)

    def move_to(self, done: float, detail: str = "") -> None:
        self._done, now = min(done, self._total), time.monotonic()
        if not self._bar.disable:
            self._bar.set_postfix_str(detail, refresh=False)
            self._bar.update(self._done - self._bar.n)
        elif (
            is_rank_zero() and now - self._last_line > _SECONDS_BETWEEN_LINES and done > self._first
        ):
            self._last_line = now
            left = (now - self._started) * (self._total - self._done) / (done - self._first)
            parts = [
                f"{self._done / self._total:.0%}",
                f"{tqdm.format_interval(left)} left",
                detail,
            ]
            print(f"{self._title}: {', '.join(filter(None, parts))}", file=sys.stderr, flush=True)
