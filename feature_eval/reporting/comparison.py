"""Probes an encoder with ever more labels, alone and beside a frozen public one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from feature_eval.core.eval_data import EvalData
from feature_eval.core.features import EncoderFeatures
from feature_eval.core.inputs import Inputs
from feature_eval.core.result import Result
from feature_eval.core.settings import USUAL_PUBLIC, LinearSettings
from feature_eval.probing.baselines import Baseline, starting_weights
from feature_eval.probing.protocol import Probe, run_probe
from simclr.config.dataset import DatasetSettings
from simclr.engine.distributed import World
from simclr.io.errors import UserError
from simclr.models.loading import adjusted, read_weights
from simclr.models.weights import Weights

_LABELS_A_CLASS, _FRACTIONS = (1, 5, 25, 100), (0.01, 0.1)
_FEWEST_LABELS, _MOST_LABELS = 10, 2500  # at a point of a curve before the last
_MOST_IMAGES = {"cpu": (2000, 600), "other": (20_000, 10_000)}  # to train and to test on


class Compared(NamedTuple):
    """One encoder of a comparison."""

    name: str  # as it stands in a sentence
    weights: Weights
    curve: list[Result]


def label_curve(
    features: EncoderFeatures,
    data: EvalData,
    settings: LinearSettings,
    world: World,
    baselines: Mapping[str, Baseline] | None = None,
) -> list[Probe]:
    """Probes with ever more labels, and last with all."""
    whole = run_probe(features, data, settings, world, baselines)
    budgets = (settings.updated(**budget) for budget in _budgets(data))
    return [*(run_probe(features, data, x, world, baselines) for x in budgets), whole]


def _budgets(data: EvalData) -> list[dict[str, Any]]:
    labels, classes = len(data.train), len(data.task.classes)
    most = min(_MOST_LABELS, labels / 2)
    if classes:
        return [{"labels_per_class": count} for count in _LABELS_A_CLASS if count * classes <= most]
    return [{"label_fraction": x} for x in _FRACTIONS if _FEWEST_LABELS <= x * labels <= most]


def open_public(choice: str, inputs: Inputs) -> Weights:
    """The encoder to compare with. For a run that adapted a public one, `auto` is that one."""
    own = inputs.encoders[0].weights
    if choice == "auto" and own.start and own.preprocessing.resize_like:
        return starting_weights(own) or own.at_start()
    public = adjusted(read_weights(USUAL_PUBLIC if choice == "auto" else choice), DatasetSettings())
    bands, its_bands = own.architecture.bands, public.architecture.bands
    if bands != its_bands and {bands, its_bands} != {1, 3}:
        raise UserError(f"{public.origin} takes {its_bands} bands, and these images have {bands}.")
    if public.is_public:
        public = replace(public, preprocessing=public.preprocessing.reading_as(own.preprocessing))
    return inputs.source.measured(public, inputs.images.manifest)


def compare(
    features: EncoderFeatures,
    public: Weights,
    data: EvalData,
    settings: LinearSettings,
    world: World,
) -> list[Compared]:
    """The public encoder, this one and the two joined, on the same images."""
    own = features.weights
    data = data.without_fitted(public.history).for_encoder(own.history | public.history)
    train, test = _MOST_IMAGES.get(world.device.type, _MOST_IMAGES["other"])
    data = replace(
        data,
        train=data.at_most(data.train, train),
        valid=data.at_most(data.valid, test // 2),
        test=data.at_most(data.test, test),
    )

    def features_of(weights: Weights) -> EncoderFeatures:
        return EncoderFeatures(weights, features.images, world, settings.dataset)

    stores = {
        f"the frozen {public.origin}": features_of(public),
        "this encoder": features,
        "the two joined": features_of(Weights.joined([own, public])),
    }
    return [
        Compared(name, store.weights, [x.result for x in label_curve(store, data, settings, world)])
        for name, store in stores.items()
    ]
