"""A training run: it keeps the clock, logs, saves and stops, and yields after each step."""

import math
import signal
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Generic, Self

from torch.utils.tensorboard import SummaryWriter

from simclr.config.layers import flatten
from simclr.config.schema import ResolvedTraining, TrainingSettings
from simclr.engine.batches import Batch, Feed, T
from simclr.engine.clock import Clock, EvalSchedule, Speedometer
from simclr.engine.distributed import World
from simclr.engine.recorder import HeldOut, LockedRunDir, Recorder
from simclr.engine.resume import Fingerprints
from simclr.engine.schedule import Schedule
from simclr.engine.signals import listening_for_a_stop
from simclr.engine.step import Step
from simclr.io.console import Progress, notice
from simclr.io.errors import ReportedError, StoppedError
from simclr.io.run_folder import RunFolder
from simclr.io.tensor_files import load_tensors, save_tensors


@dataclass(frozen=True)
class Training(Generic[T]):
    """All that a plan hands to a run."""

    settings: ResolvedTraining
    batches: Feed[T]
    step: Step[T]
    schedule: Schedule
    eval_schedule: EvalSchedule
    fingerprints: Fingerprints  # what a resume must find again
    left_out: HeldOut
    weights: Callable[[], dict[str, Any]]  # the model as it is to be saved


@dataclass
class Best:
    """The best evaluation so far."""

    score: float = -math.inf
    step: int = 0
    evaluations_since: int = 0


class Run(Generic[T]):
    """The training loop. Every process has one, and only the lead's touches the disk."""

    def __init__(
        self, training: Training[T], run_dir: LockedRunDir[TrainingSettings], world: World
    ) -> None:
        self._training, self._claim, self._world = training, run_dir, world
        self._settings, self._step = training.settings, training.step
        self.clock, self.best, self._last_evaluation = Clock(training.schedule), Best(), [0, 0.0]
        run_dir.check_inputs(training.fingerprints)
        if run_dir.saved:
            state = run_dir.saved["training"]
            self._restore(state["engine"])
            self.best, self._last_evaluation = Best(**state["best"]), state["last_evaluation"]
            notice(f"resuming after step {self.clock.step:,}")
        self._saved_at = self.clock.step, self.clock.seconds
        self.folder = RunFolder(world.on_rank_zero(self._start_recording))

    def _start_recording(self) -> Path:
        self._recorder = Recorder(self._claim, self._settings, self._training.left_out, self._world)
        return self._recorder.folder.path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, ReportedError):
            self._claim.said.append(str(error))
        if self._world.is_rank_zero:
            self._recorder.close()

    @property
    def board(self) -> SummaryWriter:
        """TensorBoard's writer, which only the lead has."""
        return self._recorder.board

    def steps(self, patience: int | None = None) -> Generator[dict[str, float], None, None]:
        """Trains. What the caller adds to each step's values is logged with them."""
        clock, world, speed, detail = self.clock, self._world, Speedometer(), ""
        with (
            closing(self._training.batches.after(clock.step, world)) as batches,
            listening_for_a_stop() as stop_signal,
            Progress("training", 1, clock.spent) as progress,
        ):
            origin = time.monotonic() - clock.seconds
            while clock.progress < 1 and self.best.evaluations_since < (patience or math.inf):
                if number := int(world.largest([stop_signal()])[0]):
                    raise self._stopped(number)
                asked = time.monotonic()
                batch = next(batches)
                speed.waited += time.monotonic() - asked
                speed.images += len(batch.labels)
                (seconds,) = world.largest(
                    [time.monotonic() - origin if world.is_rank_zero else 0.0]
                )
                if values := self._train(batch, seconds):
                    values |= speed.read()
                    detail = "loss {train_loss:.3f}, {images_per_second:,.0f} images/s"
                    detail = detail.format_map(values)
                yield values
                if values and world.is_rank_zero:
                    self._recorder.log(clock.step, values)
                progress.move_to(clock.spent, detail)
                if self._is_save_due():
                    self._save()
            self._save()

    def _train(self, batch: Batch[T], seconds: float) -> dict[str, float]:
        """Takes a step, and gives what to log. Only a logged step waits for the device."""
        clock, settings = self.clock, self._settings
        rate_factor = clock.tick(seconds)
        is_first_or_last = clock.step == 1 or clock.progress == 1
        is_logged = is_first_or_last or clock.step % settings.log_every_n_steps == 0
        measures = self._step(batch, rate_factor, is_logged)
        if not is_logged:
            return {}
        self._step.check_loss()
        values = {name: float(value) for name, value in measures.items()}
        return values | {"train_loss": self._world.mean([values["train_loss"]])[0]}

    def _stopped(self, number: int) -> StoppedError:
        self._save()
        name, how = signal.Signals(number).name, self._claim.request.how_to_resume(self.folder.path)
        message = f"{name}; saved at step {self.clock.step:,}. To go on, run:\n  {how}"
        stop = StoppedError(message, number)
        stop.on_every_rank = True
        return stop

    def is_evaluation_due(self) -> bool:
        return self._training.eval_schedule.is_due(self.clock, *self._last_evaluation)

    @contextmanager
    def evaluating(self) -> Iterator[Step[T]]:
        """Puts the network in eval mode. Every process must enter this."""
        self._step.check_weights(self.clock.step)
        with self._step.evaluating():
            yield self._step

    def note_evaluation(self, score: float | None) -> None:
        """Records an evaluation. A higher score is better."""
        self._last_evaluation = [self.clock.step, self.clock.progress]
        if score is not None and score > self.best.score:
            self.best = Best(score, self.clock.step)
        elif score is not None:
            self.best.evaluations_since += 1

    def note_start(self, values: dict[str, float], score: float) -> None:
        """Enters the weights before the first step among the candidates for the best."""
        self.note_evaluation(score)
        if self._world.is_rank_zero:
            self._recorder.log(0, values)
        self._world.on_rank_zero(self._write_checkpoint)

    def go_back_to_best(self) -> None:
        best = self.folder.checkpoints.best
        self._restore(self._world.on_rank_zero(lambda: load_tensors(best)["training"]["engine"]))

    def save_final(self, path: Path, more: dict[str, Any] | None = None) -> None:
        """Saves the model without what only a resume needs, which marks the run as finished."""
        self._world.on_rank_zero(lambda: save_tensors(self._snapshot({}) | (more or {}), path))

    def _is_save_due(self) -> bool:
        clock, every = self.clock, self._settings.checkpoint_every_n_steps
        return (
            self.best.step == clock.step
            or (every is not None and clock.step % every == 0)
            or clock.seconds - self._saved_at[1] >= 60 * self._settings.checkpoint_every_n_minutes
        )

    def _save(self) -> None:
        if self._saved_at[0] != self.clock.step:
            self._step.check_weights(self.clock.step)
            self._world.on_rank_zero(self._write_checkpoint)
            self._saved_at = self.clock.step, self.clock.seconds

    def _write_checkpoint(self) -> None:
        state = {
            "engine": self._step.state_dict() | {"clock": self.clock.state()},
            "best": asdict(self.best),
            "last_evaluation": self._last_evaluation,
        }
        self._recorder.save_checkpoint(self._snapshot(state), self.best.step == self.clock.step)

    def _restore(self, state: dict[str, Any]) -> None:
        self._step.load_state_dict(state)
        self.clock.restore(state["clock"])

    def _snapshot(self, state: dict[str, Any]) -> dict[str, Any]:
        return self._training.weights() | {
            "settings": flatten(self._settings),
            "requested": self._claim.requested,
            "step": self.clock.step,
            "seconds": self.clock.seconds,
            "training": state | {"data": dict(self._training.fingerprints)},
        }
