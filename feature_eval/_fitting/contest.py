"""Tries each candidate, spreads labels for the best few, and weighs them into one model."""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from feature_eval._fitting.encoders import (
    Encoders,
    Workshop,
    count_to_spread_over,
    seconds_an_image,
)
from feature_eval._fitting.judging import Judge, Trial
from feature_eval._fitting.members import Candidate, Member, candidates_of, combined, features_of
from feature_eval._probing.spreading import Graph, Spreading
from feature_eval._probing.subject import method_for
from feature_eval._shared.heads import Head
from feature_eval._shared.settings import LinearSettings
from simclr._console import notice
from simclr._data.image_set import in_batches

_PLAIN = LinearSettings(weight_decays=[10, 1, 0.1, 0.01, 1e-3, 1e-4])
_SPREAD = LinearSettings(weight_decays=[0.1])
_FINALISTS = 3
_ENDING = 0.05  # the share of the budget for judging those, and for the report
_LOOKS_AT_THE_CLOCK = 40


@dataclass
class Entry:
    candidate: Candidate
    trial: Trial
    seconds: float  # of fitting its heads
    weight: float = 0.0


@dataclass(frozen=True)
class Winner:
    members: list[Member]
    head: Head
    entries: list[Entry]  # the weightiest first


class Contest:
    def __init__(self, workshop: Workshop, encoders: Encoders) -> None:
        self._workshop, self._encoders, self._labels = workshop, encoders, encoders.labels
        self.judge = Judge(self._labels, workshop.settings.seed)
        self._labelled = np.union1d(self._labels.train, self._labels.valid)
        # The adapted encoder goes first, since its start's features come with its own.
        self._members = [m for m in (encoders.adapted, *encoders.public, encoders.own) if m]

    def winner(self) -> Winner:
        encoders, task = self._encoders, self._labels.task
        for member in self._members:
            member(self._labelled)
        entries = [
            self._entry(candidate, self._labelled[:0])
            for candidate in candidates_of(encoders.public, encoders.adapted, encoders.own)
        ]
        entries.sort(key=lambda entry: self.judge.loss(entry.trial.outputs))
        finalists = [entry.candidate for entry in entries[:_FINALISTS]]
        if len(unlabelled := self._embedded_in_time(finalists)):
            notice(f"spreading the labels over {len(unlabelled):,} images without one")
            entries += [self._entry(replace(c, is_spread=True), unlabelled) for c in finalists]

        for entry, weight in zip(
            entries, self.judge.weights([e.trial for e in entries]), strict=True
        ):
            entry.weight = float(weight)
        entries.sort(key=lambda entry: (-entry.weight, self.judge.loss(entry.trial.outputs)))
        kept = [entry for entry in entries if entry.weight]
        members = self._used_by([entry.candidate for entry in kept])
        head = combined(
            [(e.candidate, e.trial.head, e.weight) for e in kept], members, self._labels
        )
        outputs = torch.stack([entry.weight * entry.trial.outputs for entry in kept]).sum(dim=0)
        return Winner(
            members, head.calibrated(task.calibration(outputs, self.judge.targets)), entries
        )

    def row_of(self, entry: Entry) -> dict[str, Any]:
        """Its seconds count its encoders in full, though candidates share them."""
        trained, members = self._workshop.journal.seconds_of, entry.candidate.members
        return {
            "name": entry.candidate.name,
            "validation": self.judge.headline(entry.trial.outputs),
            "loss": self.judge.loss(entry.trial.outputs),
            "weight": entry.weight,
            "seconds": round(entry.seconds + sum(m.seconds + trained(m.name) for m in members), 1),
        }

    def _entry(self, candidate: Candidate, unlabelled: np.ndarray) -> Entry:
        labels, device = self._labels, self._workshop.world.device
        features = features_of(candidate.members, np.union1d(self._labelled, unlabelled), labels)
        began = time.monotonic()
        method = method_for(_SPREAD if candidate.is_spread else _PLAIN, labels.task, None, device)
        if candidate.is_spread:
            graph = Graph(features(np.union1d(labels.train, unlabelled)), labels.task, device)
            method = partial(Spreading, graph=graph, method=method)
        return Entry(candidate, self.judge.tried(method, features), time.monotonic() - began)

    def _used_by(self, candidates: list[Candidate]) -> list[Member]:
        return [m for m in self._members if any(m in each.members for each in candidates)]

    def _embedded_in_time(self, finalists: list[Candidate]) -> np.ndarray:
        """Unlabelled images take up whatever time the rest will leave."""
        workshop, labels, encoders = self._workshop, self._labels, self._encoders
        rows = np.random.default_rng(0).permutation(labels.spare)[: count_to_spread_over(labels)]

        def embed() -> int:
            passes = [
                m for m in self._members if not (encoders.adapted and m is encoders.public[0])
            ]
            reserve = seconds_an_image(passes) * len(labels.test) + _ENDING * workshop.budget
            done, took = 0, 0.0
            for piece in in_batches(rows, max(128, len(rows) // _LOOKS_AT_THE_CLOCK)):
                if (before := workshop.left) - took / 2 < reserve:
                    break
                for member in self._used_by(finalists):
                    member(piece)
                done, took = done + len(piece), before - workshop.left
            return done

        count = workshop.journal.decided("unlabelled images", embed)
        return np.sort(rows[: count if count >= len(labels.train) else 0])
