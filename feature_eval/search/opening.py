"""Opens a fit's folder, images and encoders, and makes sure that a resume has the same ones."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from feature_eval.core.call import Call
from feature_eval.core.claim import claim_output
from feature_eval.core.decision import check_target
from feature_eval.core.eval_data import EvalData
from feature_eval.core.inputs import choose_source, labels_for, open_encoder, open_inputs_to_train
from feature_eval.core.output import RESULTS
from feature_eval.core.settings import CANDIDATE_NAMES, FitSettings
from feature_eval.core.tasks import TASKS
from feature_eval.search.candidates import CANDIDATES
from feature_eval.search.job import JOURNAL, EarlierFit, FitJob, Journal, encoder_key, leave_out
from feature_eval.search.last_stage import OUTPUT_FILES
from feature_eval.search.search import folds_for
from feature_eval.train.training import finished_results
from simclr.config.layers import flatten, from_python
from simclr.config.schema import DEFAULT_PUBLIC
from simclr.data import History
from simclr.engine import World, job_size
from simclr.features import inference_world
from simclr.ingest import with_absolute_paths
from simclr.io.console import command, print_notes
from simclr.io.errors import StoppedError, UserError
from simclr.io.files import refuse_existing, remove_drafts
from simclr.io.fingerprints import fingerprint
from simclr.io.migrations import stored_settings
from simclr.io.run_folder import RUNS
from simclr.models import is_hub_name
from simclr.training import EncoderSource, max_input_side

_MIN_UNSEEN = 20  # labels that an encoder was not trained on, which its evaluation needs
_CHANGEABLE = ("device", "dataset.cache", "dataset.cache_gb", "dataset.num_workers")
# These may change, since the images are compared by content.
_MOVABLE = ("dataset.source", "dataset.more_sources", "dataset.unlabeled", "dataset.root")


def start_or_resume(
    call: Call, fit: Callable[[FitJob, EvalData], dict[str, Any]]
) -> dict[str, Any]:
    """Locks the folder and opens the job. Calls `fit`, unless the folder holds a finished one."""
    with claim_output(call.out, files=[]) as output, ExitStack() as stack:
        _check_call(call)
        remove_drafts(out := output.or_default(RUNS / "fit"))
        journal, is_finished = Journal(out, call.started), (out / RESULTS).exists()
        names_inputs = call.ckpts or call.layer.keys() & _MOVABLE
        call = _with_original_settings(call, journal)
        if is_finished and not names_inputs:
            return finished_results(out)
        earlier = EarlierFit.among(call.ckpts)
        call = earlier.inherited_by(call) if earlier else call
        settings = call.settings(FitSettings)
        world = stack.enter_context(inference_world(settings.device, settings.precision))
        job, data = _open_job(call, world, journal, earlier)
        try:
            _record_or_check_training(call, job, data)
            if not is_finished:
                return fit(job, data)
            what = "test images, their labels or the class names"
            _compare(job, "scored on", job.test_fingerprint(data), what)
            return finished_results(out)
        except StoppedError as stop:
            message = f"to go on, run the same command with {command('--out', out, '--resume')}"
            raise StoppedError(message, stop.exit_status - 128) from stop


def _check_call(call: Call) -> None:
    """Refuses a call that cannot work, before anything is read or written."""
    names, named = CANDIDATE_NAMES, call.settings(FitSettings).candidates
    if named != "auto" and (unknown := {*named} - {*names, "none"}):
        raise UserError(f"candidates has {min(unknown)}. Name any of {', '.join(names)}, or none.")
    if job_size() > 1:
        raise UserError("a fit is made by one process. Run it with python, not torchrun.")
    if not all(isinstance(ckpt, str) for ckpt in call.ckpts):
        raise UserError("fit cannot save your own module in its folder. Give a run as ckpt.")
    if call.resume and not call.out:
        raise UserError("--resume needs --out, the folder of the fit to continue.")
    is_begun = bool(call.out and (call.out / JOURNAL).exists())
    if is_begun and not call.resume:
        raise UserError(
            f"{call.out} already holds a fit. Add --resume to continue it, or choose another --out."
        )
    if not is_begun:
        for path in [call.out / name for name in (*OUTPUT_FILES, *names)] if call.out else ():
            refuse_existing(path)
        if "dataset.source" not in call.layer:
            raise UserError("fit needs labelled images. Give them as --data.")


def _open_job(
    call: Call, world: World, journal: Journal, earlier: EarlierFit | None
) -> tuple[FitJob, EvalData]:
    """Opens and checks everything, and writes nothing."""
    settings = call.settings(FitSettings)
    public = [] if settings.public.lower() in ("auto", "none") else [settings.public]
    named = [*map(str, [] if earlier else call.ckpts), *public]
    defaults = [DEFAULT_PUBLIC] if settings.public.lower() == "auto" and not call.ckpts else []
    if earlier:  # a next round needs only the first encoder of the earlier fit, as its baseline
        defaults = earlier.journal.get("encoders")[:1]
    # A resumed fit needs exactly the encoders that it began with.
    given, left_out, planned = [], dict[str, str](), journal.get("encoders")
    for key, name in {encoder_key(name): name for name in (*defaults, *named)}.items():
        if planned is not None and key not in planned:
            left_out |= leave_out(name, "it could not be used when this fit began")
            continue
        try:
            given.append(open_encoder(call, name, settings.dataset))
        except UserError as error:
            if planned or name in named:
                raise
            left_out |= leave_out(name, error)

    source, seen = choose_source(call, settings.dataset, given), None
    if earlier:
        source = replace(source, recorded_splits=earlier.recorded_splits)
        seen = earlier.weights.history
    labels, side = labels_for(settings.task, source.settings), max_input_side(world.device)
    inputs = open_inputs_to_train(given, source, labels, world.device, side)
    task = TASKS[settings.task]
    data = EvalData.open(inputs, task, purpose="evaluate", exclude=seen, judged=History())
    print_notes(data.notes)
    (data,) = data.draws(settings)
    job = FitJob(inputs, settings, world, journal.folder, journal, earlier, left_out=left_out)
    job = replace(job, inputs=replace(inputs, encoders=_usable_encoders(job, data, named)))
    if unfit := [x.name for x in CANDIDATES if job.names(x.name) and not x.applies_to(job)]:
        start = next((each.name for each in job.inputs.encoders), "none")
        raise UserError(
            f"the candidate {unfit[0]} cannot be made from this fit's starting encoder ({start}). "
            f"Drop it from candidates, or start from a public encoder such as {DEFAULT_PUBLIC}."
        )
    if job.names("semi") and settings.task != "classification":
        raise UserError(f"the candidate semi needs classes, and task is {settings.task}. Drop it.")
    check_target(settings, data, folds_for(data, settings))
    return job, data


def _usable_encoders(job: FitJob, data: EvalData, named: list[str]) -> list[EncoderSource]:
    """The given encoders that can take these images, and that these labels can evaluate."""
    inputs, encoders = job.inputs, []
    for encoder in inputs.encoders:
        try:
            weights = inputs.source.measured(encoder.weights, inputs.images.manifest)
            inputs.images.seen_as(weights.members()[0].preprocessing, inputs.source.settings)
            _check_unseen_labels(data.for_encoder(weights.history))
        except UserError as error:
            if encoder.name in named:
                raise UserError(f"{encoder.name} cannot be used: {error}") from error
            job.left_out.update(leave_out(encoder.name, error))
        else:
            job.notes.extend(weights.notes)  # they were printed when they were added
            name = encoder_key(encoder.name) if encoder.name in CANDIDATE_NAMES else encoder.name
            encoders.append(replace(encoder, name=name, weights=weights.with_fixed_size()))
    return encoders


def _check_unseen_labels(data: EvalData) -> None:
    unseen = len(data.unseen(data.train, data.train[:0]))
    if unseen < min(len(data.train), _MIN_UNSEEN) and not len(data.valid):
        raise UserError(
            f"it was trained on {len(data.train) - unseen:,} of these {len(data.train):,} labels, "
            "so too few are left to judge it. Give the encoder that it started from, or add labels."
        )


def _with_original_settings(call: Call, journal: Journal) -> Call:
    """Adds the settings of the first start, which a resume may omit but not change."""
    if (first := journal.get("request")) is None:
        return call
    first = stored_settings(first)
    now = _request(call)
    was: dict[str, Any] = flatten(FitSettings()) | {"ckpt": []} | first
    changed = [key for key in now if key not in (*_CHANGEABLE, *_MOVABLE) and now[key] != was[key]]
    if changed:
        conflicts = "; ".join(f"{key} is {now[key]}, but was {was[key]}" for key in changed)
        raise UserError(
            f"cannot resume with other settings: {conflicts}. Leave them out, or choose another "
            "--out."
        )
    layer = from_python({key: value for key, value in first.items() if key != "ckpt"})
    return replace(call, ckpts=was["ckpt"], layer=layer | call.layer)


def _record_or_check_training(call: Call, job: FitJob, data: EvalData) -> None:
    """Records the settings, the training data and the encoders, or checks them on a resume."""
    labelled = np.union1d(data.train, data.valid)
    images = job.inputs.images.fingerprint(np.union1d(labelled, data.unlabeled))
    files = [x.weights.digest() for x in job.inputs.encoders if not is_hub_name(x.name)]
    reading = {"dataset.infer": job.inputs.source.settings.infer}  # earlier releases omitted it
    job.journal.get_or_record("request", lambda: reading | _request(call))
    _compare(job, "data", fingerprint(images, data.targets[labelled]), "training images or labels")
    job.journal.get_or_record(
        "encoders", lambda: [encoder_key(each.name) for each in job.inputs.encoders]
    )
    _compare(job, "given weights", fingerprint(*files), "weights in --ckpt")


def _compare(job: FitJob, key: str, found: str, what: str) -> None:
    if job.journal.get_or_record(key, lambda: found) != found:
        raise UserError(
            f"cannot resume {job.out}, since the {what} have changed. Restore them, or choose "
            "another --out."
        )


def _request(call: Call) -> dict[str, Any]:
    settings = call.settings(FitSettings)
    values = flatten(settings.updated(dataset=with_absolute_paths(settings.dataset)))
    named = {key: values[key] for key in call.layer if key in values}
    return named | ({"ckpt": [encoder_key(str(ckpt)) for ckpt in call.ckpts]} if call.ckpts else {})
