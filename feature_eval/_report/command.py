"""The report command."""

import numpy as np

from feature_eval._probing.subject import Subject
from feature_eval._report import sections, verdict
from feature_eval._report.findings import Survey, probe_by_labels, view_matching
from feature_eval._report.markup import page, tag
from feature_eval._shared.call import Call
from feature_eval._shared.fairness import without_fitted
from feature_eval._shared.features import Extractor
from feature_eval._shared.labels import Labels
from feature_eval._shared.opening import choose_source, open_origin
from feature_eval._shared.settings import LinearSettings, ReportSettings
from feature_eval._tasks import TASKS
from simclr._interface.commands import UserError, refuse_existing, say, unused_path, write_text
from simclr._interface.data import ImageSet
from simclr._interface.encoders import Origin, Source
from simclr._interface.training import World, choose_device, job_size, joined

_FEWEST_IMAGES, _FEWEST_HELD_OUT = 4, 50


def report(call: Call) -> None:
    settings = call.settings(ReportSettings)
    if job_size() > 1:
        raise UserError("the report is made by one process. Run it with python, not torchrun.")
    if call.out:
        refuse_existing(call.out)
    with joined(choose_device(settings.device)) as world:
        _write_report(call, settings, world)


def _write_report(call: Call, settings: ReportSettings, world: World) -> None:
    origin = open_origin(call, call.ckpts[0], settings.dataset)
    source, weights = choose_source(call, settings.dataset, origin), origin.weights
    kind = TASKS[settings.task]
    images = source.images(kind.prepared(source.catalog()), weights.preprocessing)
    source.show(images)
    everything = np.sort(np.concatenate(list(images.splits.named().values())))
    if len(everything) < _FEWEST_IMAGES:
        raise UserError(f"a report needs at least {_FEWEST_IMAGES} images. Give more as --data.")

    try:
        labels = Labels.of(images, kind, source, origin)
        labels.check()
        labels = without_fitted(labels, weights.history.fitted_on)
    except UserError as why:
        held_out = _held_out(images, origin, source)
        is_enough = len(held_out) >= _FEWEST_HELD_OUT
        rates = view_matching(weights, images, held_out if is_enough else everything, world.device)
        found = verdict.without_labels(*rates, is_enough, str(why))
        label_curve = mistakes = sections.NOTHING
    else:
        subject = Subject(weights, images, labels, world)
        outcome, curve = probe_by_labels(subject, LinearSettings(**dict(settings)))
        found, label_curve = verdict.with_labels(curve), sections.label_curve(curve, labels.task)
        mistakes = sections.mistakes(images, labels, outcome)

    survey = Survey.of(images, Extractor(weights, images, world, settings.dataset))
    title = f"SimCLR report: {origin.name}"
    text = page(
        title,
        tag("h1", title),
        sections.verdict(found),
        label_curve,
        sections.curves(origin),
        sections.views(origin, images, everything),
        sections.neighbours(images, survey),
        sections.image_map(images, survey),
        mistakes,
        sections.oddities(images, survey),
        sections.settings(origin, images),
    )
    out = call.out or unused_path(origin.default_out("report.html"))
    write_text(out, text)
    say(f"{found.title} {found.sentences[0]}")
    say(f"Report: {out}")


def _held_out(images: ImageSet, origin: Origin, source: Source) -> np.ndarray:
    """The images that the run is known not to have trained on."""
    if not (source.is_own and origin.run):
        return images.splits.train[:0]
    names = {*(origin.run.recorded("validation") or ()), *(source.past.recorded_test or ())}
    rows = np.flatnonzero([name in names for name in images.catalog.names])
    given_test = np.setdiff1d(images.splits.test, images.splits.made_test)
    readable = np.flatnonzero(images.store.facts["bands"] > 0)
    return np.intersect1d(np.union1d(rows, given_test), readable)
