"""The report command."""

import numpy as np

from feature_eval._probing.subject import Subject, rivals_of
from feature_eval._report import public, sections, verdict
from feature_eval._report.findings import Survey, probe_by_labels, view_matching
from feature_eval._report.markup import page, tag
from feature_eval._shared.call import Call
from feature_eval._shared.fairness import without_fitted
from feature_eval._shared.features import Extractor, world_for
from feature_eval._shared.labels import Labels
from feature_eval._shared.opening import choose_source, open_origin, sized
from feature_eval._shared.settings import LinearSettings, ReportSettings
from feature_eval._tasks import TASKS
from simclr._console import say
from simclr._data.image_set import ImageSet
from simclr._engine.distributed import World, job_size
from simclr._errors import UserError
from simclr._files import refuse_existing, unused_path, write_text
from simclr._inputs import DataSource, EncoderSource
from simclr._models.architecture import is_hub_name

_FEWEST_IMAGES, _FEWEST_HELD_OUT = 4, 50


def report(call: Call) -> None:
    settings = call.settings(ReportSettings)
    if job_size() > 1:
        raise UserError("the report is made by one process. Run it with python, not torchrun.")
    if call.out:
        refuse_existing(call.out)
    with world_for(settings) as world:
        _write_report(call, settings, world)


def _write_report(call: Call, settings: ReportSettings, world: World) -> None:
    origin = open_origin(call, call.ckpts[0], settings.dataset)
    source, kind = choose_source(call, settings.dataset, origin), TASKS[settings.task]
    catalog = kind.prepared(source.catalog())
    origin = sized(origin, source, catalog, None, world.device)
    # With starting weights, a gain over random ones would be theirs, and not this run's.
    weights, rivals = origin.weights, rivals_of(origin.weights, is_start_enough=True)
    images = source.images(catalog, weights.preprocessing)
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
        rows = held_out if is_enough else everything
        marks = view_matching({"own": weights, **rivals}, images, rows, world.device)
        found = verdict.without_labels(marks.pop("own"), marks, is_enough, str(why))
        label_curve = mistakes = sections.NOTHING
    else:
        subject = Subject(weights, images, labels, world)
        probing = LinearSettings(**{key: value for key, value in settings if key != "public"})
        curve = probe_by_labels(subject, probing, rivals)
        contenders, advice = _against_public(settings.public, subject, source, probing)
        found = verdict.with_labels(curve, labels.task)._replace(advice=advice)
        found = verdict.with_known_labels(found, labels.known)
        label_curve = sections.label_curve(curve, contenders, weights, labels.task)
        mistakes = sections.mistakes(images, labels, curve[-1])
    if weights.settings.get("fine_tune_from") and "start" not in rivals:
        found = verdict.without_its_start(found)

    survey = Survey.of(images, Extractor(weights, images, world, settings.dataset))
    title = f"SimCLR report: {origin.name}"
    text = page(
        title,
        tag("h1", title),
        sections.verdict(found),
        label_curve,
        sections.curves(origin),
        sections.views(origin, images, everything),
        sections.neighbours(images, survey, kind),
        sections.image_map(images, survey),
        mistakes,
        sections.oddities(images, survey),
        sections.settings(origin, images),
    )
    out = call.out or unused_path(origin.default_out("report.html"))
    write_text(out, text)
    say(f"{found.title} {found.sentences[0]}")
    if found.advice:
        say(found.advice)
    say(f"Report: {out}")


def _against_public(
    choice: str, subject: Subject, source: DataSource, settings: LinearSettings
) -> tuple[list[public.Contender], str]:
    if choice.lower() == "none" or (choice == "auto" and subject.weights.is_public):
        return [], ""
    try:
        contenders = public.compare(subject, public.open_public(choice, subject, source), settings)
    except UserError as error:
        if choice != "auto" and not is_hub_name(choice):
            raise UserError(f"public: {error}") from error
        return [], f"This report could not compare with a public encoder: {error}"
    return contenders, verdict.advice(contenders, subject.labels.task)


def _held_out(images: ImageSet, origin: EncoderSource, source: DataSource) -> np.ndarray:
    """The images that the run is known not to have trained on."""
    if not (source.is_own and origin.run):
        return images.splits.train[:0]
    names = {*(origin.run.recorded("validation") or ()), *(source.past.recorded_test or ())}
    rows = np.flatnonzero([name in names for name in images.catalog.names])
    given_test = np.setdiff1d(images.splits.test, images.splits.made_test)
    readable = np.flatnonzero(images.store.facts["bands"] > 0)
    return np.intersect1d(np.union1d(rows, given_test), readable)
