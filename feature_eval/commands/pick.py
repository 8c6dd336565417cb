"""The command `pick`: the images that are most worth labelling."""

from pathlib import Path

import numpy as np

from feature_eval.analysis.contact_sheets import sheet_paths, write_sheets
from feature_eval.analysis.image_files import as_files, copies_folder
from feature_eval.analysis.kmeans import pick_by_kmeans
from feature_eval.core.call import Call
from feature_eval.core.features import EncoderFeatures, inference_world
from feature_eval.core.head import head_beside
from feature_eval.core.inputs import choose_source, open_encoder, open_inputs
from feature_eval.core.output import new_csv
from feature_eval.core.settings import PickSettings
from simclr.config.dataset import DatasetSettings
from simclr.data.history import is_among
from simclr.data.image_set import ImageSet
from simclr.data.splits import split_units
from simclr.ingest.dispatch import source_name
from simclr.io.console import command, notice, say, some
from simclr.io.errors import UserError
from simclr.io.files import refuse_existing, write_csv
from simclr.manifest import TEST, TRAIN
from simclr.training.inputs import DataSource, EncoderSource


def pick(call: Call) -> None:
    settings, out = call.settings(PickSettings), new_csv(call.out)
    for path in (*sheet_paths(out, settings.count), copies_folder(out)):
        refuse_existing(path)
    encoder = open_encoder(call, call.ckpts[0], settings.dataset)
    head = head_beside(encoder.weights.origin)
    source = choose_source(call, settings.dataset, [encoder])
    with inference_world(settings.device, settings.precision) as world:
        inputs = open_inputs(
            [encoder],
            source,
            lambda manifest: manifest,
            world.device,
            head=head,
            may_adapt_input=not head,
        )
        images, held_out = inputs.images, _held_out(inputs.images)
        if head and not source.is_own:
            held_out = np.union1d(held_out, _held_out_by(encoder, settings.dataset))
        rows, is_labelled = _pool(images, inputs.history.fitted_on, held_out)
        available = int((~is_labelled).sum())
        count = _possible(settings.count, available, source)
        units = split_units(images.manifest, images.families)[rows]
        test = _random_test(units, is_labelled, int(settings.test_share * count), settings.seed)
        is_free = ~np.isin(units, units[test])
        test, rows, is_labelled = rows[test], rows[is_free], is_labelled[is_free]
        count = min(count - len(test), int((~is_labelled).sum()))
        store = EncoderFeatures(inputs.encoders[0].weights, images, world, settings.dataset)
        features = store.embed(rows)

        def finish() -> None:
            picked = rows[pick_by_kmeans(features, is_labelled, head, count, settings.seed)]
            picked, splits = np.append(picked, test), [TRAIN] * count + [TEST] * len(test)
            files = as_files(images, picked, copies_folder(out))
            write_sheets(out, files, images, source)
            columns = {"path": files, "label": [""] * len(picked)}
            if groups := images.manifest.groups:  # so that no later split divides one
                columns["group"] = [groups[row] for row in picked.tolist()]
            columns["split"] = splits
            write_csv(out, list(columns), zip(*columns.values(), strict=True))

        world.on_rank_zero(finish)
    how = "the doubtful and the diverse" if head and head.task.classes else "to cover the clusters"
    tested = f", and {len(test):,} at random to test on" * bool(len(test))
    say(f"Picked {count:,} of {available:,} images, {how}{tested}: {out}")
    say(f"Their pictures, by row: {some(sheet_paths(out, count + len(test)))}")
    say(f"Fill in the labels, then: {_next_command(encoder, source, out, bool(head))}")


def _next_command(encoder: EncoderSource, source: DataSource, out: Path, is_fitted: bool) -> str:
    """A fit on the new list, and on the lists that a classifier has had."""
    earlier, data = encoder.weights.settings, list[object]([out])
    if is_fitted:
        data[:0] = [
            earlier.get("dataset.source", "EARLIER"),
            *earlier.get("dataset.more_sources", ()),
        ]
    if source.settings.source and not (is_fitted and source.is_own):
        data += ["--unlabeled", source.settings.source]
    return command("python", "-m", "feature_eval.fit", "--data", *data, "--ckpt", encoder.name)


def _random_test(units: np.ndarray, is_labelled: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Places for testing: at random, from at most a fifth of the groups that have no label."""
    generator = np.random.default_rng(seed)
    free = generator.permutation(np.setdiff1d(units, units[is_labelled]))
    if len(set(units)) < len(units):
        free = free[: min(count, max(len(free) // 5, len(free) > 1))]
    return generator.permutation(np.flatnonzero(np.isin(units, free)))[:count]


def _held_out(images: ImageSet) -> np.ndarray:
    """The digests of the validation and test images."""
    return np.unique(images.contents(np.union1d(images.splits.valid, images.splits.test)))


def _held_out_by(encoder: EncoderSource, given: DatasetSettings) -> np.ndarray:
    """The same for a classifier's own data. Its file knows only its training images."""
    machine = DatasetSettings(**given.model_dump(include={"cache", "cache_gb", "num_workers"}))
    try:
        own = DataSource.choose(machine, ["dataset.unlabeled"], None, encoder)
        return _held_out(own.images(own.manifest(), encoder.weights.preprocessing))
    except UserError:
        notice(
            f"the data that {encoder.name} was fitted on cannot be read now, so its validation and "
            "test images may be among the picks"
        )
        return np.empty(0, np.int64)


def _pool(
    images: ImageSet, known: np.ndarray, held_out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One row of each family of copies that may be trained on, and whether it has a label."""
    contents, has_label = images.contents(), images.strata >= 0
    if sets := images.manifest.label_sets:
        has_label |= (sets.marks >= 0).any(axis=1)
    rows = np.union1d(images.splits.train, images.splits.unlabeled)
    families = images.families
    units = split_units(images.manifest, families)
    rows = rows[~np.isin(units[rows], units[is_among(contents, held_out)])]
    rows = np.sort(rows[np.unique(families[rows], return_index=True)[1]])
    return rows, np.isin(families[rows], families[has_label | is_among(contents, known)])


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
