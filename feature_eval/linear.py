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
    from feature_eval.core.head import read_head
    from feature_eval.core.novelty import novelty_for_probe
    from feature_eval.core.output import print_how_to_predict
    from feature_eval.core.settings import LinearSettings
    from feature_eval.probing.job import ProbeJob, probe_world, score_saved
    from feature_eval.probing.protocol import run_probe

    settings = call.settings(LinearSettings)
    call.check_probe_inputs(settings, needs_train=not settings.score_only)
    saved_head = read_head(settings.head, call.named_task(settings)) if settings.head else None
    with probe_world(call, settings, SUSPECTS) as world:
        if settings.score_only:
            return score_saved(call, settings, world, saved_head)

        # 1. Open the encoders and the labelled images, with leaks removed from the splits.
        job = ProbeJob.open(call, settings, world, saved_head)

        probes, suspects = [], []
        for features, data, baselines in job.feature_sets():
            # 2. Embed the images, select the weight decay, fit the head, and score it on the test
            # split. Then do the same for each baseline.
            probe = run_probe(features, data, settings, world, baselines, saved_head)

            # 3. Fit the detector of unfamiliar images, and look for wrong training labels.
            if job.inputs:  # feature files have no images
                images = probe.data.as_images()
                probe = probe._replace(novelty=novelty_for_probe(features, images, world))
                if not settings.by_group:
                    find = partial(find_suspects, features, images, settings.seed)
                    suspects.append((world.on_rank_zero(find), job.inputs.images.manifest.names))
            probes.append(probe)

        # 4. Print the scores, and save them with the classifier.
        def save() -> dict[str, Any]:
            folders = job.new_folders("linear")
            for folder, (found, names) in zip(folders, suspects, strict=False):
                write_suspects(folder, found, names)
            results = job.report("Linear probe", probes, folders)
            if job.inputs and len(probes) == 1 and not job.inputs.encoders[0].weights.is_custom:
                print_how_to_predict(folders[0], *(["level=group"] if settings.by_group else []))
            return results

        return world.on_rank_zero(save)


if __name__ == "__main__":
    sys.exit(main())
