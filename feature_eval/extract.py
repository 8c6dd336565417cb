"""Write an encoder's features to files, one for each split."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from feature_eval.core.call import Call, Encoder, Location, encoder_parser, run_call
from simclr.io.console import say


def main(argv: Sequence[str] | None = None) -> int:
    parser = encoder_parser("extract", __doc__)
    parser.add_argument("--out", metavar="DIR", help="default: eval/extract in the run folder")
    return run_call(parser, _run, argv)


def extract_features(
    ckpt: Encoder, data: Any = None, *, out: Location | None = None, **settings: Any
) -> dict[str, dict[str, Any]]:
    """Embeds every image with a frozen encoder, and writes the features of each split to a file.

    Args:
        ckpt: A run folder, a weights file, `hf:NAME`, `timm:NAME` or a `torch.nn.Module`.
        data: The images, as for `linear_probe`. They need no labels.
        out: The output folder. The default is a new one under `eval/` in the run's folder.
        **settings: The command's settings, such as `format="npy"`.

    Returns:
        For each split, a dict with `features` [N, D], `targets`, `paths`, `classes` and what a
        probe needs to detect leaks. Data without splits has the single split `all`.

    Example:
        >>> feature_eval.extract_features("runs/x", "new_images")["all"]["features"].shape
    """
    return _run(Call.of(ckpt, data, out, settings))


def _run(call: Call) -> dict[str, dict[str, Any]]:
    import numpy as np

    from feature_eval.core import feature_writers
    from feature_eval.core.claim import claim_output
    from feature_eval.core.inputs import frozen_world, labels_for, open_inputs, open_with_source
    from feature_eval.core.settings import ExtractSettings
    from feature_eval.core.tasks import TASKS
    from simclr.features import EncoderFeatures
    from simclr.io.files import refuse_existing

    settings = call.settings(ExtractSettings)
    with frozen_world(call, settings) as world, claim_output(call.out, world, files=[]) as output:
        # 1. Open the encoder and the images. They are split only if the run or the user says so.
        encoder, source = open_with_source(call, settings.dataset)
        folder = output.or_default(encoder.default_out("extract"))
        if not source.recorded_splits.recorded_test and "dataset.test_size" not in call.layer:
            source = source.unsplit()
        labels = labels_for(settings.task, source.settings)
        # Channels that are new to the encoder need a value range, which these images supply.
        has_new_bands = any(each.is_unscaled for each in encoder.weights.members())
        inputs = open_inputs([encoder], source, labels, world.device, may_adapt_input=has_new_bands)
        (encoder,), images, splits = inputs.encoders, inputs.images, inputs.images.splits.named()
        if not images.manifest.splits and len(splits) == 1:
            splits = {"all": images.splits.train}
        is_numeric = not images.classes and np.isfinite(images.targets).any()
        task, targets = TASKS["regression" if is_numeric else settings.task].from_images(images)

        # 2. List the files to write, and refuse to overwrite them before any work is done.
        form, manifest = settings.format, images.manifest
        if form in ("pt", "npy"):
            writers = feature_writers.split_writers(form, folder, splits, task)
        else:
            writers = feature_writers.bag_writers(form, folder, manifest, splits, task, targets)
        if world.on_rank_zero(lambda: all(map(os.path.exists, writers))):
            world.on_rank_zero(lambda: refuse_existing(next(iter(writers))))

        # 3. Embed each split, and write the files.
        features = EncoderFeatures(encoder.weights, images, world, settings.dataset)
        contents = feature_writers.embed_splits(features, encoder, splits, task, targets)
        world.on_rank_zero(lambda: feature_writers.write_files(writers, contents, output))
    for split, content in contents.items():
        count, width = content["features"].shape
        path = folder / f"{split}.{form}"
        say(f"{path if path in writers else f'{folder} ({split})'}: {count:,} x {width:,}")
    return contents


if __name__ == "__main__":
    sys.exit(main())
