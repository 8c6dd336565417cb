"""Passes labels on to similar images that have none, as in Zhou et al. (2004)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from feature_eval._probing.examples import Examples
from feature_eval._probing.lbfgs import Lbfgs
from feature_eval._probing.protocol import Choice, Fitted, Method
from feature_eval._probing.scaling import Scaling
from feature_eval._shared.settings import LinearSettings
from feature_eval._tasks import Task
from simclr._monitor.knn import nearest

_NEIGHBOURS, _SHARPNESS, _ROUNDS, _PASSED_ON = 10, 3, 20, 0.9
_AXES, _ROWS_FOR_AXES = 128, 8192
_CLASSES_AT_ONCE = 64
_MOST_ROWS = 20_000  # for a head, unless there are more labels
_SECOND_OPINION = {"weight_decay": 0.1}


class Graph:
    """Links each image to its nearest others. Its memory is linear in their number."""

    def __init__(self, nodes: Examples, task: Task, device: torch.device) -> None:
        """The places of `nodes` are sorted. Their targets are not looked at."""
        self.nodes, self._task, self._device, count = nodes, task, device, len(nodes)
        points = _projected(nodes, Scaling(nodes, task, device))
        similarities, places = (x.cpu().numpy() for x in nearest(points, [points], _NEIGHBOURS + 1))
        rows = np.arange(count).repeat(places.shape[1])
        weights = similarities.clip(min=0).ravel() ** _SHARPNESS * (places.ravel() != rows)
        links = sparse.csr_array((weights, (rows, places.ravel())), shape=(count, count))
        links += links.T
        scale = sparse.diags_array(links.sum(axis=1).clip(min=1e-12) ** -0.5)
        self._links = scale @ links @ scale

    def labels_from(self, labelled: Examples) -> np.ndarray:
        """A class for each node, or -1 unless a plain probe agrees with the spread label.

        Alone, the labels of a small class would spill far into the large ones around it.
        """
        seeds = np.searchsorted(self.nodes.places, labelled.places)
        probe = Lbfgs(labelled, self._task, LinearSettings(), None, self._device)
        opinions = probe.fit(_SECOND_OPINION, labelled.subset(slice(1))).head
        assert opinions
        guesses = self.nodes.through(lambda features: opinions(features).argmax(dim=1)).numpy()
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


def _projected(nodes: Examples, scaling: Scaling) -> Tensor:
    sample = scaling.features(nodes.subset(slice(None, None, 1 + len(nodes) // _ROWS_FOR_AXES)))
    axes = torch.linalg.eigh((sample.T @ sample).cpu()).eigenvectors[:, -_AXES:].to(scaling.device)
    return torch.cat([scaling.features(chunk) @ axes for chunk in nodes.chunks(scaling.device)])


class Spreading:
    """A solver that hands another one the spread labels."""

    def __init__(self, train: Examples, graph: Graph, method: Method) -> None:
        self._graph = graph
        self._solver = method(self._widened(train, train.places[:0]))
        self.candidates, self.patience = self._solver.candidates, self._solver.patience
        self.curves = self._solver.curves

    def trials(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        # Held-out images pass labels on, but a head that had seen them would be too sure of them.
        is_in_graph = held_out.features is fitting.features
        left_out = held_out.places if is_in_graph else held_out.places[:0]
        return self._solver.trials(self._widened(fitting, left_out), held_out)

    def fit(self, choice: Choice, test: Examples) -> Fitted:
        fitted = self._solver.fit(choice, test)
        self.curves = self._solver.curves
        return fitted

    def _widened(self, labelled: Examples, left_out: np.ndarray) -> Examples:
        """Each class keeps its share of the labels, so that the head cannot drop a rare one."""
        nodes, generator = self._graph.nodes, np.random.default_rng(0)
        found = np.where(np.isin(nodes.places, left_out), -1, self._graph.labels_from(labelled))
        is_given = np.isin(nodes.places, labelled.places)
        growth = max(1, min(_MOST_ROWS, (found >= 0).sum()) / len(labelled))
        chosen = []
        for label in np.unique(labelled.targets):
            given, reached = (np.flatnonzero((found == label) & x) for x in (is_given, ~is_given))
            members = np.append(given, generator.permutation(reached))
            chosen.append(np.resize(members, round(growth * len(given))))
        rows = np.sort(np.concatenate(chosen))
        return replace(nodes, places=nodes.places[rows], targets=found[rows])
