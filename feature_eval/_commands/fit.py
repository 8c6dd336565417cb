"""The command `fit`: the best classifier that a time budget allows."""

import json
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from feature_eval._call import Call
from feature_eval._classifier import Classifier
from feature_eval._data import EvalData
from feature_eval._features import frozen_world
from feature_eval._fit.candidates import CANDIDATES, FitEncoder, train_candidates
from feature_eval._fit.ensemble import (
    Encoders,
    Ensemble,
    folds_for,
    joined_features,
    select_ensemble,
)
from feature_eval._fit.given import open_given, usable
from feature_eval._fit.job import FitJob
from feature_eval._fit.journal import JOURNAL, Journal
from feature_eval._fit.resume import (
    check_same_test_data,
    names_inputs,
    record_or_check_training,
    record_test_data,
    with_original_settings,
)
from feature_eval._head import Head
from feature_eval._inputs import (
    choose_source,
    collecting_warnings,
    labels_for,
    open_inputs_to_train,
)
from feature_eval._output import (
    RESULTS,
    check_out,
    name_with_size,
    print_how_to_predict,
    print_results,
    save_result,
)
from feature_eval._report.fit_page import REPORT, candidate_table, write_fit_page
from feature_eval._result import Result, evaluate
from feature_eval._settings import FitSettings
from feature_eval._tasks import TASKS
from simclr._console import say, table
from simclr._data.history import History
from simclr._engine.devices import job_size
from simclr._engine.distributed import World
from simclr._errors import StoppedError, UserError
from simclr._files import read_text, unused_path
from simclr._models.weights import Weights
from simclr._pretraining.data import largest_side_for
from simclr._runs.run_folder import MODEL, RUNS, RunFolder

_FILES = (RESULTS, MODEL, REPORT, "splits.json", "confusion.png", *(x.name for x in CANDIDATES))


def fit(call: Call, resume: bool, started: float) -> dict[str, Any]:
    """Trains encoders, averages the best heads on them, and saves the classifier and its report.

    `started` is when the command began, by `time.monotonic`.
    """
    folder = RunFolder(_choose_folder(call, resume))
    journal, is_finished = Journal(folder.path, started), (folder.path / RESULTS).exists()
    must_verify, call = names_inputs(call), with_original_settings(call, journal)
    if is_finished and not must_verify:
        return _earlier_results(folder.path)
    settings = call.settings(FitSettings)
    with frozen_world(settings.device, settings.precision) as world:
        job, data = _open(call, settings, world, folder.path, journal)
        folder.lock()
        try:
            record_or_check_training(call, job, data)
            if is_finished:
                check_same_test_data(job, data)
                return _earlier_results(folder.path)
            return _fit(job, data)
        except StoppedError as stop:
            message = f"to go on, run the same command with --out {folder.path} --resume"
            raise StoppedError(message, stop.exit_status - 128) from stop
        finally:
            folder.unlock()


def _open(
    call: Call, settings: FitSettings, world: World, out: Path, journal: Journal
) -> tuple[FitJob, EvalData]:
    with collecting_warnings() as warnings:
        given = open_given(call, settings)
        source = choose_source(call, settings.dataset, given)
        labels, side = labels_for(settings.task, source.settings), largest_side_for(world.device)
        inputs = open_inputs_to_train(given, source, labels, world.device, side)
        (data,) = EvalData.open(inputs, TASKS[settings.task]).draws(settings)
        job = FitJob(inputs, settings, world, out, journal)
        job = replace(job, inputs=replace(inputs, encoders=usable(job, data)))
    data = _marking_seen_labels(data, [each.weights for each in job.inputs.encoders])
    folds_for(data, settings.seed)  # refuses too few labels before any training
    return job, data.with_warnings(warnings)


def _fit(job: FitJob, all_data: EvalData) -> dict[str, Any]:
    with collecting_warnings() as warnings:
        encoders, data = train_candidates(job, all_data)
    data = _marking_seen_labels(data.with_warnings(warnings), [each.weights for each in encoders])
    ensemble = select_ensemble(job, encoders, data)
    weights = Weights.joined([each.weights for each in ensemble.encoders])
    classifier = Classifier(job.inputs.source.recorded_in(weights), ensemble.head)
    result = _evaluate(ensemble, encoders, data).with_details(
        ckpt=" + ".join(each.name for each in ensemble.encoders),
        input_shape=[*weights.preprocessing.input_shape],
    )

    images = job.inputs.images
    RunFolder(job.out).record_splits(images.names(images.splits.made_test), [])
    classifier.save(job.out)
    write_fit_page(job.out, result, data, images, {each.name: each.weights for each in encoders})
    record_test_data(job, all_data)
    saved = save_result(job.out, result.with_details(seconds=round(job.journal.spent, 1)))

    say(f"Candidates, judged by {ensemble.selected_on}")
    say(table(candidate_table(result)))
    print_results("Scored once", [("this classifier", result)])
    say(f"It took {saved['seconds'] / 60:.1f} minutes. Report: {job.out / REPORT}")
    print_how_to_predict(job.out)
    return saved


def _marking_seen_labels(data: EvalData, encoders: list[Weights]) -> EvalData:
    """Keeps the labels that any of the encoders was trained on from judging them."""
    return data.for_encoder(reduce(or_, (each.history for each in encoders), History()))


def _evaluate(ensemble: Ensemble, encoders: list[FitEncoder], data: EvalData) -> Result:
    """Scores the ensemble on the test split, beside the probe on the first given encoder."""

    def score(head: Head, members: Encoders) -> Result:
        test = data.examples(joined_features(members, data.test), data.test)
        return evaluate(
            head.outputs(test), _marking_seen_labels(data, [each.weights for each in members])
        )

    best = ensemble.trials[0]
    result = score(ensemble.head, ensemble.encoders).with_details(
        selected={"name": best.name, **best.fitted.params},
        selected_on=ensemble.selected_on,
        candidates=[trial.to_json() for trial in ensemble.trials],
    )
    if not (public := encoders[0]).is_given:
        return result
    alone = next(x for x in ensemble.trials if x.encoders == (public,) and not x.is_spread)
    name = name_with_size(f"the frozen {public.name}", public.weights)
    return result.with_baselines(
        {"start": score(alone.fitted.head, (public,)).with_details(name=name)}
    )


def _choose_folder(call: Call, resume: bool) -> Path:
    """Refuses what cannot be fitted, before anything is read or written."""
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
    return call.out or unused_path(RUNS / "fit")


def _earlier_results(folder: Path) -> dict[str, Any]:
    say(f"{folder} is finished; there is nothing to do.")
    return dict(json.loads(read_text(folder / RESULTS)))
