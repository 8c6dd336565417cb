"""Fit a linear head on frozen features, and score it beside baselines."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from feature_eval.core.call import Call, Encoders, Location, probe_parser, run_call


def main(argv: Sequence[str] | None = None) -> int:
    parser = probe_parser("linear", __doc__)
    return run_call(parser, _run, argv)


def linear_probe(
    ckpt: Encoders = None,
    data: Any = None,
    *,
    train_features: Location | None = None,
    test_features: Location | None = None,
    out: Location | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Fits a linear head on an encoder's frozen features, and scores it on the test split.

    The weight decay is selected on held-out training labels. The encoder and the head are saved
    together, as a classifier that `load_classifier` opens.

    Args:
        ckpt: A run folder, a weights file, `hf:NAME`, `timm:NAME` or a `torch.nn.Module`.
            Give a list to compare several encoders on the same split.
        data: Labelled images: anything that `--data` takes, a Dataset, an (images, labels) pair,
            or a dict of those by split. The default is the data that `ckpt` was trained on.
        train_features: A .pt, .npz or .npy file of training features, in place of `ckpt`.
        test_features: The file of test features that goes with `train_features`.
        out: The output folder. The default is a new one under `eval/` in the run's folder.
        **settings: The command's settings, with a section such as `dataset` given as a dict.

    Returns:
        The content of results.json: scores such as `top1`, `baselines`, `caveats` and `out`.
        With several encoders, `comparison` holds such a dict for each, and `differing_settings`
        the training settings in which they differ.

    Example:
        >>> results = feature_eval.linear_probe("runs/x", "labelled", labels_per_class=10)
        >>> print(results["top1"], results["baselines"]["pixels"]["top1"])
    """
    return _run(Call.of(ckpt, data, out, settings, train_features, test_features))


def _run(call: Call) -> dict[str, Any]:
    from feature_eval.analysis.suspects import SUSPECTS, find_suspects, write_suspects
    from feature_eval.core.claim import claim_output
    from feature_eval.core.head import read_head
    from feature_eval.core.inputs import frozen_world
    from feature_eval.core.novelty import novelty_for_probe
    from feature_eval.core.settings import LinearSettings
    from feature_eval.probing.job import PROBE_FILES, ProbeJob, score_saved
    from feature_eval.probing.protocol import run_probe
    from simclr.features import EncoderFeatures

    settings = call.settings(LinearSettings)
    call.check_probe_inputs(settings, needs_train=not settings.score_only)
    saved_head = read_head(settings.head, call.named_task(settings)) if settings.head else None
    if settings.score_only:
        with frozen_world(call, settings) as world:
            return score_saved(call, settings, world, saved_head)

    with (
        frozen_world(call, settings) as world,  # the device, and the processes under torchrun
        claim_output(call.out, world, files=[*PROBE_FILES, SUSPECTS]) as output,
    ):
        # 1. Open the encoders and the labelled images, with leaks removed from the splits.
        job = ProbeJob.open(call, settings, world, output, saved_head)

        probes, suspects = [], []
        for features, data, baselines in job.feature_sets():
            # 2. Embed the images, select the weight decay, fit the head, and score it on the test
            # split. Then do the same for each baseline.
            probe = run_probe(features, data, settings, world, baselines, saved_head)

            # 3. Fit the detector of unfamiliar images, and look for wrong training labels. Both
            # are skipped for features that were read from files, which come without images.
            if isinstance(features, EncoderFeatures):
                images = probe.data.as_images()
                probe = probe._replace(novelty=novelty_for_probe(features, images, world))
                if not settings.by_group:
                    find = partial(find_suspects, features, images, settings.seed)
                    suspects.append((world.on_rank_zero(find), features.images.manifest.names))
            probes.append(probe)

        # 4. Print the scores, and save them with the classifier.
        def save() -> dict[str, Any]:
            for folder, (found, names) in zip(job.folders, suspects, strict=False):
                write_suspects(output.add(folder / SUSPECTS).parent, found, names)
            return job.report("Linear probe", probes)

        return world.on_rank_zero(save)


if __name__ == "__main__":
    sys.exit(main())
