"""Writes a run's folder. Only the lead process has a recorder."""

from contextlib import suppress
from typing import Any, NamedTuple

from simclr._config.loading import to_yaml
from simclr._config.schema import TrainingSettings
from simclr._engine.claim import Claim
from simclr._engine.devices import describe_device
from simclr._engine.world import World
from simclr._files import write_text
from simclr._runs.folder import RunFolder
from simclr._runs.logs import Logs


class LeftOut(NamedTuple):
    """The images that a run does not train on, by name."""

    made_test: list[str]
    validation: list[str]
    unreadable: list[str]


class Recorder:
    def __init__(
        self,
        claim: Claim[TrainingSettings],
        settings: TrainingSettings,
        left_out: LeftOut,
        world: World,
    ) -> None:
        request, saved, self._said = claim.request, claim.saved, claim.said
        self.folder = folder = claim.folder if request.out else RunFolder.reserve(claim.folder.path)
        folder.lock()
        if not saved:
            folder.refuse_if_taken(request.resume)  # another run may have come meanwhile
            device = describe_device(world.device)
            folder.record_environment({"device": device, "processes": world.size})
            write_text(folder.config, to_yaml(settings))
            folder.record_splits(left_out.made_test, left_out.validation)
            folder.record_unreadable(left_out.unreadable)
        step, sizes = (saved["step"], saved["training"]["log_sizes"]) if saved else (0, {})
        self._logs = Logs(folder, step, sizes)
        self.board = self._logs.board
        self.board.add_text("settings", f"```\n{to_yaml(settings)}```", step)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._logs.write(step, values)
        self._write_what_was_said()

    def save_checkpoint(self, content: dict[str, Any], is_best: bool) -> None:
        training = content["training"] | {"log_sizes": self._logs.sizes()}
        self.folder.checkpoints.save(content | {"training": training})
        if is_best:
            self.folder.checkpoints.keep_as_best(self.folder.checkpoints.last)

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._write_what_was_said()
        with suppress(OSError):
            self.board.close()
        self.folder.unlock()

    def _write_what_was_said(self) -> None:
        if self._said:
            with self.folder.log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in self._said)
            self._said.clear()
