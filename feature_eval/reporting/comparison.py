"""Judges an encoder by linear probes with more and more labels, or else by matching views."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData, group_numbers, shared_groups
from feature_eval.core.inputs import Inputs
from feature_eval.core.output import baseline_name
from feature_eval.core.result import MAJORITY, Result, name_with_size
from feature_eval.core.settings import LinearSettings, ReportSettings
from feature_eval.core.tasks import TASKS
from feature_eval.core.tasks.metrics import PerSampleScores
from feature_eval.probing.baselines import Baseline, baseline_features, starting_weights
from feature_eval.probing.protocol import Probe, run_probe
from feature_eval.reporting import sections, verdict
from simclr.augment import PairedViews
from simclr.config.dataset import DatasetSettings
from simclr.config.schema import DEFAULT_PUBLIC, ResolvedAugment
from simclr.data import in_batches, sample
from simclr.features import EncoderFeatures, small_pixels
from simclr.io.console import print_notes, warn
from simclr.io.errors import UserError
from simclr.models import (
    Encoder,
    Weights,
    adjusted,
    inference_batch_size,
    read_weights,
)
from simclr.neighbours import nearest
from simclr.randomness import FIXED_VIEWS

# The points of a curve before the last one, which uses all labels. Regression uses the fractions.
_LABELS_PER_CLASS, _LABEL_FRACTIONS = (1, 5, 25, 100), (0.01, 0.1)
_MIN_LABELS, _MAX_LABELS = 10, 2500
_MAX_MATCHED, _MIN_HELD_OUT = 1000, 50  # images
Baselines = Mapping[str, Baseline]


def judge(
    inputs: Inputs, features: EncoderFeatures, settings: ReportSettings
) -> tuple[verdict.Verdict, sections.Variables]:
    """Returns the verdict, and the template's variables for the sections that need labels."""
    choice, other, public, failures = settings.public, None, None, []
    compared: dict[str, list[Result]] = {}
    if is_named := choice.lower() not in ("auto", "none"):
        try:  # first, so that a wrong name costs no time
            other = _open_public(choice, inputs)
        except UserError as error:
            raise UserError(f"public: {error}") from error
    # A run that began from pretrained weights is compared with those, not with random ones.
    weights, baselines = features.weights, baseline_features(features, is_start_enough=True)
    lacks_start = bool(weights.settings.get("fine_tune_from")) and "start" not in baselines
    try:
        data = EvalData.open(inputs, TASKS[settings.task], purpose="evaluate")
    except UserError as why:
        found = _match_views(inputs, features, baselines, str(why))
        return verdict.without_initial_weights(found) if lacks_start else found, {}
    print_notes(data.notes)
    data = data.with_notes(data.known_label_notes())
    linear = LinearSettings(**{key: value for key, value in settings if key != "public"})
    probes = _label_curve(features, data, linear, baselines)
    curve, head = [each.result for each in probes], probes[-1].head
    assert head
    name = name_with_size("your encoder", weights)
    curves = {name: curve}
    for key, baseline in curve[0].baselines.items():
        if key != MAJORITY:
            curves[baseline_name(key, baseline)] = [result.baselines[key] for result in curve]
    try:
        if choice.lower() == "auto" and not weights.is_public:
            other = _open_public("auto", inputs)
        if other:
            compared, public = _compare(other, inputs, data, features, linear)
    except UserError as error:
        if is_named:
            raise UserError(f"public: {error}") from error
        warn(failure := f"this report could not compare with a public encoder: {error}")
        failures.append(failure)
    variables = sections.errors(inputs.images, data, curve[-1], Classifier(weights, head))
    variables |= {"by_labels": sections.scores_by_labels(curves), "public": public}
    found = verdict.on_pretraining(curve, name)
    found = found._replace(caveats=[*failures, *found.caveats])
    found = verdict.without_initial_weights(found) if lacks_start else found
    if compared:
        (public_name, theirs), (_, ours), _ = compared.items()
        was_taught = bool(weights.settings.get("teacher"))
        found = verdict.behind_public(found, ours[-1], theirs[-1], public_name, was_taught)
        found = found._replace(advice=verdict.advice(compared))
    return found, variables


def _label_curve(
    features: EncoderFeatures, data: EvalData, settings: LinearSettings, baselines: Baselines
) -> list[Probe]:
    """Returns probes with an increasing number of labels. The last one has them all."""
    labels, classes = len(data.train), len(data.task.classes)
    most, world = min(_MAX_LABELS, labels / 2), features.world
    budgets: list[dict[str, Any]] = (
        [{"labels_per_class": x} for x in _LABELS_PER_CLASS if x * classes <= most]
        if classes
        else [{"label_fraction": x} for x in _LABEL_FRACTIONS if _MIN_LABELS <= x * labels <= most]
    )
    full = run_probe(features, data, settings, world, baselines)  # embeds all images in one pass
    fewer = [run_probe(features, data, settings.updated(**x), world, baselines) for x in budgets]
    return [*fewer, full]


def _open_public(name: str, inputs: Inputs) -> Weights:
    """Opens the encoder to compare with. `auto` is any that the run learnt from or adapted."""
    own = inputs.encoders[0].weights
    if name == "auto" and own.settings.get("teacher"):
        name = own.settings["teacher"]
    if name == "auto" and own.start and own.kind.has_public_base:
        return starting_weights(own) or own.at_start()
    public = adjusted(read_weights(DEFAULT_PUBLIC if name == "auto" else name), DatasetSettings())
    print_notes(public.notes)
    ours, theirs = own.architecture.bands, public.architecture.bands
    if ours != theirs and {ours, theirs} != {1, 3}:
        raise UserError(f"{public.origin} takes {theirs} channels, but these images have {ours}.")
    if public.is_public:
        scaled = public.preprocessing.with_value_scaling_of(own.preprocessing)
        public = replace(public, preprocessing=scaled)
    return inputs.source.measured(public, inputs.images.manifest)


def _compare(
    public: Weights, inputs: Inputs, first: EvalData, ours: EncoderFeatures, linear: LinearSettings
) -> tuple[dict[str, list[Result]], sections.Variables]:
    """Probes both encoders and their join on one sample. Returns their curves, and a chart."""
    own, world = ours.weights, ours.world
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
        store = ours
        if weights is not own:
            store = EncoderFeatures(weights, ours.images, world, linear.dataset)
        curves[name] = [probe.result for probe in _label_curve(store, data, linear, {})]
    own_first = sorted(encoders, key=lambda name: encoders[name] is not own)
    shown = {name_with_size(name, encoders[name]): curves[name] for name in own_first}
    return curves, sections.scores_by_labels(shown)


@torch.no_grad()
def _match_views(
    inputs: Inputs, features: EncoderFeatures, baselines: Baselines, why: str
) -> verdict.Verdict:
    """Judges an encoder by how often a view's nearest neighbour is the other view of its image."""
    images, preprocessing, held_out = inputs.images, inputs.images.preprocessing, _held_out(inputs)
    is_held_out, device = len(held_out) >= _MIN_HELD_OUT, features.world.device
    rows = sample(held_out if is_held_out else sections.all_rows(images), _MAX_MATCHED)
    # These are not the run's own augmentations, or a run with weak ones would get an easy test.
    augment = ResolvedAugment(view_scale=1, crop_scale=(0.3, 1.0), blur_probability=0)
    transform = PairedViews.from_settings(augment, 0.5, preprocessing)
    networks = {
        name: Encoder(x.weights).to(device) if isinstance(x, EncoderFeatures) else small_pixels
        for name, x in {"own": features, **baselines}.items()
    }
    outputs: dict[str, list[torch.Tensor]] = {name: [] for name in networks}
    batches = in_batches(rows, max(1, inference_batch_size(preprocessing.input_shape, device) // 2))
    for number, pixels in enumerate(images.load(batches, device)):
        views = transform.make(pixels, (0, FIXED_VIEWS, number))
        for name, network in networks.items():
            outputs[name].append(network(views).cpu())
    scores, groups = {}, shared_groups(group_numbers(images.manifest.groups), rows)
    for name, parts in outputs.items():
        centred = (whole := torch.cat(parts)) - whole.mean(dim=0)
        found = nearest(centred[0::2], [centred[1::2]], 1)[1][:, 0].numpy()
        scores[name] = PerSampleScores(rows, 100.0 * (found == np.arange(len(rows)))[None], groups)
    return verdict.on_view_matching(scores.pop("own"), scores, is_held_out, why)


def _held_out(inputs: Inputs) -> np.ndarray:
    """Returns the rows that the run is known not to have trained on."""
    images, source, run = inputs.images, inputs.source, inputs.encoders[0].run
    if not (source.is_own and run):
        return images.splits.train[:0]
    names = {*(run.recorded("validation") or ()), *(source.recorded_splits.recorded_test or ())}
    rows = np.flatnonzero([name in names for name in images.manifest.names])
    given_test = np.setdiff1d(images.splits.test, images.splits.made_test)
    return np.intersect1d(np.union1d(rows, given_test), sections.all_rows(images))
