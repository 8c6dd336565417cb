"""The pick command."""

import numpy as np

from feature_eval._browsing.covering import worth_labelling
from feature_eval._browsing.out_file import new_csv
from feature_eval._browsing.settings import PickSettings
from feature_eval._browsing.sheets import sheet_paths, write_sheets
from feature_eval._browsing.single_files import as_files, copies_folder
from feature_eval._shared.call import Call
from feature_eval._shared.features import Extractor, world_for
from feature_eval._shared.heads import read_head
from feature_eval._shared.opening import choose_source, open_origin, sized
from simclr._config.dataset import DatasetSettings
from simclr._console import command, notice, say, some
from simclr._data.history import is_among
from simclr._data.image_set import ImageSet
from simclr._data.sources.dispatch import source_name
from simclr._errors import UserError
from simclr._export.predictor import read_predictor
from simclr._files import refuse_existing, write_csv
from simclr._inputs import DataSource, EncoderSource


def pick(call: Call) -> None:
    settings, out = call.settings(PickSettings), new_csv(call)
    for path in (*sheet_paths(out, settings.count), copies_folder(out)):
        refuse_existing(path)
    origin = open_origin(call, call.ckpts[0], settings.dataset)
    head = read_head(origin.weights.origin) if read_predictor(origin.weights.origin) else None
    source = choose_source(call, settings.dataset, origin)
    with world_for(settings) as world:
        catalog = source.catalog()
        origin = sized(origin, source, catalog, head, world.device)
        images = source.images(catalog, origin.weights.preprocessing)
        source.show(images)
        known, held_out = origin.weights.history.fitted_on, _held_out(images)
        if head:
            known = np.union1d(known, head.fitted_on)
        if head and not source.is_own:
            held_out = np.union1d(held_out, _held_out_by(origin, settings.dataset))
        rows, is_labelled = _pool(images, known, held_out)
        count = _possible(settings.count, int((~is_labelled).sum()), source)
        features = Extractor(origin.weights, images, world, settings.dataset)(rows)

        def finish() -> None:
            picked = rows[worth_labelling(features, is_labelled, head, count, settings.seed)]
            files = as_files(images, picked, copies_folder(out))
            write_sheets(out, files, images, source)
            write_csv(out, ["path", "label"], ([file, ""] for file in files))

        world.lead(finish)
    if catalog.groups:
        notice(f"{out} has no groups. Add a column `group`, so that no test split divides one")
    how = "the doubtful and the diverse" if head and head.classes else "to cover the clusters"
    say(f"Picked {count:,} of {(~is_labelled).sum():,} images, {how}: {out}")
    say(f"Their pictures, by row: {some(sheet_paths(out, count))}")
    if head:
        say("Fill in the labels, add those rows to your earlier labels, and fit again.")
    else:
        words = ("--ckpt", origin.name, "--data", out)
        say(f"Fill in the labels, then: {command('python', '-m', 'feature_eval.linear', *words)}")


def _held_out(images: ImageSet) -> np.ndarray:
    """The digests of the validation and test images."""
    return np.unique(images.contents(np.union1d(images.splits.valid, images.splits.test)))


def _held_out_by(origin: EncoderSource, given: DatasetSettings) -> np.ndarray:
    """Those of a classifier's own data. Its file knows only the images that it was fitted on."""
    machine = DatasetSettings(**given.model_dump(include={"cache", "cache_gb", "num_workers"}))
    try:
        own = DataSource.choose(machine, ["dataset.unlabeled"], None, origin)
        return _held_out(own.images(own.catalog(), origin.weights.preprocessing))
    except UserError:
        notice(
            f"the data that {origin.name} was fitted on cannot be read now, so its validation and "
            "test images may be among the picks"
        )
        return np.empty(0, np.int64)


def _pool(
    images: ImageSet, known: np.ndarray, held_out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One row for each different image that may be trained on, and whether it has a label."""
    contents, has_label = images.contents(), images.strata >= 0
    if sets := images.catalog.label_sets:
        has_label |= (sets.marks >= 0).any(axis=1)
    rows = np.union1d(images.splits.train, images.splits.unlabeled)
    rows = rows[~is_among(contents[rows], held_out)]
    rows = np.sort(rows[np.unique(contents[rows, 1], return_index=True)[1]])
    return rows, is_among(contents[rows], np.union1d(known, contents[has_label]))


def _possible(wanted: int, available: int, source: DataSource) -> int:
    if not available:
        raise UserError(
            f"every image of {source_name(source.settings)} is labelled already, or is for "
            "validation or testing. Give --data images without labels. If its folders or labels "
            "are not the classes that you want, set dataset.labels=none."
        )
    if available < wanted:
        notice(f"count is {wanted:,}, but only {available:,} different images are left to label")
    return min(wanted, available)
