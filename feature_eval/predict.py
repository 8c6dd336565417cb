"""Label new images with the classifier that a probe, a fine-tune or a fit saved."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from feature_eval.core.call import Call, run_call
from simclr.io.command import DATA_HELP, new_parser
from simclr.io.console import print_notes
from simclr.io.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.predict", __doc__)
    parser.add_argument(
        "--ckpt", required=True, metavar="DIR", help="the output of a probe, fine-tune or fit"
    )
    parser.add_argument("--data", required=True, metavar="SOURCE", help=DATA_HELP)
    parser.add_argument("--out", required=True, metavar="FILE.csv")
    return run_call(parser, _predict, argv)


def _predict(call: Call) -> None:
    import torch

    from feature_eval.core.claim import claim_output
    from feature_eval.core.classifier import Classifier
    from feature_eval.core.groups import note_other_level
    from feature_eval.core.inputs import choose_source, every_image
    from feature_eval.core.settings import PredictSettings
    from feature_eval.prediction.predictor import Predictor
    from simclr.features import inference_world
    from simclr.training import EncoderSource

    settings = call.settings(PredictSettings)
    if call.out is None:
        raise UserError("--out is empty. Give it the CSV file to write.")
    precision = "fp32" if settings.precision == "scored" else settings.precision
    with inference_world(settings.device, precision) as world, ExitStack() as stack:
        # `maps` and `explain` may name one folder, which is then claimed once.
        folders = {Path(x).expanduser().resolve() for x in (settings.maps, settings.explain) if x}
        pictures = {x: stack.enter_context(claim_output(x, world, files=[])) for x in folders}
        stack.enter_context(claim_output(call.out, world))

        classifier = Classifier.load(str(call.ckpts[0]), settings.dataset)
        head = classifier.head
        if settings.precision == "scored":
            world = replace(world, frozen_precision=classifier.precision_on(world.device))
        # An empty table, to refuse a top_k or all_scores that does not suit the task before work.
        head.task.columns(torch.empty(0, head.task.width), settings.top_k, settings.all_scores)
        note_other_level(head, settings.by_group)

        encoder = EncoderSource(head.name, classifier.weights, None)
        source, manifest = every_image(call, choose_source(call, settings.dataset, [encoder]))
        print_notes(manifest.notes)
        settings = settings.updated(dataset=source.settings)
        Predictor(classifier, manifest, settings, world, pictures).write(call.out)


if __name__ == "__main__":
    sys.exit(main())
