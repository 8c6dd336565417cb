"""A training run's life in its folder: claim it, resume, log, save and stop."""

import errno
import math
import signal
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch.utils.tensorboard import SummaryWriter

from simclr._config.loading import flatten, to_yaml
from simclr._config.schema import TrainingSettings
from simclr._console import Progress, command, notice, transcript
from simclr._engine.devices import describe_device
from simclr._engine.engine import Engine
from simclr._engine.signals import handling_stop_signals
from simclr._engine.world import World
from simclr._errors import ReportedError, StoppedError, UserError
from simclr._files import unwritable, write_text
from simclr._runs.folder import RunFolder
from simclr._runs.logs import Logs
from simclr._runs.resuming import check_same_data, resumed_settings
from simclr._tensor_files import load_tensors

S = TypeVar("S", bound=TrainingSettings)


@dataclass(frozen=True)
class Request(Generic[S]):
    """What the user asked for."""

    settings: S
    named: Collection[str]  # the keys that the user set
    out: Path | None
    default_out: Path
    resume: bool
    words: tuple[str, ...] = ()  # the command line; empty from Python


@dataclass
class Best:
    score: float = -math.inf
    step: int = 0
    evaluations_since: int = 0


class Session(Generic[S]):
    """Every process has one, and only the lead's touches the disk."""

    def __init__(self, request: Request[S], world: World, lines: list[str]) -> None:
        self.request, self.world, self._lines = request, world, lines
        self.run = RunFolder(request.out or request.default_out)
        self.settings, self.best = request.settings, Best()
        self.saved: dict[str, Any] | None = None  # the checkpoint that is being resumed
        self.is_finished = False
        self._logs: Logs | None = None
        self._last_evaluation = [0, 0.0]  # its step and progress
        self._signals: list[int] = []
        self._is_started = False

    @property
    def board(self) -> SummaryWriter:
        """For the lead, once the run has started."""
        assert self._logs
        return self._logs.board

    def claim(self, final: Callable[[RunFolder], Path]) -> None:
        """Refuses a folder that is taken, and takes up what a resume finds. `final` ends a run."""
        if self.request.resume and not self.request.out:
            raise UserError("--resume needs --out, the folder of the run to continue.")
        self.is_finished, self.saved = self.world.lead(lambda: self._look(final(self.run)))
        if self.saved:
            self.settings = resumed_settings(self.settings, self.request.named, self.saved)
        elif self.request.resume:
            notice(f"{self.run.path} has no checkpoint, so the run starts from the beginning")

    def _look(self, final: Path) -> tuple[bool, dict[str, Any] | None]:
        if not self.request.out:
            return False, None
        if self.run.environment.exists():
            self.run.lock()
        self.run.refuse_if_taken(self.request.resume)
        if final.exists():
            return True, load_tensors(final)
        found = self.run.checkpoints.newest()
        if found and found[1]["step"] == found[1]["training"]["best"]["step"]:
            self.run.checkpoints.keep_as_best(found[0])  # a kill may have come between the two
        return False, found and found[1]

    def start(
        self,
        settings: S,
        engine: Engine,
        data: Mapping[str, Any],
        weights: Callable[[], dict[str, Any]],
    ) -> None:
        """`data` is what a resume must find again, and `weights` gives the model to save."""
        self.settings, self._engine, self._data, self._weights = settings, engine, data, weights
        if self.saved:
            training = self.saved["training"]
            check_same_data(data, training["data"])
            engine.load_state_dict(training["engine"])
            self.best, self._last_evaluation = Best(**training["best"]), training["last_evaluation"]
            notice(f"resuming after step {engine.step:,}")
        self._saved_at = engine.step, engine.seconds
        path = self.world.lead(self._create)
        self.run = self.run if self.world.is_lead else RunFolder(path)
        self._is_started = True

    def _create(self) -> Path:
        if not self.request.out:
            self.run = RunFolder.reserve(self.run.path)
        self.run.lock()
        if not self.saved:
            self.run.refuse_if_taken(self.request.resume)  # another run may have come meanwhile
            device = describe_device(self.world.device)
            self.run.record_environment({"device": device, "processes": self.world.size})
            write_text(self.run.config, to_yaml(self.settings))
        sizes = self.saved["training"]["log_sizes"] if self.saved else {}
        self._logs = Logs(self.run, self._engine.step, sizes)
        self._logs.board.add_text(
            "settings", f"```\n{to_yaml(self.settings)}```", self._engine.step
        )
        return self.run.path

    def steps(self, patience: int | None = None) -> Generator[dict[str, float], None, None]:
        """Trains. What the caller adds to each step's values is logged with them."""
        engine, detail = self._engine, ""
        with ExitStack() as stack:
            stack.enter_context(handling_stop_signals(self._signals.append))
            steps = stack.enter_context(closing(engine.steps()))
            progress = stack.enter_context(Progress("training", 1, engine.progress))
            while engine.progress < 1 and self.best.evaluations_since < (patience or math.inf):
                self._stop_if_asked()
                yield (values := next(steps))
                if values and self._logs:
                    self._logs.write(engine.step, values)
                    self._write_log()
                if "train_loss" in values:
                    speed = values["images_per_second"]
                    detail = f"loss {values['train_loss']:.3f}, {speed:,.0f} images/s"
                progress.move_to(engine.progress, detail)
                if self._is_save_due():
                    self._save()
            self._save()

    def _stop_if_asked(self) -> None:
        if number := int(self.world.largest([max(self._signals, default=0)])[0]):
            self._save()
            words = self.request.words
            words += () if self.request.out else ("--out", str(self.run.path))
            how = command(*words, *([] if self.request.resume else ["--resume"]))
            if not self.request.words:
                how = f"the same call with out={str(self.run.path)!r}, resume=True"
            name, step = signal.Signals(number).name, self._engine.step
            stop = StoppedError(f"{name}; saved at step {step:,}. To go on, run:\n  {how}", number)
            stop.on_every_rank = True
            raise stop

    def is_evaluation_due(self, fewest_steps_between: float = 0) -> bool:
        """The last step always is. `fewest_steps_between` keeps `auto` cheap."""
        engine, (step, progress) = self._engine, self._last_evaluation
        if self.settings.eval_every_n_epochs == "auto":
            is_next_tenth = int(10 * engine.progress + 1e-9) > int(10 * progress + 1e-9)
            is_due = is_next_tenth and engine.step - step >= fewest_steps_between
        else:
            between = round(self.settings.eval_every_n_epochs * engine.order.steps_per_epoch)
            is_due = engine.step % max(1, between) == 0
        return is_due or engine.progress == 1

    def note_evaluation(self, score: float | None) -> None:
        """A higher score is better."""
        self._last_evaluation = [self._engine.step, self._engine.progress]
        if score is not None and score > self.best.score:
            self.best = Best(score, self._engine.step)
        elif score is not None:
            self.best.evaluations_since += 1

    def _is_save_due(self) -> bool:
        engine, every = self._engine, self.settings.checkpoint_every_n_steps
        return (
            self.best.step == engine.step
            or (every is not None and engine.step % every == 0)
            or engine.seconds - self._saved_at[1] >= 60 * self.settings.checkpoint_every_n_minutes
        )

    def _save(self) -> None:
        if self._saved_at[0] != self._engine.step:
            self._engine.check_weights()
            self.world.lead(self._write_checkpoint)
            self._saved_at = self._engine.step, self._engine.seconds

    def _write_checkpoint(self) -> None:
        assert self._logs
        training = {
            "engine": self._engine.state_dict(),
            "data": self._data,
            "best": asdict(self.best),
            "last_evaluation": self._last_evaluation,
            "log_sizes": self._logs.sizes(),
        }
        self.run.checkpoints.save(self.snapshot() | {"training": training})
        if self.best.step == self._engine.step:
            self.run.checkpoints.keep_as_best(self.run.checkpoints.last)

    def snapshot(self) -> dict[str, Any]:
        """The model as it is now, without what only a resume needs."""
        requested = self.saved["requested"] if self.saved else flatten(self.request.settings)
        return self._weights() | {
            "settings": flatten(self.settings),
            "requested": requested,
            "step": self._engine.step,
            "seconds": self._engine.seconds,
        }

    def go_back_to_best(self) -> None:
        training = self.world.lead(lambda: load_tensors(self.run.checkpoints.best)["training"])
        self._engine.load_state_dict(training["engine"])

    def _write_log(self) -> None:
        if self._is_started and self.world.is_lead and self._lines:
            with self.run.log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in self._lines)
            self._lines.clear()

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._write_log()
        with suppress(OSError):
            if self._logs:
                self._logs.board.close()
        self.run.unlock()


@contextmanager
def open_session(request: Request[S], world: World) -> Iterator[Session[S]]:
    with transcript() as lines, closing(Session(request, world, lines)) as session:
        try:
            yield session
        except ReportedError as error:
            lines.append(str(error))
            raise
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise unwritable(session.run.path, error) from error
