import os
import threading
import time

import pytest
import torch

from simclr.engine import core_sharing

pytestmark = pytest.mark.skipif(
    not (core_sharing._THREADS / str(os.getpid()) / "schedstat").exists(),
    reason="it reads what Linux knows of each thread",
)


def threads():
    return len(list(core_sharing._THREADS.iterdir()))


def comes_true(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.fixture
def crowded(monkeypatch):
    """While it is set, a thread seems to wait for a core all the time."""
    event, waited = threading.Event(), [0.0]

    def seconds_waited():
        waited[0] += event.is_set()
        return {"1": waited[0]}

    monkeypatch.setattr(core_sharing, "_SECONDS_BETWEEN", 0.01)
    monkeypatch.setattr(core_sharing, "_seconds_waited", seconds_waited)
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    return event


def test_openmp_has_more_threads_than_cores_only_while_they_are_crowded(crowded):
    values = torch.randn(500, 500)
    product, usual = values @ values, torch.get_num_threads()
    with core_sharing.sharing_cores():
        before = threads()
        for _ in range(2):
            crowded.set()
            assert comes_true(lambda: threads() > before + os.cpu_count())
            assert torch.get_num_threads() == usual and torch.equal(values @ values, product)
            crowded.clear()
            assert comes_true(lambda: threads() <= before)
        crowded.set()
    assert comes_true(lambda: threads() < before)


def test_a_stated_policy_is_left_alone(crowded, monkeypatch):
    monkeypatch.setenv("GOMP_SPINCOUNT", "7")
    before = set(threading.enumerate())
    with core_sharing.sharing_cores():
        assert set(threading.enumerate()) <= before


def test_it_reads_the_waits_of_this_process():
    assert 0 < core_sharing._seconds_waited()[str(os.getpid())] < 3600
