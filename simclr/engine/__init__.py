"""Trains any Method: steps, mixed precision, several processes, checkpoints and resumes."""

from simclr.engine.batches import Batches, Quota, Sampler
from simclr.engine.devices import choose_device, choose_frozen_precision, job_size
from simclr.engine.distributed import World, joined_world
from simclr.engine.launch import launch_job
from simclr.engine.method import Batch, Measures, Method
from simclr.engine.optimizers import build_optimizer
from simclr.engine.planning import (
    Workload,
    default_learning_rate,
    resolve,
    resolve_optimizer,
    training_rows,
    with_precision,
)
from simclr.engine.resume import Fingerprints, LockedRunDir, Request, locked_run_dir
from simclr.engine.run import Run
from simclr.engine.training import Training, memory_format
