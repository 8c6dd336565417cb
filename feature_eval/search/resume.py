"""Makes sure that `fit --resume` continues with the same settings, data and encoders."""

from dataclasses import replace
from typing import Any

import numpy as np

from feature_eval.core.call import Call
from feature_eval.core.eval_data import EvalData
from feature_eval.core.settings import FitSettings
from feature_eval.search.job import FitJob, encoder_key
from feature_eval.search.journal import Journal
from feature_eval.search.rounds import TEST_IMAGES
from simclr.config.layers import flatten, from_python
from simclr.ingest import with_absolute_paths
from simclr.io.errors import UserError
from simclr.io.fingerprints import fingerprint
from simclr.io.migrations import stored_settings
from simclr.models import is_hub_name

_CHANGEABLE = ("device", "dataset.cache", "dataset.cache_gb", "dataset.num_workers")
# These may change, since the images are compared by content.
_MOVABLE = ("dataset.source", "dataset.more_sources", "dataset.unlabeled", "dataset.root")


def with_original_settings(call: Call, journal: Journal) -> Call:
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


def names_inputs(call: Call) -> bool:
    return bool(call.ckpts or call.layer.keys() & _MOVABLE)


def record_or_check_training(call: Call, job: FitJob, data: EvalData) -> None:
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


def record_test_data(job: FitJob, data: EvalData) -> None:
    """Records the test data, which may change until the fit is finished."""
    job.journal.record("scored on", _test_fingerprint(job, data))
    job.journal.record(TEST_IMAGES, job.inputs.images.contents(data.test)[:, 0].tolist())


def check_same_test_data(job: FitJob, data: EvalData) -> None:
    what = "test images, their labels or the class names"
    _compare(job, "scored on", _test_fingerprint(job, data), what)


def _test_fingerprint(job: FitJob, data: EvalData) -> str:
    images = job.inputs.images.fingerprint(data.test)
    return fingerprint(images, data.targets[data.test], *data.task.classes)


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
