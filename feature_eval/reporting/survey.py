"""What a report measures without labels: neighbours, outliers, and the matching of views."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.eval_data import group_numbers, shared_groups
from feature_eval.core.features import EncoderFeatures, small_pixels
from feature_eval.core.pca import principal_axes
from feature_eval.core.tasks.intervals import PerSampleScores
from feature_eval.probing.baselines import Baseline
from simclr.augment.views import ViewMaker
from simclr.config.schema import ResolvedAugment
from simclr.data.image_set import ImageSet, in_batches, sample
from simclr.models.encoder import Encoder, batch_for
from simclr.neighbours import nearest
from simclr.randomness import FIXED_VIEWS

_SURVEYED, _SURVEY_AXES, _NEIGHBOURS = 20_000, 128, 7
_MATCHED, _MAPPED = 1000, 1500


@dataclass
class Survey:
    """A sample of all images, with each one's nearest others."""

    rows: np.ndarray
    features: Tensor
    similarities: np.ndarray  # [N, k]
    neighbours: np.ndarray  # [N, k] as rows
    isolation: np.ndarray  # the mean distance to them

    @classmethod
    def of(cls, store: EncoderFeatures) -> "Survey":
        splits = list(store.images.splits.named().values())
        share = min(1, _SURVEYED / sum(map(len, splits)))
        parts = [sample(rows, max(1, int(share * len(rows)))) for rows in splits]
        values, rows = store.locate(np.concatenate(parts))
        features = values[rows]
        features = features - features.mean(dim=0)
        features = features @ principal_axes(features, _SURVEY_AXES)[0]
        similarities, places = map(np.asarray, nearest(features, [features], _NEIGHBOURS + 1))
        # An image is not always first among its own copies, so it is moved to the end.
        order = np.argsort(places == np.arange(len(rows))[:, None], kind="stable")[:, :-1]
        similarities, places = (np.take_along_axis(x, order, 1) for x in (similarities, places))
        isolation = (features[places] - features[:, None]).norm(dim=2).mean(dim=1).numpy()
        return cls(rows, F.normalize(features), similarities, rows[places], isolation)

    def closest_pairs(self, count: int) -> list[tuple[int, int, float]]:
        pairs: dict[tuple[int, int], float] = {}
        for at in np.argsort(-self.similarities[:, 0], kind="stable")[: 2 * count]:
            first, second = sorted((int(self.rows[at]), int(self.neighbours[at, 0])))
            pairs[first, second] = float(self.similarities[at, 0])
        return [(*pair, similarity) for pair, similarity in pairs.items()][:count]

    def loneliest(self, count: int) -> np.ndarray:
        return self.rows[np.argsort(-self.isolation, kind="stable")[:count]]

    def map(self) -> tuple[np.ndarray, np.ndarray]:
        """Some rows, and where t-SNE puts them."""
        from sklearn.manifold import TSNE

        chosen = sample(np.arange(len(self.rows)), _MAPPED)
        perplexity = min(30, max(1, (len(chosen) - 1) / 3))
        layout = TSNE(perplexity=perplexity, init="random", max_iter=500, random_state=0)
        return self.rows[chosen], layout.fit_transform(self.features[chosen].numpy())


@torch.no_grad()
def view_matching(
    encoders: Mapping[str, Baseline], images: ImageSet, rows: np.ndarray, device: torch.device
) -> dict[str, PerSampleScores]:
    """How often one altered copy of an image is nearest to the other, in percent.

    The alterations are fixed, so that a run with easy views gets no easy test.
    """
    rows, preprocessing = sample(rows, _MATCHED), images.preprocessing
    views = ViewMaker(
        ResolvedAugment(view_scale=1, crop_scale=(0.3, 1.0), blur_probability=0), 0.5, preprocessing
    )
    embedders = {
        name: Encoder(store.weights).to(device)
        if isinstance(store, EncoderFeatures)
        else small_pixels
        for name, store in encoders.items()
    }
    parts: dict[str, list[Tensor]] = {name: [] for name in embedders}
    batches = in_batches(rows, max(1, batch_for(preprocessing.input_shape, device) // 2))
    for number, pixels in enumerate(images.load(batches, device)):
        made = views(pixels, (0, FIXED_VIEWS, number))
        for name, embed in embedders.items():
            parts[name].append(embed(made).cpu())
    scores, groups = {}, shared_groups(group_numbers(images.manifest.groups), rows)
    for name, pieces in parts.items():
        features = torch.cat(pieces)
        features = features - features.mean(dim=0)
        found = nearest(features[0::2], [features[1::2]], 1)[1][:, 0]
        scores[name] = PerSampleScores(
            rows, 100.0 * (found == torch.arange(len(rows))).numpy()[None], groups
        )
    return scores
