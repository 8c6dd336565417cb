"""The training loop of any Method. It takes the steps, logs, saves checkpoints, and stops."""

import math
import signal
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch.utils.tensorboard import SummaryWriter

from simclr.config.fields import parse_percentage
from simclr.config.layers import flatten
from simclr.config.schema import TrainingSettings
from simclr.engine.clock import Clock, Schedule, Speedometer
from simclr.engine.distributed import World
from simclr.engine.method import Batch
from simclr.engine.recorder import Recorder
from simclr.engine.resume import LockedRunDir
from simclr.engine.signals import listening_for_a_stop
from simclr.engine.step import Step
from simclr.engine.training import Training
from simclr.io.clock import now, waiting
from simclr.io.console import Progress, notice
from simclr.io.errors import ReportedError, StoppedError
from simclr.io.run_folder import RunFolder
from simclr.io.tensor_files import load_tensors, save_tensors

_MIN_TRAINING_FRACTION = 0.2  # of `max_minutes`, however long the work before the first step took


@dataclass
class Best:
    """The best evaluation so far."""

    score: float = -math.inf
    step: int = 0
    evaluations_since: int = 0


class Run:
    """Trains, from the start or from a checkpoint. Every process has one, and rank 0 writes."""

    def __init__(
        self, training: Training, run_dir: LockedRunDir[TrainingSettings], world: World
    ) -> None:
        self._training, self._run_dir, self._world = training, run_dir, world
        self._settings = training.settings
        schedule = Schedule.of(self._settings, training.batches.sampler.steps_per_epoch)
        if schedule.seconds:
            left = schedule.seconds - training.seconds_spent
            schedule.seconds = max(left, _MIN_TRAINING_FRACTION * schedule.seconds)
        self.clock, self.best = Clock(schedule, training.optimizer), Best()
        self._step = Step(training, world)  # after the scheduler, since apex wraps the optimizer
        self._is_compiling = self._settings.compile  # torch compiles during the first step
        self.last_evaluation = [0, 0.0]  # its step and progress
        run_dir.check_inputs(training.fingerprints)
        if run_dir.saved:
            state = run_dir.saved["training"]
            self._restore(state["engine"])
            self.best, self.last_evaluation = Best(**state["best"]), state["last_evaluation"]
            notice(f"resuming after step {self.clock.step:,}")
        self._saved_at = self.clock.step, self.clock.seconds
        self.folder = RunFolder(world.on_rank_zero(self._start_recording))

    def _start_recording(self) -> Path:
        self._recorder = Recorder(self._run_dir, self._training, self._world)
        return self._recorder.folder.path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, ReportedError):
            self._run_dir.printed.append(str(error))
        if self._world.is_rank_zero:
            self._recorder.close()

    @property
    def board(self) -> SummaryWriter:
        """TensorBoard's writer, which only rank 0 has."""
        return self._recorder.board

    def steps(self, patience: int | None = None) -> Generator[dict[str, float], None, None]:
        """Trains, and yields the values to log after each step. The caller may add to them.

        With `patience`, it stops after that many evaluations without a better score.
        """
        clock, world, speed, detail = self.clock, self._world, Speedometer(), ""
        with (
            closing(self._training.batches.after(clock.step, world)) as batches,
            listening_for_a_stop() as stop_signal,
            Progress("training", 1, clock.progress) as progress,
        ):
            started = now() - clock.seconds
            while clock.progress < 1 and self.best.evaluations_since < (patience or math.inf):
                if number := int(world.largest([stop_signal()])[0]):
                    raise self._stopped(number)
                if world.device.type == "mps":  # or the copy of the batch would wait for it
                    torch.mps.synchronize()
                waiting_since = now()
                batch = next(batches)
                speed.seconds_waited += now() - waiting_since
                speed.images += len(batch.labels)
                own_seconds = now() - started if world.is_rank_zero else 0.0
                clock.tick(world.largest([own_seconds])[0])  # all follow the time of rank 0
                if values := self._take_step(replace(batch, progress=clock.progress)):
                    values |= speed.read()
                    detail = "loss {train_loss:.3f}, {images_per_second:,.0f} images/s"
                    detail = detail.format_map(values)
                yield values
                if values and world.is_rank_zero:
                    self._recorder.log(clock.step, values)
                progress.move_to(clock.progress, detail)
                if self._is_save_due():
                    self._save()
            self._save()

    def train(self) -> None:
        """Takes all the steps, without evaluations."""
        for _ in self.steps():
            pass

    def _take_step(self, batch: Batch) -> dict[str, float]:
        """Gives the values to log. Only a logged step has any, since reading waits for the GPU."""
        is_first_or_last = batch.step == 1 or batch.progress == 1
        is_logged = is_first_or_last or batch.step % self._settings.log_every_n_steps == 0
        with waiting() if self._is_compiling else nullcontext():
            measures = self._step(batch, is_logged)
        self._is_compiling = False
        if not is_logged:
            return {}
        self._step.check_loss()
        values = {name: float(value) for name, value in measures.items()}
        return values | {"train_loss": self._world.mean([values["train_loss"]])[0]}

    def _stopped(self, number: int) -> StoppedError:
        self._save()
        name = signal.Signals(number).name
        how = self._run_dir.request.how_to_resume(self.folder.path)
        message = f"{name}; saved at step {self.clock.step:,}. To resume, run:\n  {how}"
        stop = StoppedError(message, number)
        stop.on_every_rank = True
        return stop

    def is_evaluation_due(self) -> bool:
        """Whether `eval_every_n_epochs` asks for an evaluation now. The last step gets one."""
        clock, every = self.clock, self._settings.eval_every_n_epochs
        if clock.progress == 1:
            return True
        if not isinstance(every, str):
            steps_per_epoch = self._training.batches.sampler.steps_per_epoch
            return clock.step % max(1, round(every * steps_per_epoch)) == 0
        last_step, last_progress = self.last_evaluation
        current, last = (
            int(each / parse_percentage(every) + 1e-9) for each in (clock.progress, last_progress)
        )
        return (
            current > last
            and clock.step - last_step >= self._training.min_steps_between_evaluations
        )

    @contextmanager
    def evaluating(self) -> Iterator[Step]:
        """Puts the method in eval mode. Every process must enter this."""
        self._step.check_weights(self.clock.step)
        with self._step.evaluating():
            yield self._step

    def record_evaluation(self, score: float | None) -> None:
        """Records that an evaluation took place. A higher score is better."""
        self.last_evaluation = [self.clock.step, self.clock.progress]
        if score is not None and score > self.best.score:
            self.best = Best(score, self.clock.step)
        elif score is not None:
            self.best.evaluations_since += 1

    def record_initial_evaluation(self, values: dict[str, float], score: float) -> None:
        """Makes the weights before the first step a candidate for the best checkpoint."""
        self.record_evaluation(score)
        if self._world.is_rank_zero:
            self._recorder.log(0, values)
        self._world.on_rank_zero(self._write_checkpoint)

    def restore_best(self) -> None:
        best = self.folder.checkpoints.best
        self._restore(self._world.on_rank_zero(lambda: load_tensors(best)["training"]["engine"]))

    def save_final(self, path: Path, extra: dict[str, Any] | None = None) -> None:
        """Saves the model without the optimizer's state. This marks the run as finished."""
        self._world.on_rank_zero(lambda: save_tensors(self._snapshot({}) | (extra or {}), path))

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
            "last_evaluation": self.last_evaluation,
        }
        self._recorder.save_checkpoint(self._snapshot(state), self.best.step == self.clock.step)

    def _restore(self, state: dict[str, Any]) -> None:
        self._step.load_state_dict(state)
        self.clock.restore(state["clock"])

    def _snapshot(self, state: dict[str, Any]) -> dict[str, Any]:
        return self._training.weights() | {
            "settings": flatten(self._settings) | self._training.marks,
            "requested": self._run_dir.requested,
            "step": self.clock.step,
            "seconds": self.clock.seconds,
            "training": state | {"data": dict(self._training.fingerprints)},
        }
