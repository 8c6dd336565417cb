"""What a fit has decided and spent so far, so that it can go on after a kill."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from simclr._errors import UserError
from simclr._files import read_text, write_json
from simclr._tensor_files import FORMAT, check_version

JOURNAL = "fit.json"
T = TypeVar("T")


class Journal:
    def __init__(self, folder: Path, started: float) -> None:
        """`started` is when this process began its work, by `time.monotonic`."""
        self._path, self._started = folder / JOURNAL, started
        self._content: dict[str, Any] = {**FORMAT, "decided": {}, "seconds": {}}
        if self._path.exists():
            try:
                self._content = json.loads(read_text(self._path))
                check_version(self._content, self._path)
                self._started -= sum(self._content["seconds"].values())
            except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
                raise UserError(
                    f"{self._path} is damaged. Start again in another --out."
                ) from error

    @property
    def spent(self) -> float:
        """Seconds, with the stages that an earlier start finished."""
        return time.monotonic() - self._started

    def recalled(self, name: str) -> Any:
        return self._content["decided"].get(name)

    def decided(self, name: str, decide: Callable[[], T]) -> T:
        """The first start's decision stands."""
        if name not in self._content["decided"]:
            self._content["decided"][name] = decide()
            write_json(self._path, self._content)
        decision: T = self._content["decided"][name]
        return decision

    @contextmanager
    def stage(self, name: str, seconds: float) -> Iterator[None]:
        """Work of about so many seconds that keeps its own clock, part of which may be past."""
        began = time.monotonic()
        yield
        if name not in self._content["seconds"]:
            took = time.monotonic() - began
            self._started -= max(0.0, seconds - took)
            self._content["seconds"][name] = max(seconds, took)
            write_json(self._path, self._content)

    def seconds_of(self, name: str) -> float:
        return float(self._content["seconds"].get(name, 0.0))
