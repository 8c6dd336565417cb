"""The command `fit`: the best classifier that a time budget allows."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from feature_eval.analysis.suspects import SUSPECTS, write_suspects
from feature_eval.core.call import Call
from feature_eval.core.decision import check_target
from feature_eval.core.eval_data import EvalData
from feature_eval.core.features import inference_world
from feature_eval.core.inputs import (
    choose_source,
    labels_for,
    open_inputs_to_train,
)
from feature_eval.core.output import (
    RESULTS,
    check_out,
    print_how_to_predict,
    print_results,
    save_result,
)
from feature_eval.core.settings import FitSettings
from feature_eval.core.tasks import TASKS
from feature_eval.reporting.pages import REPORT, candidate_table, write_fit_page
from feature_eval.reporting.verdict import refit_sentence
from feature_eval.search.candidates import CANDIDATES, check_names, try_candidates
from feature_eval.search.first_stage import begin_search
from feature_eval.search.given import open_given, usable
from feature_eval.search.job import FitJob
from feature_eval.search.journal import JOURNAL, Journal
from feature_eval.search.last_stage import finish
from feature_eval.search.resume import (
    check_same_test_data,
    names_inputs,
    record_or_check_training,
    record_test_data,
    with_original_settings,
)
from feature_eval.search.rounds import MEMBERS, EarlierFit, Member, noted_for_next_round
from feature_eval.search.search import folds_for
from simclr.data.history import History
from simclr.engine.devices import job_size
from simclr.engine.distributed import World
from simclr.io.console import print_notes, say, table
from simclr.io.errors import StoppedError, UserError
from simclr.io.files import read_text, unused_path
from simclr.io.notes import Notes
from simclr.io.run_folder import MODEL, RUNS, RunFolder
from simclr.training.auto import max_input_side

_FILES = (
    *(RESULTS, MODEL, REPORT, SUSPECTS, "splits.json", "confusion.png"),
    *(candidate.name for candidate in CANDIDATES),
)


def fit(call: Call, resume: bool, started: float) -> dict[str, Any]:
    """Trains encoders, averages the best heads on them, and saves the classifier and its report.

    `started` is when the command began, by `time.monotonic`.
    """
    folder = RunFolder(_choose_folder(call, resume))
    journal, is_finished = Journal(folder.path, started), (folder.path / RESULTS).exists()
    must_verify, call = names_inputs(call), with_original_settings(call, journal)
    if is_finished and not must_verify:
        return _earlier_results(folder.path)
    earlier = EarlierFit.among(call.ckpts)
    call = earlier.inherited_by(call) if earlier else call
    settings = call.settings(FitSettings)
    with inference_world(settings.device, settings.precision) as world:
        job, data = _open(call, settings, world, folder.path, journal, earlier)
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
    call: Call,
    settings: FitSettings,
    world: World,
    out: Path,
    journal: Journal,
    earlier: EarlierFit | None,
) -> tuple[FitJob, EvalData]:
    notes = Notes()
    given = open_given(call, settings, earlier, notes)
    print_notes(notes)
    source = choose_source(call, settings.dataset, given)
    source = replace(source, recorded_splits=earlier.recorded_splits) if earlier else source
    labels, side = labels_for(settings.task, source.settings), max_input_side(world.device)
    inputs = open_inputs_to_train(given, source, labels, world.device, side)
    seen = earlier.weights.history if earlier else None
    data = EvalData.open(inputs, TASKS[settings.task], purpose="evaluate", exclude=seen)
    print_notes(data.notes)
    (data,) = data.for_encoder(History()).draws(settings)
    job = FitJob(inputs, settings, world, out, journal, earlier, notes)
    job = replace(job, inputs=replace(inputs, encoders=usable(job, data)))
    check_target(settings, data, folds_for(data, settings))  # before anything is written
    return job, data


def _fit(job: FitJob, all_data: EvalData) -> dict[str, Any]:
    search = begin_search(job, all_data)
    try_candidates(search)
    classifier, result, data, suspects = finish(search, all_data.test)
    result = result.with_notes(job.notes)

    images, encoders = job.inputs.images, search.encoders
    RunFolder(job.out).record_splits(images.names(images.splits.made_test), [])
    classifier.save(job.out)
    write_suspects(job.out, suspects, images.manifest.names)
    sizes = {each.name: each.weights for each in encoders}
    write_fit_page(job.out, result, data, images, classifier.as_scored(), suspects, sizes)
    record_test_data(job, all_data)
    members = {x.key: Member(x.weights, [each.weights for each in x.stand_ins]) for x in encoders}
    job.journal.record(MEMBERS, {k: noted_for_next_round(x, job.out) for k, x in members.items()})
    saved = save_result(job.out, result.with_details(seconds=round(job.journal.spent, 1)))

    say(f"Candidates, judged by {search.folds.description}")
    say(table(candidate_table(result)))
    print_results("Scored once", [("this classifier", result)])
    if saved["n_refitted"]:
        say(refit_sentence(result))
    say(f"It took {saved['seconds'] / 60:.1f} minutes. Report: {job.out / REPORT}")
    print_how_to_predict(job.out)
    return saved


def _choose_folder(call: Call, resume: bool) -> Path:
    """Refuses what cannot be fitted, before anything is read or written."""
    check_names(call.settings(FitSettings))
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
