"""Label spreading: passes labels on to similar images that have none, as in Zhou et al. (2004)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from feature_eval.core.examples import Examples
from feature_eval.core.pca import principal_axes
from feature_eval.core.tasks.calibration import Calibration
from feature_eval.core.tasks.task import Task
from feature_eval.estimators.estimator import (
    Estimator,
    MakeEstimator,
    Model,
    Params,
)
from feature_eval.estimators.standardization import Standardization
from simclr.neighbours import nearest

_NEIGHBOURS, _SHARPNESS, _ROUNDS, _PASSED_ON = 10, 3, 20, 0.9
_AXES, _ROWS_FOR_AXES = 128, 8192
_CLASSES_AT_ONCE = 64
_MOST_ROWS = 20_000  # for a head, unless there are more labels
_SECOND_OPINION = {"weight_decay": 0.1}


class Graph:
    """A graph that links each image to its nearest others. Its memory is linear in their number."""

    def __init__(self, nodes: Examples, task: Task, device: torch.device) -> None:
        """The places of `nodes` are sorted. Their targets are not looked at."""
        self.nodes, count = nodes, len(nodes)
        points = _projected(nodes, Standardization(nodes, task, device))
        similarities, places = (x.cpu().numpy() for x in nearest(points, [points], _NEIGHBOURS + 1))
        rows = np.arange(count).repeat(places.shape[1])
        weights = similarities.clip(min=0).ravel() ** _SHARPNESS * (places.ravel() != rows)
        links = sparse.csr_array((weights, (rows, places.ravel())), shape=(count, count))
        links += links.T
        scale = sparse.diags_array(links.sum(axis=1).clip(min=1e-12) ** -0.5)
        self._links = scale @ links @ scale

    def labels_from(self, labelled: Examples, plain: Model) -> np.ndarray:
        """A class for each node, or -1 unless the plain probe agrees with the spread label.

        Alone, the labels of a small class would spill far into the large ones around it.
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
            # A class's many labels would otherwise drown another's few.
            start[seeds] = (labels[:, None] == classes[some]) / counts[some] ** 0.5
            scores = start
            for _ in range(_ROUNDS):
                scores = _PASSED_ON * (self._links @ scores) + (1 - _PASSED_ON) * start
            found = np.where(scores.max(axis=1) > best, classes[some][scores.argmax(axis=1)], found)
            best = np.maximum(best, scores.max(axis=1))
        return found


def _projected(nodes: Examples, standard: Standardization) -> Tensor:
    sample = standard.features(nodes.subset(slice(None, None, 1 + len(nodes) // _ROWS_FOR_AXES)))
    axes, _ = principal_axes(sample, _AXES)
    return torch.cat([standard.features(chunk) @ axes for chunk in nodes.chunks(standard.device)])


class Spreading(Estimator):
    """Fits another estimator on the spread labels. `make_plain` gives the second opinion."""

    def __init__(
        self, train: Examples, graph: Graph, make: MakeEstimator, make_plain: MakeEstimator
    ) -> None:
        self._graph, self._make_plain = graph, make_plain
        self._inner = make(self._widened(train, train.places[:0]))
        super().__init__(train, self._inner.task)
        self.grid, self.patience = self._inner.grid, self._inner.patience

    def fit(self, examples: Examples, params: Params) -> Model:
        is_all = examples is self.train
        widened = self._inner.train if is_all else self._widened(examples, examples.places[:0])
        head, self.curves = self._inner.fit(widened, params), self._inner.curves
        return head

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        # Held-out images pass labels on, but a head that had seen them would be too sure of them.
        return self._inner.validate(self._widened(fitting, held_out.places), held_out)

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        return self._inner.calibration(outputs, targets)

    def _widened(self, labelled: Examples, left_out: np.ndarray) -> Examples:
        """Adds the spread labels. Each class keeps its share, so that a rare one is not dropped."""
        nodes, generator = self._graph.nodes, np.random.default_rng(0)
        plain = self._make_plain(labelled).fit(labelled, _SECOND_OPINION)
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
