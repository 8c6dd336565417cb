"""Estimators that use nearest neighbours: kNN, and label propagation (Zhou et al., 2004)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor

from feature_eval.core.head import Examples
from feature_eval.core.tasks.calibration import Calibration
from feature_eval.core.tasks.task import Task
from feature_eval.estimators.estimator import (
    Estimator,
    MakeEstimator,
    Model,
    Params,
    Standardization,
    Wrapper,
)
from simclr.data import in_batches
from simclr.neighbours import nearest
from simclr.pca import principal_axes

_CHUNK = 8192  # queries and training examples are compared in chunks of this many
_VOTERS = 256  # images whose neighbours' targets are gathered at once
_NEIGHBOURS, _SIMILARITY_POWER = 10, 3  # the edges of each node, and their weights
_ITERATIONS, _ALPHA = 20, 0.9  # alpha is the weight of the neighbours against the given labels
_AXES, _ROWS_FOR_AXES = 128, 8192  # the graph is built on this many principal components
_CLASSES_AT_ONCE = 64
_MOST_ROWS = 20_000  # pseudo-labels are added until the head has this many examples
_PLAIN_PARAMS = {"weight_decay": 0.1}


class Knn(Estimator):
    """Lets the nearest training examples vote, by cosine similarity. One search serves every k."""

    def __init__(
        self, train: Examples, task: Task, ks: list[int], temperature: float, device: torch.device
    ) -> None:
        super().__init__(train, task)
        self._ks = sorted({min(k, len(train)) for k in ks})
        self.grid = [{"k": k} for k in self._ks]
        self._temperature, self._device = temperature, device

    def fit(self, examples: Examples, params: Params) -> "Neighbours":
        search = lru_cache(maxsize=1)(partial(self._search, examples))
        return Neighbours(lambda queries, k: self._vote(examples, *search(queries), k), params["k"])

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        found = self._search(fitting, held_out)
        return (self._vote(fitting, *found, k) for k in self._ks)

    def _vote(self, bank: Examples, similarities: Tensor, places: Tensor, k: int) -> Tensor:
        targets = torch.from_numpy(bank.targets)
        pieces = zip(similarities[:, :k].split(_VOTERS), places[:, :k].split(_VOTERS), strict=True)
        return torch.cat([self.task.vote(x, targets[at], self._temperature) for x, at in pieces])

    def _search(self, bank: Examples, queries: Examples) -> tuple[Tensor, Tensor]:
        def chunks(examples: Examples) -> Iterator[Tensor]:
            for chosen in in_batches(np.arange(len(examples)), _CHUNK):
                yield examples.subset(chosen).load(self._device)

        found = [nearest(chunk, chunks(bank), self._ks[-1]) for chunk in chunks(queries)]
        similarities, places = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
        return similarities, places


@dataclass(frozen=True)
class Neighbours:
    """A fitted kNN."""

    vote: Callable[[Examples, int], Tensor]  # maps queries and any k of the grid to outputs
    k: int
    calibration: Calibration = Calibration()

    def outputs(self, examples: Examples) -> Tensor:
        return self.calibration(self.vote(examples, self.k))

    def calibrated(self, calibration: Calibration) -> Self:
        return replace(self, calibration=calibration)


class Graph:
    """A sparse, symmetrically normalised nearest-neighbour graph of the images."""

    def __init__(self, nodes: Examples, task: Task, device: torch.device) -> None:
        """`nodes.places` must be sorted. The targets are not used."""
        self.nodes, count = nodes, len(nodes)
        standard = Standardization(nodes, task, device)
        sample = nodes.subset(slice(None, None, 1 + count // _ROWS_FOR_AXES))
        axes, _ = principal_axes(standard.features(sample), _AXES)
        points = torch.cat([standard.features(chunk) @ axes for chunk in nodes.chunks(device)])
        similarities, places = (x.cpu().numpy() for x in nearest(points, [points], _NEIGHBOURS + 1))
        rows = np.arange(count).repeat(places.shape[1])
        weights = similarities.clip(min=0).ravel() ** _SIMILARITY_POWER * (places.ravel() != rows)
        links = sparse.csr_array((weights, (rows, places.ravel())), shape=(count, count))
        links += links.T
        scale = sparse.diags_array(links.sum(axis=1).clip(min=1e-12) ** -0.5)
        self._links = scale @ links @ scale

    def labels_from(self, labelled: Examples, plain: Model) -> np.ndarray:
        """A class for each node, or -1 unless the plain probe agrees with the propagated label.

        Without that check, the labels of a small class would spread far into larger classes.
        """
        seeds = np.searchsorted(self.nodes.places, labelled.places)
        guesses = torch.cat([plain.outputs(x).argmax(dim=1) for x in self.nodes.chunks()]).numpy()
        found = np.where(self._spread(seeds, labelled.targets) == guesses, guesses, -1)
        found[seeds] = labelled.targets
        return found

    def _spread(self, seeds: np.ndarray, labels: np.ndarray) -> np.ndarray:
        classes, counts = np.unique(labels, return_counts=True)
        best, found = np.zeros(len(self.nodes), np.float32), np.full(len(self.nodes), -1)
        for first in range(0, len(classes), _CLASSES_AT_ONCE):
            some = slice(first, first + _CLASSES_AT_ONCE)
            start = np.zeros((len(self.nodes), len(classes[some])), np.float32)
            # Scaled, so that a class with many labels does not overwhelm one with few.
            start[seeds] = (labels[:, None] == classes[some]) / counts[some] ** 0.5
            scores = start
            for _ in range(_ITERATIONS):
                scores = _ALPHA * (self._links @ scores) + (1 - _ALPHA) * start
            found = np.where(scores.max(axis=1) > best, classes[some][scores.argmax(axis=1)], found)
            best = np.maximum(best, scores.max(axis=1))
        return found


class LabelPropagation(Wrapper):
    """Fits an estimator on labels and on the pseudo-labels that a plain probe agrees with."""

    def __init__(
        self, train: Examples, graph: Graph, make: MakeEstimator, make_plain: MakeEstimator
    ) -> None:
        self._graph, self._make_plain = graph, make_plain
        super().__init__(train, make(self._with_pseudo_labels(train)))
        self.patience = self.inner.patience

    def fit(self, examples: Examples, params: Params) -> Model:
        is_all = examples is self.train
        extended = self.inner.train if is_all else self._with_pseudo_labels(examples)
        head, self.curves = self.inner.fit(extended, params), self.inner.curves
        return head

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        # Held-out images stay in the graph, but the head must not be fitted on them.
        return self.inner.validate(self._with_pseudo_labels(fitting, held_out.places), held_out)

    def _with_pseudo_labels(self, labelled: Examples, left_out: ArrayLike = ()) -> Examples:
        """Adds pseudo-labelled examples, keeping the class proportions of the given labels."""
        nodes, generator = self._graph.nodes, np.random.default_rng(0)
        plain = self._make_plain(labelled).fit(labelled, _PLAIN_PARAMS)
        spread = self._graph.labels_from(labelled, plain)
        found = np.where(np.isin(nodes.places, left_out), -1, spread)
        is_given = np.isin(nodes.places, labelled.places)
        growth = max(1, min(_MOST_ROWS, (found >= 0).sum()) / len(labelled))
        chosen = []
        for label in np.unique(labelled.targets):
            given, reached = (np.flatnonzero((found == label) & x) for x in (is_given, ~is_given))
            members = np.append(given, generator.permutation(reached))
            chosen.append(np.resize(members, round(growth * len(given))))
        rows = np.sort(np.concatenate(chosen))
        return replace(nodes, places=nodes.places[rows], targets=found[rows])
