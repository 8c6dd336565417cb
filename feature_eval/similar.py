"""List each image's nearest neighbours, with near-duplicates first and outliers last."""

import sys
from collections.abc import Sequence

from feature_eval.core.call import Call, encoder_parser, run_call
from simclr.io.console import notice, print_notes, say
from simclr.io.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = encoder_parser("similar", __doc__)
    parser.add_argument("--query", metavar="SOURCE", help="images to look up (default: the data)")
    parser.add_argument("--out", required=True, metavar="FILE.csv")
    return run_call(parser, _similar, argv)


def _similar(call: Call) -> None:
    import numpy as np

    from feature_eval.analysis.similarity import find_in, nearest_pairs
    from feature_eval.core.claim import claim_output
    from feature_eval.core.inputs import every_image, no_labels, open_inputs, open_with_source
    from feature_eval.core.output import csv_path
    from feature_eval.core.settings import SimilarSettings
    from simclr.data import overview
    from simclr.features import EncoderFeatures, inference_world
    from simclr.ingest import source_name, with_absolute_paths
    from simclr.io.files import write_csv
    from simclr.training import DataSource

    settings, out = call.settings(SimilarSettings), csv_path(call.out)
    if (query := call.query) == "":
        raise UserError("--query is empty. Give it the images to look up, or leave it out.")
    with inference_world(settings.device, settings.precision) as world, claim_output(out, world):
        encoder, source = open_with_source(call, settings.dataset)
        source, listed = source.unsplit(), None
        if "dataset.source" in call.layer:  # otherwise, the images are those of the run
            source, listed = every_image(call, source)
        inputs = open_inputs([encoder], source, no_labels, world.device, listed=listed)
        weights, data = inputs.encoders[0].weights, inputs.images
        queries, own_index = data, np.arange(len(data.splits.train))
        if query:
            dataset = with_absolute_paths(settings.dataset.updated(source=query, more_sources=[]))
            other, listed = every_image(call, DataSource(dataset))
            queries = other.images(listed, weights.preprocessing)
            print_notes([*queries.notes, overview(queries, source_name(dataset))])
            own_index = find_in(data, queries)
        others = len(data.splits.train) - int((own_index >= 0).all())
        if not others:
            raise UserError("the data has only one image, so it has no neighbours. Give more.")
        if others < (top_k := settings.top_k):
            notice(f"top_k is {top_k}, but each image has only {others:,} neighbours")
        sets = [data, queries] if query else [data]
        stores = [EncoderFeatures(weights, each, world, settings.dataset) for each in sets]
        features = [store.embed(store.images.splits.train) for store in stores]

        def write() -> None:
            pairs = nearest_pairs(features[-1], features[0], own_index, top_k, world.device)
            names, neighbours = (each.names(each.splits.train) for each in (queries, data))
            rows = ((names[i], neighbours[j], float(cosine)) for i, j, cosine in pairs)
            write_csv(out, ["path", "neighbour", "similarity"], rows)

        world.on_rank_zero(write)
    say(f"Wrote the neighbours of {len(own_index):,} images to {out}, the most similar first")


if __name__ == "__main__":
    sys.exit(main())
