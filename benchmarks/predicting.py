"""The speed and memory of `predict` on ever more images, beside decoding and the network alone."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.domains import images_in, run
from benchmarks.measuring import median_seconds, scratch, show, timed
from feature_eval import load_classifier
from simclr.data.image_set import CPU, in_batches
from simclr.data.workers import chunk_rows, decode_chunks
from simclr.engine.devices import choose_frozen_precision
from simclr.ingest.files import FileReader
from simclr.io.processes import reusing_freed_memory, usable_cores
from simclr.models.encoder import Encoder

_DECODED, _TIMED_SECONDS = 4000, 10


@reusing_freed_memory()  # as in the command
@torch.no_grad()
def rates_alone(ckpt: Path, files: list[Path]) -> tuple[float, float]:
    """Images a second of decoding, and of the network, each with all the cores, as in `predict`."""
    (weights,) = load_classifier(ckpt).weights.members()
    spec = replace(weights.preprocessing.decode_spec(), digest_pixels=False)
    rows = in_batches(np.arange(_DECODED) % len(files), chunk_rows(spec))
    chunks = decode_chunks(FileReader("", list(map(str, files))), spec, rows, usable_cores())
    encoder = Encoder(weights, choose_frozen_precision("auto", CPU))
    height, width, bands = spec.shape
    batch = torch.randn(encoder.batch_size, height, width, bands).permute(0, 3, 1, 2)
    decoding = timed(lambda: sum(1 for _ in chunks))[0]
    network = median_seconds(lambda: encoder.infer(batch), _TIMED_SECONDS)
    return _DECODED / decoding, len(batch) / network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt", type=Path, required=True, help="a student")
    parser.add_argument("--data", type=Path, required=True, help="images, which are repeated")
    parser.add_argument("--counts", type=int, nargs="+", default=[2000, 20_000, 200_000])
    given, rows = parser.parse_args(), []
    files = [file.resolve() for file in images_in(given.data)]
    decoding, network = rates_alone(given.ckpt, files)
    for count in given.counts:
        with scratch() as folder:
            (folder / "images").mkdir()
            for at in range(count):
                file = files[at % len(files)]
                (folder / "images" / f"{at}{file.suffix}").symlink_to(file)
            words = ("--ckpt", given.ckpt, "--data", folder / "images", "--out", folder / "p.csv")
            minutes, memory = run(folder, "feature_eval.predict", *words)
        rate = count / (60 * minutes)
        figures = (f"{each:,.0f}" for each in (count, 1000 * memory, rate, decoding, network))
        rows.append([*figures, f"{rate / min(decoding, network):.0%}"])
    show(["images", "MB", "images/s", "decoding alone", "network alone", "of the slower"], rows)


if __name__ == "__main__":
    main()
