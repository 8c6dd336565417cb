"""SimCLR that also learns from whatever else is at hand: a teacher, labels, or places.

    loss = NT-Xent between views
         + agreement with a teacher's cached features         TeacherTerm
         + cross-entropy on labels and on pseudo-labels       LabelTerm
         + NT-Xent between the places that the views share    DenseTerm
         + agreement with a teacher's cached patch features   PatchTerm

Shapes: N images, V views of each, D features, and K classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simclr.augment.parameters import OWN_PLACES, SHARED_PLACES
from simclr.engine.method import Batch, Measures
from simclr.loss import nt_xent
from simclr.method import SimCLR
from simclr.model import projection_head
from simclr.models.architecture import HeadShape
from simclr.models.feature_maps import FeatureMaps

_TEACHER_TEMPERATURE, _STUDENT_TEMPERATURE = 0.07, 0.1
_BANK_SIZE = 4096  # the most cached features that a view is compared with, besides its batch's
_DENSE_LEVELS, _MAX_DENSE_STRIDE = 2, 16  # coarser maps are left to the loss on pooled features
_DENSE_HEAD = HeadShape(out_dim=64, layers=2, width=256, norm=True)
_PATCH_LEVELS, _PATCH_HEAD_SCALE = 3, 0.03
_LOGIT_SCALE, _LABEL_SMOOTHING = 10, 0.1
_SHARPENING, _BALANCING, _SHARE_RATE, _PSEUDO_WEIGHT = 2, 0.75, 0.05, 0.5


class Encoded(NamedTuple):
    """What the encoder made of M views."""

    features: Tensor  # [M, D]
    maps: Sequence[Tensor] = ()  # each [M, C, h, w], if a term needs them
    places: Tensor | None = None  # [M, places, 4], see `places_in_views`


class Term(nn.Module, ABC):
    """A further term of the loss. Its `forward` is a head from an `Encoded` to [M, width]."""

    width: int
    maps: FeatureMaps | None = None  # reads the backbone's feature maps, if the term needs them

    @abstractmethod
    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The weighted term, for the outputs [N, V, width] of the whole batch."""

    @abstractmethod
    def measure(self, outputs: Tensor, batch: Batch) -> Measures:
        """The values to log."""


class GuidedSimCLR(SimCLR):
    """SimCLR with further terms. They are left out of validation, whose images have no targets."""

    def __init__(self, network: nn.Module, settings: Any, terms: Mapping[str, Term]) -> None:
        super().__init__(network, settings)
        self.terms: Any = nn.ModuleDict(terms)
        self._terms = list(terms.values())
        self._maps = next((term.maps for term in self._terms if term.maps), None)

    def forward(self, *views: Any) -> Tensor:
        """Gives each view's projection, followed by the outputs of each term."""
        if not self.training:
            return super().forward(views[0])
        x, *places = (each.flatten(0, 1) for each in views)  # [N * V, ...]
        if self._maps:
            encoded = Encoded(*self._maps.beside(self.network.features, x), *places)
        else:
            encoded = Encoded(self.network.features(x))
        outputs = [self.network.head(encoded.features), *(term(encoded) for term in self._terms)]
        return torch.cat(outputs, dim=1).unflatten(0, views[0].shape[:2])

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        z, parts = self._split(outputs)
        losses = [term.loss(its_outputs, batch) for term, its_outputs in parts]
        if z.shape[1] > 1:  # a single view has no positive
            losses.append(super().loss(z, batch))
        return torch.stack(losses).sum()

    def measure(self, outputs: Tensor, batch: Batch) -> Measures:
        z, parts = self._split(outputs)
        values = {k: v for term, its in parts for k, v in term.measure(its, batch).items()}
        if z.shape[1] > 1:
            values |= {"contrastive_loss": super().loss(z, batch), **super().measure(z, batch)}
        return values

    def _split(self, outputs: Tensor) -> tuple[Tensor, list[tuple[Term, Tensor]]]:
        terms = self._terms if self.training else []
        widths = [term.width for term in terms]
        z, *parts = outputs.split([outputs.shape[2] - sum(widths), *widths], dim=2)
        return z, list(zip(terms, parts, strict=True))


class Targets(nn.Module):
    """A teacher's values for some rows of a data set. They are not saved in checkpoints."""

    values: Tensor
    places: Tensor

    def __init__(self, rows: Tensor, values: Tensor, row_count: int) -> None:
        super().__init__()
        places = torch.full((row_count,), -1).index_put_((rows,), torch.arange(len(rows)))
        self.register_buffer("values", values, persistent=False)
        self.register_buffer("places", places, persistent=False)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Gives a row of values for each image of the batch, and whether the teacher saw it."""
        places = self.places[batch.rows]
        return self.values[places], places >= 0


def mean_where(values: Tensor, counts: Tensor) -> Tensor:
    """The mean of values [N, V] over the images that count. It is 0 if none does."""
    return (values.mean(dim=1) * counts).sum() / counts.sum().clamp(min=1)


class TeacherTerm(Term):
    """Each view must be similar to the same images as the teacher finds its whole image to be.

    A linear layer maps the view into the teacher's space. Its similarities to the cached features
    then take cross-entropy against the teacher's own similarities.
    """

    def __init__(self, features: int, targets: Targets, weight: float) -> None:
        """The `targets` are centred unit vectors, in a random order."""
        super().__init__()
        self.targets, self.weight, self.width = targets, weight, targets.values.shape[1]
        self.head = nn.Sequential(_centring(features), nn.Linear(features, self.width))

    def forward(self, encoded: Encoded) -> Tensor:
        return self.head(encoded.features)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        theirs, is_taught = self.targets(batch)  # [N, width]
        bank = self.targets.values
        if len(bank) > _BANK_SIZE:
            bank = torch.cat([theirs, bank[:_BANK_SIZE]])
        wanted = (theirs @ bank.T / _TEACHER_TEMPERATURE).softmax(dim=1)
        found = (F.normalize(outputs, dim=2) @ bank.T / _STUDENT_TEMPERATURE).log_softmax(dim=2)
        return self.weight * mean_where(-(found * wanted[:, None]).sum(dim=2), is_taught)

    def measure(self, outputs: Tensor, batch: Batch) -> Measures:
        theirs, is_taught = self.targets(batch)
        similarities = F.cosine_similarity(outputs, theirs[:, None], dim=2)
        return {"teacher_similarity": mean_where(similarities, is_taught)}


class LabelTerm(Term):
    """Cross-entropy on the labels, and on pseudo-labels for the images that have none."""

    def __init__(
        self, features: int, classes: int, weight: float, prior: Targets | None = None
    ) -> None:
        """The `prior` has a teacher's log-probabilities, from which the pseudo-labels start."""
        super().__init__()
        self.weight, self.width, self.prior = weight, classes, prior
        self.centring, self.classes = _centring(features), nn.Linear(features, classes, bias=False)
        self.pseudo_labels = PseudoLabels(classes)

    def forward(self, encoded: Encoded) -> Tensor:
        directions = F.normalize(self.centring(encoded.features))
        return _LOGIT_SCALE * F.linear(directions, F.normalize(self.classes.weight))

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        is_labelled = batch.labels >= 0
        one_hot = batch.labels[:, None] == torch.arange(self.width, device=logits.device)
        smoothed = (1 - _LABEL_SMOOTHING) * one_hot + _LABEL_SMOOTHING / self.width
        # The network's early predictions are little more than noise.
        trust, votes = logits.new_full((len(logits), 1), min(1, 2 * batch.progress)), logits
        if self.prior:
            theirs, is_taught = self.prior(batch)
            joined = trust[:, None] * logits + theirs[:, None] / _SHARPENING
            votes = torch.where(is_taught[:, None, None], joined, logits)
            trust = trust.masked_fill(is_taught[:, None], 1)
        pseudo_labels = self.pseudo_labels(votes, ~is_labelled)
        targets = torch.where(is_labelled[:, None], smoothed, pseudo_labels)
        losses = -(logits.log_softmax(dim=2) * targets[:, None]).sum(dim=2)  # [N, V]
        pseudo_loss = _PSEUDO_WEIGHT * mean_where(trust * losses, ~is_labelled)
        return self.weight * (mean_where(losses, is_labelled) + pseudo_loss)

    def measure(self, logits: Tensor, batch: Batch) -> Measures:
        is_right = logits.argmax(dim=2) == batch.labels[:, None]
        confidence = logits.softmax(dim=2).amax(dim=2)
        return {
            "label_top1": 100 * mean_where(is_right.float(), batch.labels >= 0),
            "pseudo_label_confidence": mean_where(confidence, batch.labels < 0),
        }


class PseudoLabels(nn.Module):
    """Soft targets [N, K]: the sharpened consensus of each image's views.

    Dividing by a class's share of the predictions would force the classes to be equal, and not
    dividing would let one class take every image. Dividing by a root of that share does neither.
    The shares are a running average, since one batch has too few images of each class.
    """

    shares: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("shares", torch.zeros(classes))

    @torch.no_grad()
    def forward(self, logits: Tensor, is_unlabelled: Tensor) -> Tensor:
        probabilities = (_SHARPENING * logits.mean(dim=1)).softmax(dim=1)
        counts = (probabilities * is_unlabelled[:, None]).sum(dim=0)
        self.shares.lerp_(counts.nan_to_num().to(self.shares), _SHARE_RATE)  # fp16 may overflow
        return F.normalize(probabilities / (self.shares + 1e-6) ** _BALANCING, p=1)


class DenseTerm(Term):
    """A place in one view must pick out the same place in the others, from the whole batch."""

    def __init__(self, maps: FeatureMaps, temperature: float, weight: float) -> None:
        super().__init__()
        self.maps, self.temperature, self.weight = maps, temperature, weight
        fine = [at for at, stride in enumerate(maps.strides) if stride <= _MAX_DENSE_STRIDE]
        self._levels = fine[-_DENSE_LEVELS:] or [0]
        self.heads = nn.ModuleList(
            projection_head(maps.channels[x], _DENSE_HEAD) for x in self._levels
        )
        self.width = len(self._levels) * SHARED_PLACES * _DENSE_HEAD.out_dim

    def forward(self, encoded: Encoded) -> Tensor:
        assert encoded.places is not None
        places = encoded.places[:, :SHARED_PLACES, :2]
        sampled = (values_at(encoded.maps[level], places) for level in self._levels)
        outputs = [head(x.flatten(0, 1)) for head, x in zip(self.heads, sampled, strict=True)]
        return torch.cat(outputs, dim=1).view(len(encoded.features), self.width)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        z = (
            outputs.unflatten(2, (SHARED_PLACES, len(self._levels), -1))
            .transpose(1, 2)
            .flatten(0, 1)
        )
        own = slice(batch.own.start * SHARED_PLACES, batch.own.stop * SHARED_PLACES)
        losses = [nt_xent(level, self.temperature, True, own) for level in z.unbind(dim=2)]
        return self.weight * torch.stack(losses).mean()

    def measure(self, outputs: Tensor, batch: Batch) -> Measures:
        return {"dense_loss": self.loss(outputs, batch) / self.weight}


class PatchTerm(Term):
    """Each place in a view must predict the teacher's features at that place in the whole image.

    The predictions of the coarsest maps are summed, with and without the last, as a decoder would.
    """

    def __init__(self, maps: FeatureMaps, targets: Targets, weight: float) -> None:
        """The `targets` are maps [rows, C, h, w] of whole images."""
        super().__init__()
        self.maps, self.targets, self.weight = maps, targets, weight
        components = targets.values.shape[1]
        self.heads = nn.ModuleList()
        for channels in maps.channels[-_PATCH_LEVELS:]:
            layer = nn.Linear(channels, components, bias=False)
            # The loss ignores their scale, so small weights learn quickly. Heads that stayed
            # random for long would spoil a pretrained backbone.
            layer.weight.data *= _PATCH_HEAD_SCALE
            self.heads.append(nn.Sequential(_centring(channels), layer))
        self.width = OWN_PLACES * (2 + min(2, len(self.heads)) * components)

    def forward(self, encoded: Encoded) -> Tensor:
        """Gives each place's position in the image, followed by its predictions."""
        assert encoded.places is not None
        in_view, in_image = encoded.places[:, SHARED_PLACES:].chunk(2, dim=2)
        pairs = zip(self.heads, encoded.maps[-len(self.heads) :], strict=True)
        parts = [head(values_at(maps, in_view).flatten(0, 1)) for head, maps in pairs]
        sums = list(accumulate(parts))[-2:]
        return torch.cat([in_image.flatten(0, 1), *sums], dim=1).view(len(in_image), self.width)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        theirs, is_taught = self.targets(batch)
        outputs = outputs.reshape(
            len(outputs), -1, self.width // OWN_PLACES
        )  # [N, V * places, ...]
        wanted = values_at(theirs.to(outputs.dtype), outputs[..., :2].detach())
        found = outputs[..., 2:].unflatten(2, (-1, wanted.shape[2]))
        distances = 1 - F.cosine_similarity(found, wanted[:, :, None], dim=3)
        return self.weight * mean_where(distances.flatten(1), is_taught)

    def measure(self, outputs: Tensor, batch: Batch) -> Measures:
        return {"teacher_similarity": 1 - self.loss(outputs, batch) / self.weight}


def values_at(maps: Tensor, places: Tensor) -> Tensor:
    """Interpolates maps [M, C, h, w] at places [M, P, 2] from 0 to 1, which gives [M, P, C].

    Unlike `grid_sample`, a matrix product has a deterministic gradient on every device.
    """
    weights = []
    for cells, fractions in zip(maps.shape[2:], places.unbind(dim=2), strict=True):
        positions = (fractions * cells - 0.5).clamp(0, cells - 1)[..., None]
        weights.append((1 - (positions - torch.arange(cells, device=maps.device)).abs()).relu())
    rows, columns = weights
    return (rows[..., None] * columns[..., None, :]).flatten(2).to(maps.dtype) @ maps.flatten(2).mT


def _centring(features: int) -> nn.Module:
    """Pooled features vary little around a large mean, which would slow a linear head."""
    return nn.BatchNorm1d(features, affine=False, track_running_stats=False)
