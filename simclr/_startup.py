"""Sets a command's process up, before it imports torch."""

import atexit
import gc
import os
import time
from pathlib import Path

_BRIEF_SPIN = "30000"  # a tenth of the default
_LOAD, _LOOKS, _SECONDS_BETWEEN = Path("/proc/loadavg"), 20, 0.05
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def prepare_process() -> None:
    # torch's modules are a million objects, which Python would search again and again for garbage.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # A waiting thread that spins holds a core that a busy one may need. One that sleeps is slow
    # to wake, which costs an idle virtual machine over half its speed.
    if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys() and _cores_are_taken():
        os.environ["GOMP_SPINCOUNT"] = _BRIEF_SPIN


def _cores_are_taken() -> bool:
    """Only Linux tells, and only there does torch use the OpenMP that spins so long."""
    if not _LOAD.exists():
        return False
    spare = (os.cpu_count() or 1) - len(os.sched_getaffinity(0))
    for _ in range(_LOOKS):
        running = int(_LOAD.read_text().split()[3].partition("/")[0])
        if running - 1 <= spare:
            return False
        time.sleep(_SECONDS_BETWEEN)
    return True
