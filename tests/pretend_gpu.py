"""A CUDA device that is really the CPU, and refuses what a real one would.

A tensor is on it if its storage has been tagged. The checks are on torch's Python functions and
not on its dispatcher, which would also see the scratch tensors that kernels make for themselves.
So backward passes go unchecked, autocast does nothing, and nothing can be compiled.
"""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU, CUDA, MEMORY = torch.device("cpu"), torch.device("cuda", 0), 2**34
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}
_ACROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
_INDEXING = {"__getitem__", "__setitem__"}


class DeviceError(BaseException):
    """No handler in the package can take this for a mistake of the user's."""


class Generator(torch.Generator):
    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self.is_cuda = torch.device(device).type == "cuda"


def _tensors(tree):
    if isinstance(tree, (tuple, list, dict)):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [tensor for part in parts for tensor in _tensors(part)]
    return [tree] if isinstance(tree, Tensor) else []


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return not torch.nn.parameter.is_lazy(tensor) and hasattr(tensor.untyped_storage(), "gpu")


def _tagged(result):
    for tensor in _tensors(result):
        if not torch.nn.parameter.is_lazy(tensor):
            tensor.untyped_storage().gpu = True
    return result


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()  # of "calls" to the device, and of "reads" from it

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, *args, **kwargs)
        if name in _ACROSS_DEVICES:
            return func(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        is_there = any(map(is_on_gpu, tensors))
        if name == "__get__" and is_there:
            facts = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(func.__self__, "__name__", "")) in facts:
                return facts[attribute]
        if is_there:
            self._check(name, tensors, kwargs)
        if kwargs.get("device") is not None:
            is_there = torch.device(kwargs["device"]).type == "cuda"
            if name in ("tensor", "as_tensor") and isinstance(args[0], Tensor):
                return self._moved("to", args[0], **kwargs)
            kwargs |= {"device": CPU} if is_there else {}
        generator = kwargs.get("generator")
        if generator and getattr(generator, "is_cuda", False) != is_there:
            raise DeviceError(f"{name} got a generator of another device")
        result = func(*args, **kwargs)
        if not is_there:
            return result
        self.counts["reads"] += name in _READS
        self.counts["calls"] += name != "__get__" and bool(_tensors(result))
        return _tagged(result.clone() if name == "as_tensor" else result)

    def _check(self, name, tensors, kwargs):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise DeviceError("a tensor on the GPU cannot become an array")
        # CUDA takes scalars and indices from the host.
        strays = [tensor for tensor in tensors if tensor.ndim and not is_on_gpu(tensor)]
        if name in _INDEXING and is_on_gpu(tensors[0]):
            return
        is_slice_copy = (
            name == "__setitem__" and len(tensors) == 2 and tensors[1].is_floating_point()
        )
        if strays and not is_slice_copy:
            raise DeviceError(f"{name} mixes devices: {list(strays[0].shape)} is on the CPU")

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        args = {"cpu": (CPU,), "cuda": (CUDA,)}.get(name, args)
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        was_there = goes_there = is_on_gpu(tensor)
        if args and isinstance(args[0], Tensor):
            goes_there = is_on_gpu(args[0])
        elif device is not None:
            goes_there = device.type == "cuda"
        self.counts["reads"] += was_there and not goes_there
        device = CPU if goes_there else device
        result = tensor.to(
            device, dtype, copy=copy or was_there != goes_there, memory_format=layout
        )
        return _tagged(result) if goes_there else result


@contextmanager
def pretend_gpu():
    """Inside, torch finds one CUDA device. Yields the counts of calls to it and reads from it."""
    save, generator = torch.save, torch.Generator()

    def save_from_the_cpu(content, *arguments, **options):
        if any(map(is_on_gpu, _tensors(content))):
            raise DeviceError("a file with CUDA tensors does not open on every machine")
        return save(content, *arguments, **options)

    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_rng_state": None,
        "set_rng_state": None,
        "synchronize": None,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_name": "Pretend GPU",
        "get_device_properties": SimpleNamespace(total_memory=MEMORY),
        "mem_get_info": (MEMORY, MEMORY),
    }
    with pytest.MonkeyPatch.context() as patch, PretendGpu() as mode:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.cuda, "default_generators", (generator,))
        patch.setattr(torch.accelerator, "is_available", lambda: False)  # Adam would ask its stream
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(torch, "save", save_from_the_cpu)
        patch.setattr(Tensor, "pin_memory", Tensor.clone)  # also for threads, which have no mode
        yield mode.counts
