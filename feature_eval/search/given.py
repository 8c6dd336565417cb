"""The encoders that a fit is given: those of `--ckpt`, or else a public one."""

from dataclasses import replace

from feature_eval.core.call import Call
from feature_eval.core.eval_data import EvalData
from feature_eval.core.inputs import open_encoder
from feature_eval.core.settings import USUAL_PUBLIC, FitSettings
from feature_eval.search.job import FitJob, absolute
from feature_eval.search.rounds import EarlierFit
from simclr.io.errors import UserError
from simclr.io.notes import Notes
from simclr.models.architecture import is_hub_name
from simclr.training.inputs import EncoderSource

_FEWEST_UNSEEN = 20  # labels, to judge an encoder that was trained on the others


def open_given(
    call: Call, settings: FitSettings, earlier: EarlierFit | None, notes: Notes
) -> list[EncoderSource]:
    """Opens them. A hub may be out of reach, but a file that cannot be opened is a mistake.

    A next round opens the first that its earlier fit had, if it can, for the baseline.
    """
    named = {"auto": [USUAL_PUBLIC], "none": []}.get(settings.public.lower(), [settings.public])
    encoders = []
    for name in map(str, earlier.journal.get("encoders")[:1] if earlier else call.ckpts or named):
        try:
            encoders.append(open_encoder(call, name, settings.dataset))
        except UserError as error:
            if not (earlier or is_hub_name(name)):
                raise
            notes.warn(f"{name} is left out: {error}")
    return encoders


def usable(job: FitJob, data: EvalData) -> list[EncoderSource]:
    """Those that can take these images and be judged by these labels, each at its own size."""
    inputs, encoders = job.inputs, []
    # One that has come within reach since the first start has no share of the time.
    planned = job.journal.get("encoders")
    for encoder in inputs.encoders:
        if planned is not None and absolute(encoder.name) not in planned:
            continue
        try:
            weights = inputs.source.measured(encoder.weights, inputs.images.manifest)
            encoder = replace(encoder, weights=weights.with_fixed_size())
            inputs.images.seen_as(weights.members()[0].preprocessing, inputs.source.settings)
            _check_can_be_judged(data.for_encoder(encoder.weights.history))
        except UserError as error:
            job.warn(f"{encoder.name} is left out: {error}")
        else:
            encoders.append(encoder)
    return encoders


def _check_can_be_judged(data: EvalData) -> None:
    unseen = len(data.unseen(data.train, data.train[:0]))
    if unseen < min(len(data.train), _FEWEST_UNSEEN) and not len(data.valid):
        raise UserError(
            f"it was trained on {len(data.train) - unseen:,} of these {len(data.train):,} labels, "
            "so too few are left to judge it. Give the encoder that it started from, or add labels."
        )
