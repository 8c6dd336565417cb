"""Starts one process for each GPU, where torchrun has not."""

import multiprocessing
import os
import pickle
import signal
import socket
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar, cast

import torch

from simclr.config.schema import TrainingSettings
from simclr.engine.devices import choose_device, device_kind, kernel_choice
from simclr.engine.distributed import World, joined_world
from simclr.engine.signals import handling_stop_signals
from simclr.io.console import warn
from simclr.io.errors import ReportedError, StoppedError, TrainingError, UserError, first_line
from simclr.io.processes import end_with_parent, main_hidden

T = TypeVar("T")


def launch_job(job: Callable[[World], T], settings: TrainingSettings) -> T:
    """Runs `job` on each process that the settings ask for, and returns the result of rank 0."""
    count = len(settings.gpu_ids) if settings.gpu_ids else settings.n_gpu
    if count > 1 and "WORLD_SIZE" not in os.environ:
        if device_kind(settings.device) == "cuda" or settings.device == "cpu":
            return _supervise(partial(_run, job, settings), count)
        warn(f"{count} GPUs are named, but there is no CUDA here, so one process does the work")
    return _run(job, settings)


def _run(job: Callable[[World], T], settings: TrainingSettings) -> T:
    name = "cpu" if settings.n_gpu == 0 and settings.device == "auto" else settings.device
    with (
        kernel_choice(settings.deterministic),
        joined_world(choose_device(name, settings.gpu_ids)) as world,
    ):
        return job(world)


def _supervise(job: Callable[[], T], count: int) -> T:
    import cloudpickle

    # cloudpickle can send a lambda or a notebook's class, and gives each process its own copy.
    try:
        pickled = cloudpickle.dumps(job)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"what you gave cannot be sent to other processes ({first_line(error)}). Start the "
            "script with torchrun in place of n_gpu."
        ) from error
    context, port = multiprocessing.get_context("spawn"), _free_port()
    ranks, processes = {}, []
    for rank in range(count):
        receiver, sender = context.Pipe(duplex=False)
        ranks[receiver] = rank
        processes.append(context.Process(target=_child, args=(pickled, rank, count, port, sender)))
        with main_hidden():
            processes[-1].start()
        sender.close()

    def forward(number: int) -> None:
        for process in processes:
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    outcomes: dict[int, Any] = {}
    try:
        with handling_stop_signals(forward):
            while ranks:
                receiver = cast(Connection, wait(list(ranks))[0])
                rank = ranks.pop(receiver)
                outcomes[rank] = _outcome(receiver, rank)
    except BaseException:
        for process in processes:
            process.kill()
        raise
    finally:
        for process in processes:
            process.join()
    return outcomes[0]


def _outcome(receiver: Connection, rank: int) -> Any:
    try:
        outcome = receiver.recv()
    except EOFError:
        raise TrainingError(
            f"process {rank} of the job died. To resume from the last checkpoint, run the same "
            "command with --resume."
        ) from None
    if isinstance(outcome, ReportedError):
        raise outcome
    return outcome


def _child(job: bytes, rank: int, count: int, port: int, sender: Connection) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)))
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    end_with_parent()  # an orphan would keep its GPU and the run's lock
    try:
        sender.send(pickle.loads(job)())
    except KeyboardInterrupt:
        sender.send(StoppedError("interrupted", signal.SIGINT))
    except ReportedError as error:
        sender.send(error)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
