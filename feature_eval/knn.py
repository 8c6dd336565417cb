"""Score frozen features by a weighted vote of each test image's nearest training images."""

import sys
from collections.abc import Sequence
from typing import Any

from feature_eval.core.call import Call, Encoders, Location, probe_parser, run_call


def main(argv: Sequence[str] | None = None) -> int:
    parser = probe_parser("knn", __doc__)
    return run_call(parser, _run, argv)


def knn_probe(
    ckpt: Encoders = None,
    data: Any = None,
    *,
    train_features: Location | None = None,
    test_features: Location | None = None,
    out: Location | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Scores an encoder's frozen features with a weighted k-nearest-neighbour vote.

    `k` is selected on held-out training labels. No classifier is saved.

    Args:
        ckpt: An encoder, or a list of encoders to compare, as for `linear_probe`.
        data: Labelled images, as for `linear_probe`.
        train_features: A .pt, .npz or .npy file of training features, in place of `ckpt`.
        test_features: The file of test features that goes with `train_features`.
        out: The output folder. The default is a new one under `eval/` in the run's folder.
        **settings: The command's settings, such as `k` and `temperature`.

    Returns:
        The content of results.json, as for `linear_probe`, with the score of each k as well.

    Example:
        >>> feature_eval.knn_probe("runs/x", "labelled", k=[5, 20])["top1_by_k"]
    """
    return _run(Call.of(ckpt, data, out, settings, train_features, test_features))


def _run(call: Call) -> dict[str, Any]:
    from feature_eval.core.claim import claim_output
    from feature_eval.core.inputs import frozen_world
    from feature_eval.core.settings import KnnSettings
    from feature_eval.probing.job import PROBE_FILES, ProbeJob
    from feature_eval.probing.protocol import run_probe

    settings = call.settings(KnnSettings)
    call.check_probe_inputs(settings)
    with (
        frozen_world(call, settings) as world,
        claim_output(call.out, world, files=PROBE_FILES) as output,
    ):
        # 1. Open the encoders and the labelled images, with leaks removed from the splits.
        job = ProbeJob.open(call, settings, world, output)
        # 2. Embed the images, select k, and score the test split. Do the same for each baseline.
        probes = [
            run_probe(features, data, settings, world, baselines)
            for features, data, baselines in job.feature_sets()
        ]
        # 3. Print the scores, and save them.
        return world.on_rank_zero(lambda: job.report("kNN", probes))


if __name__ == "__main__":
    sys.exit(main())
