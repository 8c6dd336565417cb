"""Write one HTML page that shows whether pretraining helped, and what the encoder has learnt."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from feature_eval.core.call import Call, encoder_parser, run_call
from simclr.io.console import say
from simclr.io.errors import UserError

_MIN_IMAGES = 4


def main(argv: Sequence[str] | None = None) -> int:
    parser = encoder_parser("report", __doc__, "a run folder")
    parser.add_argument("--out", metavar="FILE.html", help="default: eval/report.html in the run")
    return run_call(parser, _report, argv)


def _report(call: Call) -> None:
    from feature_eval.core.claim import claim_output
    from feature_eval.core.inputs import labels_for, open_inputs, open_with_source
    from feature_eval.core.settings import ReportSettings
    from feature_eval.core.tasks import TASKS
    from feature_eval.reporting import sections
    from feature_eval.reporting.comparison import judge
    from feature_eval.reporting.pages import write_page
    from simclr.engine import job_size
    from simclr.features import EncoderFeatures, inference_world

    settings = call.settings(ReportSettings)
    if job_size() > 1:
        raise UserError("the report runs in one process. Start it with python, not torchrun.")
    with claim_output(call.out) as output:
        encoder, source = open_with_source(call, settings.dataset)
        out = output.or_default(encoder.default_out("report.html"))
        source = replace(source, keeps_own_size=True)
        task, read_labels = TASKS[settings.task], labels_for(settings.task, source.settings)
        with inference_world(settings.device, settings.precision) as world:
            inputs = open_inputs([encoder], source, read_labels, world.device)
            (encoder,), images = inputs.encoders, inputs.images
            if len(sections.all_rows(images)) < _MIN_IMAGES:
                raise UserError(
                    f"a report needs at least {_MIN_IMAGES} images. Give more as --data."
                )
            features = EncoderFeatures(encoder.weights, images, world, settings.dataset)
            verdict, variables = judge(inputs, features, settings)
            survey = sections.Survey(features)
        variables |= sections.training(encoder, images)
        variables |= sections.feature_space(images, survey, task)
        title = f"SimCLR report: {encoder.name}"
        write_page(out, "encoder.html", title=title, verdict=verdict, **variables)
    say(f"{verdict.title} {verdict.sentences[0]}")
    if verdict.advice:
        say(verdict.advice)
    say(f"Report: {out}")


if __name__ == "__main__":
    sys.exit(main())
