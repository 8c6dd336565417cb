"""Writes a run's config, logs and checkpoints. Only rank 0 does so."""

from contextlib import suppress
from typing import Any

from simclr.config.layers import flatten, to_yaml
from simclr.config.schema import TrainingSettings
from simclr.engine.devices import describe_device
from simclr.engine.distributed import World
from simclr.engine.logs import Logs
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
        step, sizes = (saved["step"], saved["training"]["log_sizes"]) if saved else (0, {})
        self._logs = Logs(folder, step, sizes)
        self.board = self._logs.board
        self.board.add_text("settings", f"```\n{to_yaml(settings)}```", step)
        self._logs.write_hparams(flatten(settings))

    def log(self, step: int, values: dict[str, float]) -> None:
        row = self._logs.write(step, values)
        self._flush_printed()
        if self._on_log:
            self._on_log(step, row)

    def save_checkpoint(self, content: dict[str, Any], is_best: bool) -> None:
        training = content["training"] | {"log_sizes": self._logs.sizes()}
        self.folder.checkpoints.save(content | {"training": training})
        if is_best:
            self.folder.checkpoints.keep_as_best(self.folder.checkpoints.last)

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._flush_printed()
        with suppress(OSError):
            self.board.close()
        self.folder.unlock()

    def _flush_printed(self) -> None:
        if self._printed:
            with self.folder.log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in self._printed)
            self._printed.clear()
