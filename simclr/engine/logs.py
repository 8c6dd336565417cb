"""metrics.jsonl and TensorBoard's event files, which a resume truncates to its checkpoint."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from simclr.io.run_folder import RunFolder


class Logs:
    """Writes metrics. It first truncates the log files to the `sizes` in the checkpoint."""

    def __init__(self, run: RunFolder, steps_done: int, sizes: Mapping[str, int]) -> None:
        self._run = run
        for path in self._files():
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        # TensorBoard reads files in the order of their names, which hold the time in seconds.
        if any(f".{int(time.time())}." in name for name in sizes):
            time.sleep(1 - time.time() % 1)
        # The purge also clears the lost steps from a TensorBoard that has already read them.
        purge = steps_done + 1 if steps_done else None
        self.board = SummaryWriter(str(run.path), purge_step=purge, max_queue=100, flush_secs=5)

    def write(self, step: int, values: Mapping[str, float]) -> dict[str, float | None]:
        """Logs the values, and gives them as metrics.jsonl has them: None if not finite."""
        for name, value in values.items():
            self.board.add_scalar(name, value, step)
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._run.metrics.open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        return row

    def write_hparams(self, settings: Mapping[str, Any]) -> None:
        """Lists the run in TensorBoard's HParams tab.

        `add_hparams` would make a second run in a subfolder, and fix the tab's columns to those of
        one run. Without that, TensorBoard shows the settings and the scalars of all runs.
        """
        values = {key: str(x) if isinstance(x, list) else x for key, x in settings.items()}
        _, session_start, _ = hparams(values, {})
        self.board._get_file_writer().add_summary(session_start)

    def sizes(self) -> dict[str, int]:
        self.board.flush()
        return {path.name: path.stat().st_size for path in self._files()}

    def _files(self) -> list[Path]:
        events = self._run.path.glob("events.out.tfevents.*")
        return [*filter(Path.exists, [self._run.metrics]), *events]


def read_metrics(run: RunFolder) -> list[dict[str, float]]:
    """The rows of metrics.jsonl. A live or killed run may end in part of one, which is skipped."""
    text = run.metrics.read_text() if run.metrics.is_file() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]
