import os
import sys

import pytest

from simclr import _processes


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of running threads")
@pytest.mark.parametrize(
    ("others", "stated", "spins"),
    [(0, {}, None), (2, {}, "30000"), (2, {"GOMP_SPINCOUNT": "7"}, "7")],
)
def test_threads_spin_briefly_only_beside_another_job(others, stated, spins, tmp_path, monkeypatch):
    (load := tmp_path / "loadavg").write_text(f"0.52 0.58 0.59 {1 + others}/180 4040\n")
    monkeypatch.setattr(_processes, "_LOAD", load)
    monkeypatch.setattr(os, "cpu_count", lambda: len(os.sched_getaffinity(0)))
    monkeypatch.setattr(os, "environ", dict(stated))
    _processes.prepare_process()
    assert os.environ.get("GOMP_SPINCOUNT") == spins
