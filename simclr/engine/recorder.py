"""Writes a run's config, logs and checkpoints. Only rank 0 does so."""

import json
import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from simclr.config.layers import flatten, to_yaml
from simclr.config.schema import TrainingSettings
from simclr.engine.devices import describe_device
from simclr.engine.distributed import World
from simclr.engine.resume import LockedRunDir
from simclr.engine.training import Training
from simclr.io.files import write_text
from simclr.io.run_folder import RunFolder


class Recorder:
    """Starts a run's folder, or continues it from a checkpoint."""

    def __init__(
        self, run_dir: LockedRunDir[TrainingSettings], training: Training, world: World
    ) -> None:
        request, saved, settings = run_dir.request, run_dir.saved, training.settings
        self._printed, self._on_log = run_dir.printed, request.on_log
        folder = run_dir.folder if request.out else RunFolder.reserve(run_dir.folder.path)
        self.folder = folder
        folder.lock()
        if not saved:
            folder.refuse_if_taken(request.resume)  # another run may have started in the meantime
            device = describe_device(world.device)
            folder.record_environment({"device": device, "processes": world.size})
            write_text(folder.config, to_yaml(settings))
            if training.record_data:
                training.record_data(folder)
        self._truncate_logs(saved["training"]["log_sizes"] if saved else {})
        # The purge also clears the lost steps from a TensorBoard that has already read them.
        step = saved["step"] if saved else 0
        purge = step + 1 if step else None
        self.board = SummaryWriter(str(folder.path), purge_step=purge, max_queue=100, flush_secs=5)
        self.board.add_text("settings", f"```\n{to_yaml(settings)}```", step)
        # `add_hparams` would start a second run in a subfolder, and fix the columns of the HParams
        # tab. With this summary alone, the tab shows the settings and scalars of all runs.
        values = {key: str(x) if isinstance(x, list) else x for key, x in flatten(settings).items()}
        self.board._get_file_writer().add_summary(hparams(values, {})[1])

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Gives the values to TensorBoard, metrics.jsonl and the caller's `on_log`."""
        for name, value in values.items():
            self.board.add_scalar(name, value, step)
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self.folder.metrics.open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        self._flush_printed()
        if self._on_log:
            self._on_log(step, row)

    def save_checkpoint(self, content: dict[str, Any], is_best: bool) -> None:
        self.board.flush()
        content["training"]["log_sizes"] = {x.name: x.stat().st_size for x in self._log_files()}
        self.folder.checkpoints.save(content)
        if is_best:
            self.folder.checkpoints.keep_as_best(self.folder.checkpoints.last)

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._flush_printed()
        with suppress(OSError):
            self.board.close()
        self.folder.unlock()

    def _truncate_logs(self, sizes: Mapping[str, int]) -> None:
        """Removes what was logged after the checkpoint, which recorded these file sizes."""
        for path in self._log_files():
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        # TensorBoard reads files in the order of their names, which hold the time in seconds.
        if any(f".{int(time.time())}." in name for name in sizes):
            time.sleep(1 - time.time() % 1)

    def _log_files(self) -> list[Path]:
        return [
            *self.folder.path.glob("metrics.jsonl"),
            *self.folder.path.glob("events.out.tfevents.*"),
        ]

    def _flush_printed(self) -> None:
        if self._printed:
            with self.folder.log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in self._printed)
            self._printed.clear()
