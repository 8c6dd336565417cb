"""Write one HTML page that shows whether pretraining helped, and what the encoder has learnt."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from feature_eval.core.call import RUN_DATA_HELP, Call
from simclr.io.command import new_parser, run_command
from simclr.io.console import print_notes, say
from simclr.io.errors import UserError

_MIN_IMAGES = 4


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.report", __doc__)
    parser.add_argument("--ckpt", required=True, metavar="RUN", help="a run folder")
    parser.add_argument("--data", metavar="SOURCE", help=RUN_DATA_HELP)
    parser.add_argument("--out", metavar="FILE.html", help="default: eval/report.html in the run")
    return run_command(parser, lambda given: _report(Call.from_command_line(given)), argv)


def _report(call: Call) -> None:
    from feature_eval.core.eval_data import EvalData
    from feature_eval.core.features import EncoderFeatures, inference_world
    from feature_eval.core.inputs import choose_source, labels_for, open_encoder, open_inputs
    from feature_eval.core.settings import ReportSettings
    from feature_eval.core.tasks import TASKS
    from feature_eval.probing.baselines import baseline_features
    from feature_eval.reporting import sections
    from feature_eval.reporting.comparison import judge_with_labels
    from feature_eval.reporting.pages import write_page
    from feature_eval.reporting.survey import Survey, all_rows, judge_without_labels
    from feature_eval.reporting.verdict import without_initial_weights
    from simclr.engine import job_size
    from simclr.io.files import refuse_existing, unused_path

    settings = call.settings(ReportSettings)
    if job_size() > 1:
        raise UserError("the report runs in one process. Start it with python, not torchrun.")
    if call.out:
        refuse_existing(call.out)
    encoder = open_encoder(call, call.ckpts[0], settings.dataset)
    source = replace(choose_source(call, settings.dataset, [encoder]), keeps_own_size=True)
    task, read_labels = TASKS[settings.task], labels_for(settings.task, source.settings)
    with inference_world(settings.device, settings.precision) as world:
        inputs = open_inputs([encoder], source, read_labels, world.device)
        (encoder,), images = inputs.encoders, inputs.images
        if len(all_rows(images)) < _MIN_IMAGES:
            raise UserError(f"a report needs at least {_MIN_IMAGES} images. Give more as --data.")
        features = EncoderFeatures(encoder.weights, images, world, settings.dataset)
        # A run that began from pretrained weights is compared with those, not with random ones.
        baselines = baseline_features(
            encoder.weights, images, world, settings.dataset, is_start_enough=True
        )
        probes: sections.Variables = {}
        try:
            data = EvalData.open(inputs, task, purpose="evaluate")
        except UserError as why:
            verdict = judge_without_labels(inputs, features, baselines, world.device, str(why))
        else:
            print_notes(data.notes)
            verdict, probes = judge_with_labels(inputs, data, features, baselines, settings, world)
        survey = Survey.of(features)

    if encoder.weights.settings.get("fine_tune_from") and "start" not in baselines:
        verdict = without_initial_weights(verdict)
    out = call.out or unused_path(encoder.default_out("report.html"))
    write_page(
        out,
        "encoder.html",
        title=f"SimCLR report: {encoder.name}",
        verdict=verdict,
        **probes,
        **sections.training(encoder, images),
        **sections.feature_space(images, survey, task),
    )
    say(f"{verdict.title} {verdict.sentences[0]}")
    if verdict.advice:
        say(verdict.advice)
    say(f"Report: {out}")


if __name__ == "__main__":
    sys.exit(main())
