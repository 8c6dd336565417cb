"""metrics.jsonl and TensorBoard's event files, which a resume cuts back to its checkpoint."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from simclr.io.run_folder import RunFolder


class Logs:
    """Writes metrics, having cut the logs back to the `sizes` that the checkpoint recorded."""

    def __init__(self, run: RunFolder, steps_done: int, sizes: Mapping[str, int]) -> None:
        self._run = run
        for path in self._files():
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        # TensorBoard reads files in the order of their names, which begin with the second.
        if any(f".{int(time.time())}." in name for name in sizes):
            time.sleep(1 - time.time() % 1)
        # The purge also clears the lost steps from a TensorBoard that has already read them.
        purge = steps_done + 1 if steps_done else None
        self.board = SummaryWriter(str(run.path), purge_step=purge, max_queue=100, flush_secs=5)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.board.add_scalar(name, value, step)
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._run.metrics.open("a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")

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
