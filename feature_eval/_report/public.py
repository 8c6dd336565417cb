"""Holds an encoder against a frozen public one, and against the two joined."""

from dataclasses import dataclass, replace

from feature_eval._probing.protocol import Outcome
from feature_eval._probing.subject import Subject
from feature_eval._report.findings import probe_by_labels
from feature_eval._shared.fairness import without_fitted
from feature_eval._shared.settings import LinearSettings
from simclr._config.dataset import DatasetSettings
from simclr._errors import UserError
from simclr._inputs import DataSource
from simclr._models.loading import adjusted, read_weights
from simclr._models.weights import Weights

USUAL = "hf:facebook/dinov2-small"
_MOST_IMAGES = {"cpu": (2000, 1000), "other": (20_000, 10_000)}  # to train and to test on


@dataclass(frozen=True)
class Contender:
    name: str  # as it stands in a sentence
    weights: Weights
    curve: list[Outcome]


def open_public(choice: str, subject: Subject, source: DataSource) -> Weights:
    """With `auto`, a run that adapted a public encoder is held against that one."""
    own, device = subject.weights, subject.world.device
    if choice == "auto" and own.start and own.preprocessing.resize_like:
        return own.at_start()
    public = adjusted(read_weights(USUAL if choice == "auto" else choice), DatasetSettings())
    bands, its_bands = own.architecture.bands, public.architecture.bands
    if bands != its_bands and {bands, its_bands} != {1, 3}:
        raise UserError(f"{public.origin} takes {its_bands} bands, and these images have {bands}.")
    if public.is_public:
        public = replace(public, preprocessing=public.preprocessing.reading_as(own.preprocessing))
    unsized = replace(source, settings=source.settings.updated(input_shape="auto"))
    return unsized.sized(public, subject.images.catalog, device)


def compare(subject: Subject, public: Weights, settings: LinearSettings) -> list[Contender]:
    """The simplest comes first."""
    own = subject.weights
    labels = without_fitted(subject.labels, public.history.fitted_on, is_fitting=False)
    if not (own.start and public.digest() == own.at_start().digest()):  # whose features are at hand
        train, test = _MOST_IMAGES.get(subject.world.device.type, _MOST_IMAGES["other"])
        labels = replace(
            labels,
            train=labels.at_most(labels.train, train, 0),
            valid=labels.at_most(labels.valid, test // 2, 0),
            test=labels.at_most(labels.test, test, 0),
        )
    named = {
        f"the frozen {public.origin}": public,
        "this encoder": own,
        "the two joined": Weights.joined([own, public]),
    }
    return [
        Contender(
            name, each, probe_by_labels(replace(subject, weights=each, labels=labels), settings, {})
        )
        for name, each in named.items()
    ]
