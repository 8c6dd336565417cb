"""The command `report`: one page on whether pretraining helped, and on what the encoder sees."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feature_eval.core.call import Call
from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData
from feature_eval.core.features import EncoderFeatures, inference_world
from feature_eval.core.inputs import Inputs, choose_source, labels_for, open_encoder, open_inputs
from feature_eval.core.result import name_with_size
from feature_eval.core.settings import LinearSettings, ReportSettings
from feature_eval.core.tasks import TASKS
from feature_eval.probing.baselines import Baseline, baseline_features
from feature_eval.reporting import acting, sections, verdict
from feature_eval.reporting.comparison import Compared, compare, label_curve, open_public
from feature_eval.reporting.markup import Html, page, tag
from feature_eval.reporting.survey import Survey, view_matching
from simclr.engine.devices import job_size
from simclr.engine.distributed import World
from simclr.io.console import say
from simclr.io.errors import UserError
from simclr.io.files import refuse_existing, unused_path, write_text
from simclr.models.architecture import is_hub_name

_FEWEST_IMAGES, _FEWEST_HELD_OUT = 4, 50


class _Findings(NamedTuple):
    verdict: verdict.Verdict
    label_curve: Html = sections.NOTHING
    mistakes: Html = sections.NOTHING


def report(call: Call) -> None:
    settings = call.settings(ReportSettings)
    if job_size() > 1:
        raise UserError("the report is made by one process. Run it with python, not torchrun.")
    if call.out:
        refuse_existing(call.out)
    encoder = open_encoder(call, call.ckpts[0], settings.dataset)
    source, task = choose_source(call, settings.dataset, [encoder]), TASKS[settings.task]
    source = replace(source, keeps_own_size=True)
    with inference_world(settings.device, settings.precision) as world:
        inputs = open_inputs(
            [encoder], source, labels_for(settings.task, source.settings), world.device
        )
        (encoder,), images = inputs.encoders, inputs.images
        if len(rows := _all_rows(inputs)) < _FEWEST_IMAGES:
            raise UserError(
                f"a report needs at least {_FEWEST_IMAGES} images. Give more as --data."
            )
        features = EncoderFeatures(encoder.weights, images, world, settings.dataset)
        # With starting weights, a gain over random ones would be theirs, and not this run's.
        baselines = baseline_features(
            encoder.weights, images, world, settings.dataset, is_start_enough=True
        )
        try:
            data = EvalData.open(inputs, task).noting_known_labels()
        except UserError as why:
            findings = _without_labels(inputs, features, baselines, world, str(why))
        else:
            findings = _with_labels(inputs, data, features, baselines, settings, world)
        survey = Survey.of(features)

    found, title = findings.verdict, f"SimCLR report: {encoder.name}"
    if encoder.weights.settings.get("fine_tune_from") and "start" not in baselines:
        found = verdict.without_its_start(found)
    text = page(
        title,
        tag("h1", title),
        sections.verdict(found),
        findings.label_curve,
        sections.curves(encoder),
        sections.views(encoder, images, rows),
        sections.neighbours(images, survey, task),
        sections.image_map(images, survey),
        findings.mistakes,
        sections.oddities(images, survey),
        sections.settings(encoder, images),
    )
    out = call.out or unused_path(encoder.default_out("report.html"))
    write_text(out, text)
    say(f"{found.title} {found.sentences[0]}")
    if found.advice:
        say(found.advice)
    say(f"Report: {out}")


def _with_labels(
    inputs: Inputs,
    data: EvalData,
    features: EncoderFeatures,
    baselines: dict[str, Baseline],
    settings: ReportSettings,
    world: World,
) -> _Findings:
    probing = LinearSettings(**{key: value for key, value in settings if key != "public"})
    probes = label_curve(features, data, probing, world, baselines)
    curve, head, targets = [x.result for x in probes], probes[-1].head, data.targets[data.test]
    assert head
    choice, compared, advice = settings.public, list[Compared](), ""
    if choice.lower() != "none" and not (choice == "auto" and features.weights.is_public):
        try:
            compared = compare(features, open_public(choice, inputs), data, probing, world)
            advice = verdict.advice({each.name: each.curve for each in compared})
        except UserError as error:
            if choice != "auto" and not is_hub_name(choice):
                raise UserError(f"public: {error}") from error
            advice = f"This report could not compare with a public encoder: {error}"
    return _Findings(
        verdict.on_pretraining(curve, name_with_size("this encoder", features.weights))._replace(
            advice=advice
        ),
        sections.label_curve(curve, compared, features.weights),
        Html(
            acting.recall(curve[-1], targets)
            + acting.review(curve[-1], targets)
            + sections.mistakes(inputs.images, data, curve[-1], Classifier(features.weights, head))
        ),
    )


def _without_labels(
    inputs: Inputs,
    features: EncoderFeatures,
    baselines: dict[str, Baseline],
    world: World,
    why: str,
) -> _Findings:
    held_out = _held_out(inputs)
    is_enough = len(held_out) >= _FEWEST_HELD_OUT
    rows = held_out if is_enough else _all_rows(inputs)
    scores = view_matching({"own": features, **baselines}, inputs.images, rows, world.device)
    return _Findings(verdict.without_labels(scores.pop("own"), scores, is_enough, why))


def _all_rows(inputs: Inputs) -> np.ndarray:
    return np.sort(np.concatenate(list(inputs.images.splits.named().values())))


def _held_out(inputs: Inputs) -> np.ndarray:
    """The images that the run is known not to have trained on."""
    images, source, run = inputs.images, inputs.source, inputs.encoders[0].run
    if not (source.is_own and run):
        return images.splits.train[:0]
    names = {*(run.recorded("validation") or ()), *(source.recorded_splits.recorded_test or ())}
    rows = np.flatnonzero([name in names for name in images.manifest.names])
    given_test = np.setdiff1d(images.splits.test, images.splits.made_test)
    return np.intersect1d(np.union1d(rows, given_test), _all_rows(inputs))
