"""Judges an encoder by linear probes with more and more labels, and against a public encoder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData
from feature_eval.core.features import EncoderFeatures
from feature_eval.core.inputs import Inputs
from feature_eval.core.output import baseline_name
from feature_eval.core.result import MAJORITY, name_with_size
from feature_eval.core.settings import DEFAULT_PUBLIC, LinearSettings, ReportSettings
from feature_eval.probing.baselines import Baseline, starting_weights
from feature_eval.probing.protocol import Probe, run_probe
from feature_eval.reporting import sections, verdict
from simclr.config.dataset import DatasetSettings
from simclr.engine import World
from simclr.io.console import print_notes
from simclr.io.errors import UserError
from simclr.models import Weights, adjusted, is_hub_name, read_weights

# The points of a curve before the last one, which uses all labels. Regression uses the fractions.
_LABELS_PER_CLASS, _LABEL_FRACTIONS = (1, 5, 25, 100), (0.01, 0.1)
_MIN_LABELS, _MAX_LABELS = 10, 2500


def judge_with_labels(
    inputs: Inputs,
    data: EvalData,
    features: EncoderFeatures,
    baselines: Mapping[str, Baseline],
    settings: ReportSettings,
    world: World,
) -> tuple[verdict.Verdict, sections.Variables]:
    """Returns the verdict, and the template's variables for the sections that need labels."""
    data = data.with_notes(data.known_label_notes())
    linear = LinearSettings(**{key: value for key, value in settings if key != "public"})
    probes, choice = _label_curve(features, data, linear, world, baselines), settings.public
    curve, head = [each.result for each in probes], probes[-1].head
    assert head
    name, advice, public = name_with_size("your encoder", features.weights), "", None
    curves = {name: curve}
    for key, baseline in curve[0].baselines.items():
        if key != MAJORITY:
            curves[baseline_name(key, baseline)] = [result.baselines[key] for result in curve]
    if choice.lower() != "none" and not (choice == "auto" and features.weights.is_public):
        try:
            advice, public = _compare(choice, inputs, data, features, linear, world)
        except UserError as error:
            if choice != "auto" and not is_hub_name(choice):
                raise UserError(f"public: {error}") from error
            advice = f"This report could not compare with a public encoder: {error}"
    variables = sections.errors(inputs.images, data, curve[-1], Classifier(features.weights, head))
    variables |= {"by_labels": sections.scores_by_labels(curves), "public": public}
    return verdict.on_pretraining(curve, name)._replace(advice=advice), variables


def _label_curve(
    features: EncoderFeatures,
    data: EvalData,
    settings: LinearSettings,
    world: World,
    baselines: Mapping[str, Baseline] | None = None,
) -> list[Probe]:
    """Returns probes with an increasing number of labels. The last one has them all."""
    labels, classes = len(data.train), len(data.task.classes)
    most = min(_MAX_LABELS, labels / 2)
    budgets: list[dict[str, Any]] = (
        [{"labels_per_class": x} for x in _LABELS_PER_CLASS if x * classes <= most]
        if classes
        else [{"label_fraction": x} for x in _LABEL_FRACTIONS if _MIN_LABELS <= x * labels <= most]
    )
    full = run_probe(features, data, settings, world, baselines)  # embeds all images in one pass
    fewer = [run_probe(features, data, settings.updated(**x), world, baselines) for x in budgets]
    return [*fewer, full]


def _open_public(choice: str, inputs: Inputs) -> Weights:
    """Opens the encoder to compare with. For a run that adapted a public one, `auto` is that."""
    own = inputs.encoders[0].weights
    if choice == "auto" and own.start and own.kind.has_public_base:
        return starting_weights(own) or own.at_start()
    public = adjusted(
        read_weights(DEFAULT_PUBLIC if choice == "auto" else choice), DatasetSettings()
    )
    print_notes(public.notes)
    ours, theirs = own.architecture.bands, public.architecture.bands
    if ours != theirs and {ours, theirs} != {1, 3}:
        raise UserError(f"{public.origin} takes {theirs} channels, but these images have {ours}.")
    if public.is_public:
        public = replace(
            public, preprocessing=public.preprocessing.with_value_scaling_of(own.preprocessing)
        )
    return inputs.source.measured(public, inputs.images.manifest)


def _compare(
    choice: str,
    inputs: Inputs,
    first: EvalData,
    features: EncoderFeatures,
    settings: LinearSettings,
    world: World,
) -> tuple[str, sections.Variables]:
    """Probes both encoders and their join on one sample. Returns advice, and a chart and table."""
    own, public = features.weights, _open_public(choice, inputs)
    seen, task = own.history | public.history, type(first.task)
    data = EvalData.open(inputs, task, purpose="evaluate", exclude=public.history, judged=seen)
    print_notes(note for note in data.notes if note not in first.notes)
    max_train, max_test = (2000, 600) if world.device.type == "cpu" else (20_000, 10_000)
    data = replace(
        data,
        train=data.at_most(data.train, max_train),
        valid=data.at_most(data.valid, max_test // 2),
        test=data.at_most(data.test, max_test),
    )
    encoders = {  # the simplest first, which is the one advised in a tie
        f"the frozen {public.origin}": public,
        "your encoder": own,
        "the joined encoder": Weights.joined([own, public]),
    }
    curves = {}
    for name, weights in encoders.items():
        store = features
        if weights is not own:
            store = EncoderFeatures(weights, features.images, world, settings.dataset)
        curves[name] = [probe.result for probe in _label_curve(store, data, settings, world)]
    own_first = sorted(encoders, key=lambda name: encoders[name] is not own)
    shown = {name_with_size(name, encoders[name]): curves[name] for name in own_first}
    return verdict.advice(curves), sections.scores_by_labels(shown)
