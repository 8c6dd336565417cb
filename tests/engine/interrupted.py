"""Runs a command that sends itself a signal: interrupted.py SIGNAL WHERE COUNT MODULE ..."""

import itertools
import os
import signal
import sys
from pathlib import Path

import support
import torch

from simclr.engine.step import Step

name, where, count, *command = sys.argv[1:]
owner, attribute = {
    "step": (Step, "__call__"),
    "write": (torch, "save"),
    "rename": (Path, "replace"),
}[where]
stock, calls = getattr(owner, attribute), itertools.count(1)


def interrupting(*arguments):
    result = stock(*arguments)
    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if next(calls) == int(count) and is_last_rank:
        if where == "write":
            arguments[1].truncate(1000)
        os.kill(os.getpid(), getattr(signal, name))
    return result


setattr(owner, attribute, interrupting)
sys.exit(support.call(*command))
