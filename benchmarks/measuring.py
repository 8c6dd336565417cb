"""Clocks, memory readings and fresh processes."""

import multiprocessing
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

from simclr.engine.devices import choose_precision

T = TypeVar("T")
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # importing lightly would otherwise go online


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    parts = [name[1] if name else platform.processor(), f"{torch.get_num_threads()} threads"]
    parts.append(f"trains in {choose_precision('auto', torch.device(default_device()))}")
    parts += [torch.cuda.get_device_name()] if torch.cuda.is_available() else []
    for package in ("torch", "lightly", "scikit-learn"):
        try:
            parts.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            parts.append(f"no {package}")
    return ", ".join(parts)


def timed(action: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def median_seconds(action: Callable[[], object], budget: float = 3) -> float:
    """Of at least three calls, after one to warm up."""
    action()
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        times.append(timed(action)[0])
    return median(times)


def memory(field: str) -> float:
    """In GB, on Linux. VmHWM is the peak, VmRSS is now, and RssAnon leaves out mapped files."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e9


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder that also stands in for the cache, so that nothing is found ready."""
    before = os.environ.copy()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        try:
            yield Path(folder)
        finally:
            os.environ.clear()
            os.environ.update(before)


def show(header: list[str], rows: list[list[str]]) -> None:
    for line in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(line)} |")
    print(f"\n{machine()}\n", flush=True)
