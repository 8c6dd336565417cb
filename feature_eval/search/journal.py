"""Journal: a fit's decisions and the time that it has spent, from which it can be resumed."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from simclr.io.errors import UserError
from simclr.io.files import read_text, write_json
from simclr.io.tensor_files import FORMAT, check_version

JOURNAL = "fit.json"
T = TypeVar("T")


class Journal:
    """A fit's clock and decisions, kept in fit.json.

    The names of the decisions are stored, so they must never change.
    """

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
        """The seconds spent so far, including the stages that were finished before a resume."""
        return time.monotonic() - self._started

    def get(self, name: str) -> Any:
        return self._content["decided"].get(name)

    def get_or_record(self, name: str, decide: Callable[[], T]) -> T:
        """Calls `decide` once and records its result, which a resumed fit gets again."""
        if name not in self._content["decided"]:
            self.record(name, decide())
        decision: T = self._content["decided"][name]
        return decision

    def record(self, name: str, value: Any) -> None:
        self._content["decided"][name] = value
        write_json(self._path, self._content)

    def finish_stage(self, name: str, planned: float, took: float) -> None:
        """Records a stage's time. A resumed stage counts at least the `planned` seconds."""
        if name not in self._content["seconds"]:
            self._started -= max(0.0, planned - took)
            self._content["seconds"][name] = max(planned, took)
            write_json(self._path, self._content)

    def seconds_of(self, name: str) -> float:
        return float(self._content["seconds"].get(name, 0.0))
