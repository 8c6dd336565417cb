"""The fit command."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from feature_eval._fitting.contest import Contest
from feature_eval._fitting.encoders import Workshop, resolved
from feature_eval._fitting.journal import JOURNAL, Journal
from feature_eval._fitting.judging import Judge
from feature_eval._fitting.material import Material, open_material
from feature_eval._fitting.members import ADAPTED, OWN, Candidate, Member, features_of
from feature_eval._fitting.page import REPORT, candidate_table, write_page
from feature_eval._fitting.settings import FitSettings
from feature_eval._probing.paired import Marks
from feature_eval._probing.protocol import Fitted, Outcome
from feature_eval._probing.subject import DETAILS
from feature_eval._shared.call import Call
from feature_eval._shared.fairness import with_near_copies
from feature_eval._shared.features import world_for
from feature_eval._shared.heads import Head
from feature_eval._shared.labels import Labels
from feature_eval._shared.results import (
    RESULTS,
    check_out,
    name_with_size,
    say_how_to_predict,
    say_scores,
    write_results,
)
from simclr._config.layers import flatten, from_python
from simclr._console import say, table
from simclr._data.history import is_among
from simclr._data.sources.dispatch import with_absolute_paths
from simclr._engine.distributed import job_size
from simclr._errors import StoppedError, UserError
from simclr._files import read_text, unused_path
from simclr._fingerprints import fingerprint
from simclr._models.weights import Weights
from simclr._runs.run_folder import MODEL, RUNS, RunFolder
from simclr._tensor_files import save_tensors

_FILES = (RESULTS, MODEL, REPORT, "splits.json", "confusion.png", OWN, ADAPTED)
_FREE = ("device", "dataset.cache", "dataset.cache_gb", "dataset.num_workers")  # on a resume
_MOVABLE = ("dataset.source", "dataset.unlabeled", "dataset.root")  # the content is compared


def fit(call: Call, resume: bool, started: float) -> dict[str, Any]:
    call.settings(FitSettings)
    if job_size() > 1:
        raise UserError("a fit is made by one process. Run it with python, not torchrun.")
    if not all(isinstance(ckpt, str) for ckpt in call.ckpts):
        raise UserError("a fit's folder stands alone, so it cannot hold a module. Give a run.")
    if resume and not call.out:
        raise UserError("--resume needs --out, the folder of the fit to continue.")
    is_begun = bool(call.out and (call.out / JOURNAL).exists())
    if is_begun and not resume:
        raise UserError(
            f"{call.out} already holds a fit. Add --resume to continue it, or choose another --out."
        )
    if not is_begun:
        check_out(call.out, _FILES)
        if "dataset.source" not in call.layer:
            raise UserError("fit needs labelled images. Give them as --data.")
    folder = RunFolder(call.out or unused_path(RUNS / "fit"))
    journal = Journal(folder.path, started)
    call = _as_first_asked(call, journal)
    if (finished := folder.path / RESULTS).exists():
        say(f"{folder.path} is finished; there is nothing to do.")
        return dict(json.loads(read_text(finished)))
    settings = call.settings(FitSettings)
    with world_for(settings) as world:
        material = open_material(call, settings, world.device)
        Judge(material.labels, settings.seed)  # refuses too few labels before any training
        folder.lock()
        try:
            _check_same_data(call, material, journal, folder.path)
            return _fit(Workshop(material, settings, journal, folder.path, world))
        except StoppedError as stop:
            message = f"to go on, run the same command with --out {folder.path} --resume"
            raise StoppedError(message, stop.exit_status - 128) from stop
        finally:
            folder.unlock()


def _fit(workshop: Workshop) -> dict[str, Any]:
    material, out = workshop.material, workshop.out
    encoders = workshop.encoders()
    contest = Contest(workshop, encoders)
    winner = contest.winner()
    weights = Weights.joined([member.weights for member in winner.members])

    outcome = _scored(winner.head, winner.members, encoders.labels)
    results, best = outcome.results, winner.entries[0]
    results |= {
        "selected": {"name": best.candidate.name, **best.trial.choice},
        "selected_on": contest.judge.how,
        "ckpt": " + ".join(member.name for member in winner.members),
        "input_shape": [*weights.preprocessing.input_shape],
        "candidates": [contest.row_of(entry) for entry in winner.entries],
        "baselines": {},
    }
    for member in encoders.public[:1]:
        alone = next(e for e in winner.entries if e.candidate == Candidate((member,)))
        frozen = _scored(alone.trial.head, [member], encoders.labels)
        outcome.baselines["start"] = frozen.marks
        results["baselines"]["start"] = {
            k: v for k, v in frozen.results.items() if k not in DETAILS
        }

    images, folder = material.images, RunFolder(out)
    folder.record_splits(images.names(images.splits.made_test), [])
    content = material.source.recorded_in(weights).to_content() | winner.head.to_content()
    save_tensors(content, folder.model)
    write_page(out, outcome, material, encoders)
    results = write_results(out, results | {"seconds": round(workshop.journal.spent, 1)})

    say(f"Candidates, judged by {results['selected_on']}")
    say(table(candidate_table(results["candidates"], encoders.labels.task)))
    rows: list[tuple[str, dict[str, Any]]] = [("this classifier", results | {"baselines": {}})]
    for member in encoders.public[:1]:
        name = name_with_size(f"a probe on {member.name}", member.weights)
        rows.append((name, results["baselines"]["start"]))
    say_scores("Scored once", rows)
    say(f"It took {results['seconds'] / 60:.1f} minutes. Report: {out / REPORT}")
    say_how_to_predict(out)
    return results


def _scored(head: Head, members: list[Member], labels: Labels) -> Outcome:
    features = features_of(members, np.union1d(labels.train, labels.test), labels)
    test, task, groups = features(labels.test), labels.task, labels.test_groups
    labels, outputs = with_near_copies(labels, features(labels.train), test), test.through(head)
    if labels.contents is not None:
        seen = np.concatenate([member.weights.history.pretrained_on for member in members])
        labels.is_pretrained_on = is_among(labels.contents, seen) if len(seen) else None
    results = task.score(outputs, test.targets, groups)
    results |= {"n_train": len(labels.train), **labels.test_counts()}
    marks = Marks(labels.test, task.marks(outputs, test.targets)[None], groups)
    return Outcome(results, Fitted(outputs, head, {}), [], marks)


def _request(call: Call) -> dict[str, Any]:
    settings = call.settings(FitSettings)
    ckpts = [resolved(str(ckpt)) for ckpt in call.ckpts]
    values = flatten(settings.updated(dataset=with_absolute_paths(settings.dataset)))
    return {key: values[key] for key in call.layer if key in values} | (
        {"ckpt": ckpts} if ckpts else {}
    )


def _as_first_asked(call: Call, journal: Journal) -> Call:
    """A resume need not repeat the settings, and may not change them."""
    if (first := journal.recalled("request")) is None:
        return call
    now, was = _request(call), flatten(FitSettings()) | {"ckpt": []} | first
    changed = [key for key in now if key not in (*_FREE, *_MOVABLE) and now[key] != was[key]]
    if changed:
        conflicts = "; ".join(f"{key} is {now[key]}, but was {was[key]}" for key in changed)
        raise UserError(
            f"cannot resume with other settings: {conflicts}. Leave them out, or choose another "
            "--out."
        )
    layer = from_python({key: value for key, value in first.items() if key != "ckpt"})
    return replace(call, ckpts=was["ckpt"], layer=layer | call.layer)


def _check_same_data(call: Call, material: Material, journal: Journal, out: Path) -> None:
    labels, images = material.labels, material.images
    rows = np.union1d(labels.train, labels.valid)
    found = fingerprint(images.fingerprint(np.union1d(rows, labels.spare)), labels.targets[rows])
    journal.decided("request", lambda: _request(call))
    if journal.decided("data", lambda: found) != found:
        raise UserError(
            f"cannot resume {out}, since the training images or their labels have changed. Restore "
            "them, or choose another --out."
        )
