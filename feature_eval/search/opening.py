"""Opens a fit's images, and the encoders that it is given: those of `--ckpt`, or a public one."""

from dataclasses import replace
from pathlib import Path

from feature_eval.core.call import Call
from feature_eval.core.decision import check_target
from feature_eval.core.eval_data import EvalData
from feature_eval.core.inputs import choose_source, labels_for, open_encoder, open_inputs_to_train
from feature_eval.core.settings import DEFAULT_PUBLIC, FitSettings
from feature_eval.core.tasks import TASKS
from feature_eval.search.job import FitJob, encoder_key
from feature_eval.search.journal import Journal
from feature_eval.search.rounds import EarlierFit
from feature_eval.search.search import folds_for
from simclr.data import History
from simclr.engine import World
from simclr.io.console import Notes, print_notes
from simclr.io.errors import UserError
from simclr.models import is_hub_name
from simclr.training import EncoderSource, max_input_side

_MIN_UNSEEN = 20  # labels that an encoder was not trained on, which its evaluation needs


def open_job(
    call: Call,
    settings: FitSettings,
    world: World,
    out: Path,
    journal: Journal,
    earlier: EarlierFit | None,
) -> tuple[FitJob, EvalData]:
    """Opens and checks everything, and writes nothing."""
    public = {"auto": [DEFAULT_PUBLIC], "none": []}.get(settings.public.lower(), [settings.public])
    # A next round needs only the first encoder of the earlier fit, as its baseline.
    names = earlier.journal.get("encoders")[:1] if earlier else call.ckpts or public
    given, notes = [], Notes()
    for name in map(str, names):
        try:
            given.append(open_encoder(call, name, settings.dataset))
        except UserError as error:
            if not (earlier or is_hub_name(name)):  # a hub may be unreachable, but a file may not
                raise
            notes.warn(f"{name} is left out: {error}")
    print_notes(notes)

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
    job = FitJob(inputs, settings, world, out, journal, earlier, notes)
    job = replace(job, inputs=replace(inputs, encoders=_usable_encoders(job, data)))
    check_target(settings, data, folds_for(data, settings))
    return job, data


def _usable_encoders(job: FitJob, data: EvalData) -> list[EncoderSource]:
    """The given encoders that can take these images, and that these labels can evaluate."""
    inputs, encoders = job.inputs, []
    # An encoder that was unreachable at the first start has no time planned for it on a resume.
    planned = job.journal.get("encoders")
    for encoder in inputs.encoders:
        if planned is not None and encoder_key(encoder.name) not in planned:
            continue
        try:
            weights = inputs.source.measured(encoder.weights, inputs.images.manifest)
            inputs.images.seen_as(weights.members()[0].preprocessing, inputs.source.settings)
            _check_unseen_labels(data.for_encoder(weights.history))
        except UserError as error:
            job.warn(f"{encoder.name} is left out: {error}")
        else:
            job.notes.extend(weights.notes)  # they were printed when they were added
            encoders.append(replace(encoder, weights=weights.with_fixed_size()))
    return encoders


def _check_unseen_labels(data: EvalData) -> None:
    unseen = len(data.unseen(data.train, data.train[:0]))
    if unseen < min(len(data.train), _MIN_UNSEEN) and not len(data.valid):
        raise UserError(
            f"it was trained on {len(data.train) - unseen:,} of these {len(data.train):,} labels, "
            "so too few are left to judge it. Give the encoder that it started from, or add labels."
        )
