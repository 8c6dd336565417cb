"""What a report measures without labels: neighbours, outliers, and how well views are matched."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from feature_eval.core.eval_data import group_numbers, shared_groups
from feature_eval.core.features import EncoderFeatures, small_pixels
from feature_eval.core.inputs import Inputs
from feature_eval.core.pca import principal_axes
from feature_eval.core.tasks.metrics import PerSampleScores
from feature_eval.probing.baselines import Baseline
from feature_eval.reporting.verdict import Verdict, on_view_matching
from simclr.augment import PairedViews
from simclr.config.schema import ResolvedAugment
from simclr.data import ImageSet, in_batches, sample
from simclr.models import Encoder, inference_batch_size
from simclr.neighbours import nearest
from simclr.randomness import FIXED_VIEWS

_MAX_SURVEYED, _MAX_MATCHED, _MAX_MAPPED, _MIN_HELD_OUT = 20_000, 1000, 1500, 50  # images
_PCA_DIMENSIONS, _NEIGHBOURS = 128, 7


class Survey(NamedTuple):
    """A sample of the images of all splits, with the nearest neighbours of each."""

    rows: np.ndarray
    features: torch.Tensor
    similarities: np.ndarray  # [N, k] cosines
    neighbours: np.ndarray  # [N, k] rows
    isolation: np.ndarray  # [N] mean distances to the neighbours

    @classmethod
    def of(cls, store: EncoderFeatures) -> "Survey":
        splits = list(store.images.splits.named().values())
        fraction = min(1, _MAX_SURVEYED / sum(map(len, splits)))
        parts = [sample(rows, max(1, int(fraction * len(rows)))) for rows in splits]
        values, rows = store.locate(np.concatenate(parts))
        features = values[rows]
        features = features - features.mean(dim=0)
        features = features @ principal_axes(features, _PCA_DIMENSIONS)[0]
        similarities, found = map(np.asarray, nearest(features, [features], _NEIGHBOURS + 1))
        # Drop each image from its own neighbours. Among exact copies, it need not come first.
        order = np.argsort(found == np.arange(len(rows))[:, None], kind="stable")[:, :-1]
        similarities, found = (np.take_along_axis(x, order, 1) for x in (similarities, found))
        isolation = (features[found] - features[:, None]).norm(dim=2).mean(dim=1).numpy()
        return cls(rows, F.normalize(features), similarities, rows[found], isolation)

    def closest_pairs(self, count: int) -> list[tuple[int, int, float]]:
        """Returns the two rows and the similarity of each of the most similar pairs."""
        pairs: dict[tuple[int, int], float] = {}
        for index in np.argsort(-self.similarities[:, 0], kind="stable")[: 2 * count]:
            first, second = sorted((int(self.rows[index]), int(self.neighbours[index, 0])))
            pairs[first, second] = float(self.similarities[index, 0])
        return [(*pair, similarity) for pair, similarity in pairs.items()][:count]

    def outliers(self, count: int) -> list[int]:
        return self.rows[np.argsort(-self.isolation, kind="stable")[:count]].tolist()

    def tsne(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns a sample of the rows, and their t-SNE coordinates."""
        from sklearn.manifold import TSNE

        chosen = sample(np.arange(len(self.rows)), _MAX_MAPPED)
        perplexity = min(30, max(1, (len(chosen) - 1) / 3))
        layout = TSNE(perplexity=perplexity, init="random", max_iter=500, random_state=0)
        return self.rows[chosen], layout.fit_transform(self.features[chosen].numpy())


def all_rows(images: ImageSet) -> np.ndarray:
    return np.sort(np.concatenate(list(images.splits.named().values())))


@torch.no_grad()
def judge_without_labels(
    inputs: Inputs,
    features: EncoderFeatures,
    baselines: Mapping[str, Baseline],
    device: torch.device,
    why: str,
) -> Verdict:
    """Judges an encoder by how often a view's nearest neighbour is the other view of its image."""
    images, preprocessing, held_out = inputs.images, inputs.images.preprocessing, _held_out(inputs)
    is_held_out = len(held_out) >= _MIN_HELD_OUT
    rows = sample(held_out if is_held_out else all_rows(images), _MAX_MATCHED)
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
    return on_view_matching(scores.pop("own"), scores, is_held_out, why)


def _held_out(inputs: Inputs) -> np.ndarray:
    """Returns the rows that the run is known not to have trained on."""
    images, source, run = inputs.images, inputs.source, inputs.encoders[0].run
    if not (source.is_own and run):
        return images.splits.train[:0]
    names = {*(run.recorded("validation") or ()), *(source.recorded_splits.recorded_test or ())}
    rows = np.flatnonzero([name in names for name in images.manifest.names])
    given_test = np.setdiff1d(images.splits.test, images.splits.made_test)
    return np.intersect1d(np.union1d(rows, given_test), all_rows(images))
