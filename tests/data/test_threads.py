"""Decoding in threads, which needs no other process on any system."""

import multiprocessing
import shutil
import threading
import time
from contextlib import closing
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest
from support import finish, open_source, start, write_classes

from simclr.data.workers import decode_chunks
from simclr.images.spec import DecodeSpec

SPEC = DecodeSpec((4, 4, 1), (0, 0, 0), "auto")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_threads_read_an_archive_as_one_thread_does(kind):
    archive = shutil.make_archive("data", kind, write_classes("data", 40))
    store = open_source(archive).store
    chunks = decode_chunks(store.manifest.reader, store.spec, np.arange(120).reshape(-1, 10), 4)
    np.testing.assert_array_equal(np.concatenate([x.values for x in chunks]), store.pixels)


def test_a_dataset_need_not_be_thread_safe():
    class Cursor:
        def __getitem__(self, row):
            self.row = row
            time.sleep(0.001)
            return np.full((4, 4), self.row, np.uint8)

    chunks = decode_chunks(Cursor(), SPEC, np.arange(80).reshape(-1, 5), 4)
    assert [value for x in chunks for value in x.values[:, 0, 0, 0]] == list(range(80))


def test_closing_an_endless_stream_ends_its_threads():
    before = set(threading.enumerate())
    chunks = decode_chunks([np.zeros((8, 8))], SPEC, repeat(np.zeros(50, int)), 3)
    assert not next(chunks).errors
    chunks.close()
    assert set(threading.enumerate()) <= before


_EVERY_COMMAND = """
import multiprocessing, sys
from support import TINY, call, words

multiprocessing.set_start_method("spawn")
started, begin = [], multiprocessing.process.BaseProcess.start
multiprocessing.process.BaseProcess.start = lambda self: started.append(self) or begin(self)
for line in sys.argv[1:]:
    name, *rest = line.split()
    assert call(name, *rest, *(words(TINY) if name == "simclr" else ())) == 0, line
    assert not started, line
"""


@pytest.mark.slow
def test_no_command_starts_a_process_under_spawn():
    import tifffile

    write_classes("data", 30)
    tissue = np.full((64, 64, 3), (190, 110, 170), np.uint8)
    tifffile.imwrite("a.svs", tissue, tile=(32, 32), description="Aperio|MPP = 0.5", metadata=None)
    data, quick = "--data data dataset.num_workers=2", "precision=fp32 max_steps=2"
    Path("script.py").write_text(_EVERY_COMMAND)  # it has no main guard
    lines = [
        f"simclr --out run {data} max_steps=2 dataset.cache=false",
        f"feature_eval.linear --ckpt run --out probe {data} baselines=false",
        f"feature_eval.knn --ckpt run --out knn {data} baselines=false",
        f"feature_eval.extract --ckpt run --out features {data}",
        f"feature_eval.similar --ckpt run --out similar.csv {data}",
        f"feature_eval.pick --ckpt run --out picked.csv {data} dataset.labels=none",
        f"feature_eval.report --ckpt run --out report.html {data}",
        f"feature_eval.finetune --ckpt run --out tuned {data} {quick}",
        f"feature_eval.fit --ckpt run --out fit {data} max_minutes=0.02 precision=fp32",
        f"feature_eval.distill --ckpt probe --out student {data} student=run {quick}",
        f"feature_eval.predict --ckpt probe --out answers.csv {data}",
        "simclr.export --ckpt run --format safetensors --out run.safetensors",
        "simclr.tile --data a.svs --out tiles tile_size=32",
    ]
    finish(start("script.py", *lines))
    assert len(Path("answers.csv").read_text().splitlines()) == 91


def test_streaming_starts_no_process_and_so_needs_no_shared_memory():
    images = open_source(write_classes("data", 4), cache=False, num_workers=4)
    with closing(images.load(repeat(np.arange(5)))) as batches:
        assert len(next(batches).values) == 5 and not multiprocessing.active_children()
