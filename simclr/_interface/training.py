"""The step and the run that fine-tuning shares, and the processes that all commands work in."""

from simclr._engine import planning
from simclr._engine.batches import Batches, Order, T
from simclr._engine.claim import Claim, Request, claimed
from simclr._engine.devices import choose_device, choose_frozen_precision, layout_for
from simclr._engine.launch import launch
from simclr._engine.method import Measures, Method
from simclr._engine.recorder import LeftOut
from simclr._engine.run import Run, Training
from simclr._engine.step import Step
from simclr._engine.world import World, job_size, joined
from simclr._optim.factory import build_optimizer
from simclr._pretraining.api import pretrain_without
from simclr._pretraining.data import largest_side_for
from simclr._randomness import FIXED_VIEWS, seeded
from simclr._runs.resuming import Fingerprints
