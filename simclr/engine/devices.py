"""Chooses the device and the precision, and finds how many images fit in its memory."""

import copy
import os
import platform
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from simclr.io.console import warn
from simclr.io.errors import UserError, first_line
from simclr.io.processes import node_processes

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NEEDS_CUDA_BUILD = (
    "This torch is built without CUDA, as PyPI's is on Windows. Install one from pytorch.org."
)


def job_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def device_kind(name: str) -> str:
    if name == "auto":
        has_mps = torch.backends.mps.is_available() and job_size() == 1
        return "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    kind, colon, index = name.partition(":")
    available = {
        "cpu": True,
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
    }
    if kind not in available or (colon and not (kind == "cuda" and index.isdecimal())):
        raise UserError(f"device is {name!r}, but must be auto, cpu, mps, cuda or cuda:N.")
    if not available[kind]:
        cause = f" {_NEEDS_CUDA_BUILD}" if kind == "cuda" and not torch.version.cuda else ""
        raise UserError(
            f"device is {name}, but torch finds none here. Set device=auto or cpu.{cause}"
        )
    return kind


def choose_device(name: str, gpu_ids: Sequence[int] | None = None) -> torch.device:
    kind = device_kind(name)
    if name == "auto" and kind == "cpu" and not torch.version.cuda and shutil.which("nvidia-smi"):
        warn(f"this machine has an NVIDIA driver, but the CPU is used. {_NEEDS_CUDA_BUILD}")
    if kind != "cuda":
        return torch.device(kind)
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    processes = node_processes()
    if ":" in name and processes > 1:
        raise UserError(f"several processes cannot share {name}. Set device=cuda.")
    if gpu_ids and len(gpu_ids) < processes:
        raise UserError(
            f"gpu_ids names {len(gpu_ids)} of the {processes} GPUs that this node's processes "
            "need. Name one for each, or set gpu_ids=null."
        )
    listed = gpu_ids[local_rank] if gpu_ids else local_rank
    index = int(name.partition(":")[2] or listed)
    if index >= torch.cuda.device_count():
        raise UserError(
            f"GPU {index} is asked for, but torch finds {torch.cuda.device_count()}, numbered "
            "from 0. Change device, n_gpu or gpu_ids, or start fewer processes."
        )
    torch.cuda.set_device(index)
    try:
        torch.ones(1, device=(device := torch.device("cuda", index))).cpu()
    except RuntimeError as error:  # `is_available` is true even for a GPU without kernels
        raise UserError(
            f"torch cannot run on GPU {index} ({first_line(error)}). If the card is old, install a "
            "torch that is built for it, from pytorch.org. Otherwise free it, or set device=cpu."
        ) from error
    return device


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads" if device.type == "cpu" else "Apple GPU"


def has_bf16(device: torch.device) -> bool:
    """Whether the device is faster in bf16 than in float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or not torch.cpu._is_avx512_bf16_supported():
        return False
    # Intel's speed in bf16 comes from AMX, which many virtual machines hide.
    return bool(torch.cpu._is_amx_tile_supported()) or "Intel" not in _processor()


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else platform.processor()


def choose_precision(name: str, device: torch.device) -> str:
    if name == "auto":
        return "bf16" if has_bf16(device) else "fp16" if device.type == "cuda" else "fp32"
    if name == "bf16" and device.type == "cuda" and not has_bf16(device):
        raise UserError(f"{describe_device(device)} has no bf16. Set precision=fp16.")
    if device.type == "cpu" and name != "fp32" and not (name == "bf16" and has_bf16(device)):
        warn(f"most CPUs, and perhaps this one, are slow in {name}; precision=auto is faster")
    return name


def _has_int8(device: torch.device) -> bool:
    """Whether int8 is fast on this device. torch has kernels only for AVX-512 VNNI."""
    return device.type == "cpu" and bool(torch.cpu._is_vnni_supported())


def choose_frozen_precision(name: str, device: torch.device) -> str:
    if name == "auto":
        return "bf16" if has_bf16(device) else "int8" if _has_int8(device) else "fp32"
    if name == "int8" and not _has_int8(device):
        raise UserError("int8 needs a CPU with AVX-512 VNNI as the device. Set precision=auto.")
    return name if name == "int8" else choose_precision(name, device)


@contextmanager
def autocast(device: torch.device, precision: str) -> Iterator[None]:
    with torch.autocast(device.type, _DTYPES.get(precision), enabled=precision in _DTYPES):
        yield
    # Inside a caller's autocast, torch would keep its casts of weights that are about to change.
    torch.clear_autocast_cache()


@contextmanager
def without_autocast(device_type: str) -> Iterator[None]:
    """Suspends a caller's autocast. `torch.autocast(enabled=False)` would keep casts cached."""
    was_enabled = torch.is_autocast_enabled(device_type)
    torch.set_autocast_enabled(device_type, False)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, was_enabled)


@contextmanager
def full_float32() -> Iterator[None]:
    """Keeps cuDNN from rounding float32 convolutions to TF32, as it does by default."""
    cudnn: Any = torch.backends.cudnn
    # torch has two interfaces for this. Only the newer is always readable; the older sets both.
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32 = before[0] == "tf32"
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


@contextmanager
def kernel_choice(deterministic: bool) -> Iterator[None]:
    """Uses deterministic kernels, or else lets cuDNN search for the fastest."""
    before = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = not deterministic
    try:
        yield
    finally:
        if deterministic:
            torch.use_deterministic_algorithms(before[0])
        torch.backends.cudnn.benchmark = before[1]


# The fraction of memory for saved activations. The rest is for the backward pass, the data and, on
# a CPU, Winograd's transforms.
_GPU_SHARE, _CPU_SHARE = 0.5, 0.25
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ASSUMED_MEMORY = 8 * 2**30  # where the system does not say


def images_that_fit(model: nn.Module, example: Tensor, device: torch.device, precision: str) -> int:
    """The largest micro-batch that fits in memory. `example` is the inputs for one image."""
    twin = copy.deepcopy(model).to(device).train()  # keeps BatchNorm's statistics as they are
    two, four = (
        _saved_bytes(twin, torch.cat([example[:1]] * count).to(device), precision)
        for count in (2, 4)
    )
    inputs = int(_memory_for_activations(device) / max(1, (four - two) / 2))
    return max(1, inputs // len(example))


def _saved_bytes(model: nn.Module, inputs: Tensor, precision: str) -> int:
    storages = {}

    def note(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing),
        autocast(inputs.device, precision),
    ):
        model(inputs)
    return sum(storage.nbytes() for storage in storages.values())


def _memory_for_activations(device: torch.device) -> float:
    """The bytes that saved activations may take.

    It depends on the total memory, not on what is free, so that a run's micro-batches repeat.
    """
    if device.type == "cuda":
        return _GPU_SHARE * float(torch.cuda.get_device_properties(device).total_memory)
    total = _ASSUMED_MEMORY
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            total = min(total, int(Path(path).read_text()))
    return _CPU_SHARE * total / node_processes()


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Only CUDA has a class of error for that."""
    text = str(error)
    return isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text


@contextmanager
def explaining_batch_errors(size: int) -> Iterator[None]:
    """Names the remedy if a micro-batch is too large, or too small for BatchNorm."""
    try:
        yield
    except (RuntimeError, MemoryError, ValueError) as error:
        if is_out_of_memory(error):
            remedy = f"Set micro_batch_size={size // 2} or lower"
            if size < 4:
                remedy = "Lower dataset.input_shape or batch_size, or choose a smaller network"
            raise UserError(
                f"out of memory with {size:,} images at once ({first_line(error)}). {remedy}."
            ) from error
        if "more than 1 value per channel" in str(error):
            raise UserError(
                "BatchNorm cannot train on one image. Raise micro_batch_size and batch_size."
            ) from error
        raise
