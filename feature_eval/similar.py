"""List each image's nearest neighbours, with near-duplicates first and outliers last."""

import sys
from collections.abc import Sequence

from feature_eval.core.call import Call
from simclr.io.command import CKPT_HELP, DATA_HELP, new_parser, run_command
from simclr.io.console import notice, say
from simclr.io.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.similar", __doc__)
    parser.add_argument("--ckpt", required=True, help=CKPT_HELP)
    parser.add_argument("--data", metavar="SOURCE", help=f"{DATA_HELP} (default: the run's own)")
    parser.add_argument("--query", metavar="SOURCE", help="images to look up (default: the data)")
    parser.add_argument("--out", required=True, metavar="FILE.csv")
    return run_command(parser, lambda x: _similar(Call.from_command_line(x), x.query), argv)


def _similar(call: Call, query: str | None) -> None:
    import numpy as np

    from feature_eval.analysis.similarity import find_in, write_neighbours
    from feature_eval.core.features import EncoderFeatures, inference_world
    from feature_eval.core.inputs import choose_source, no_labels, open_encoder, open_inputs
    from feature_eval.core.output import new_csv
    from feature_eval.core.settings import SimilarSettings
    from simclr.ingest.dispatch import with_absolute_paths
    from simclr.training.inputs import DataSource

    settings, out = call.settings(SimilarSettings), new_csv(call.out)
    if query == "":
        raise UserError("--query is empty. Give it the images to look up, or leave it out.")
    encoder = open_encoder(call, call.ckpts[0], settings.dataset)
    source = choose_source(call, settings.dataset, [encoder]).unsplit()
    with inference_world(settings.device, settings.precision) as world:
        inputs = open_inputs([encoder], source, no_labels, world.device)
        weights, data = inputs.encoders[0].weights, inputs.images
        sets, own_index = [data], np.arange(len(data.splits.train))
        if query:
            other = DataSource(
                with_absolute_paths(settings.dataset.updated(source=query))
            ).unsplit()
            sets.append(other.images(no_labels(other.manifest()), weights.preprocessing))
            other.show(sets[-1])
            own_index = find_in(data, sets[-1])
        others = len(data.splits.train) - int((own_index >= 0).all())
        if not others:
            raise UserError("the data has only one image, so it has no neighbours. Give more.")
        if others < settings.top_k:
            notice(f"top_k is {settings.top_k}, but each image has only {others:,} neighbours")
        embedded = [
            (x, EncoderFeatures(weights, x, world, settings.dataset).embed(x.splits.train))
            for x in sets
        ]
        world.on_rank_zero(
            lambda: write_neighbours(
                out, embedded[-1], embedded[0], own_index, settings.top_k, world.device
            )
        )
    say(f"Wrote the neighbours of {len(own_index):,} images to {out}, the most similar first")


if __name__ == "__main__":
    sys.exit(main())
