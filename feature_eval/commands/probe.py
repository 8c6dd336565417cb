"""The commands `linear` and `knn`."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from feature_eval.analysis.suspects import SUSPECTS, Suspect, find_suspects, write_suspects
from feature_eval.core.call import Call
from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData
from feature_eval.core.familiarity import ENOUGH_ROWS, fit_novelty_detector
from feature_eval.core.feature_files import open_feature_files
from feature_eval.core.features import EncoderFeatures, inference_world
from feature_eval.core.groups import GroupData
from feature_eval.core.head import Head, read_head
from feature_eval.core.inputs import (
    Inputs,
    choose_source,
    encoder_with_data,
    labels_for,
    open_encoder,
    open_inputs,
    restoring_modules,
    with_fixed_size,
)
from feature_eval.core.novelty import Novelty
from feature_eval.core.output import (
    RESULTS,
    check_out,
    print_how_to_predict,
    print_results,
    save_result,
    write_results_json,
)
from feature_eval.core.result import name_with_size
from feature_eval.core.settings import KnnSettings, LinearSettings, ProbeSettings
from feature_eval.core.tasks import TASKS
from feature_eval.probing.baselines import baseline_features
from feature_eval.probing.protocol import Probe, run_probe
from feature_eval.probing.score import score_file, score_saved
from simclr.data.history import History
from simclr.data.image_set import sample
from simclr.engine.distributed import World
from simclr.io.console import print_notes, say
from simclr.io.errors import UserError
from simclr.io.files import unused_path
from simclr.io.run_folder import MODEL, RUNS, RunFolder
from simclr.io.tensor_files import save_tensors
from simclr.models.loading import adjusted
from simclr.models.weights import Weights
from simclr.training.inputs import EncoderSource

_TITLES = {"linear": "Linear probe", "knn": "kNN"}
_FILES = (RESULTS, MODEL, "splits.json", "confusion.png", SUSPECTS)


class _Probed(NamedTuple):
    """A probe of an encoder, with what is saved beside its head."""

    probe: Probe
    novelty: Novelty | None = None
    suspects: list[Suspect] | None = None


def linear(call: Call, train_file: Path | None, test_file: Path | None) -> dict[str, Any]:
    """Fits a linear head on frozen features, or with `score_only` scores a saved one."""
    settings = call.settings(LinearSettings)
    _check_inputs(call, settings, train_file, test_file, needs_train=not settings.score_only)
    head = read_head(settings.head, call.named_task(settings)) if settings.head else None
    with (
        restoring_modules(call.ckpts),
        inference_world(settings.device, settings.precision) as world,
    ):
        world.on_rank_zero(lambda: check_out(call.out, _FILES))
        if settings.score_only and test_file:
            return world.on_rank_zero(lambda: score_file(call, settings, test_file, head))
        if settings.score_only:
            return score_saved(call, settings, world, head, settings.by_group)
        if train_file and test_file:
            return _probe_files("linear", call, settings, (train_file, test_file), world, head)
        return _probe_encoders("linear", call, settings, world, head)


def knn(call: Call, train_file: Path | None, test_file: Path | None) -> dict[str, Any]:
    """Lets the nearest training images vote."""
    settings = call.settings(KnnSettings)
    _check_inputs(call, settings, train_file, test_file, needs_train=True)
    with (
        restoring_modules(call.ckpts),
        inference_world(settings.device, settings.precision) as world,
    ):
        world.on_rank_zero(lambda: check_out(call.out, _FILES))
        if train_file and test_file:
            return _probe_files("knn", call, settings, (train_file, test_file), world, None)
        return _probe_encoders("knn", call, settings, world, None)


def _probe_encoders(
    name: str, call: Call, settings: ProbeSettings, world: World, initial_head: Head | None
) -> dict[str, Any]:
    """Probes each `--ckpt`. All are judged on the data and split of the first that has any."""
    encoders = [open_encoder(call, ckpt, settings.dataset) for ckpt in call.ckpts]
    source = choose_source(call, settings.dataset, encoders, initial_head)
    source = replace(source, keeps_own_size=not initial_head)
    if settings.input_sizes:
        encoders = [_at_size(x, side, settings) for x in encoders for side in settings.input_sizes]
    inputs = open_inputs(
        encoders,
        source,
        labels_for(settings.task, source.settings),
        world.device,
        head=initial_head,
    )
    data = EvalData.open(inputs, TASKS[settings.task], purpose="evaluate")
    print_notes(data.notes)
    probes = [
        _probe_encoder(each, inputs, data, settings, world, initial_head)
        for each in inputs.encoders
    ]
    out = call.out or unused_path(encoder_with_data(encoders).default_out(name))
    return world.on_rank_zero(lambda: _save_all(name, probes, inputs, out))


def _probe_encoder(
    encoder: EncoderSource,
    inputs: Inputs,
    data: EvalData,
    settings: ProbeSettings,
    world: World,
    initial_head: Head | None,
) -> _Probed:
    weights, images = encoder.weights, inputs.images_for(encoder)
    start = initial_head.history if initial_head and not settings.converges else History()
    data = data.for_encoder(weights.history | start)
    features = EncoderFeatures(weights, images, world, settings.dataset)
    baselines = {}
    if settings.baselines:
        baselines = baseline_features(weights, images, world, settings.dataset)
    if settings.by_group:
        data = GroupData.over(data)
        baselines.pop("pixels", None)  # those of whole slides would fill memory
    probe = run_probe(features, data, settings, world, baselines, initial_head)
    about = {"ckpt": encoder.name, "input_shape": [*weights.preprocessing.input_shape]}
    probe = probe._replace(result=probe.result.with_details(**about))
    if not probe.head:
        return _Probed(probe)
    seen = probe.data.as_images()
    unlabelled = sample(seen.unlabeled, min(max(0, ENOUGH_ROWS - len(seen.train)), len(seen.test)))
    novelty = fit_novelty_detector(features, seen, np.union1d(seen.train, unlabelled), world)
    suspects = None
    if not settings.by_group:
        suspects = world.on_rank_zero(lambda: find_suspects(features, seen, settings.seed))
    return _Probed(probe, novelty, suspects)


def _save_all(name: str, probed: list[_Probed], inputs: Inputs, out: Path) -> dict[str, Any]:
    """Saves one probe in `out`, or each of several in a numbered folder there."""
    pairs, images, saved = list(zip(inputs.encoders, probed, strict=True)), inputs.images, []
    named = [
        (name_with_size(encoder.name, encoder.weights), x.probe.result) for encoder, x in pairs
    ]
    print_results(_TITLES[name], named)
    for number, (encoder, (probe, novelty, suspects)) in enumerate(pairs, 1):
        folder = out / str(number) if len(pairs) > 1 else out
        check_out(folder, [RESULTS])
        RunFolder(folder).record_splits(images.names(images.splits.made_test), [])
        if probe.head:
            Classifier(inputs.source.recorded_in(encoder.weights), probe.head, novelty).save(folder)
        write_suspects(folder, suspects, images.manifest.names)
        saved.append(_save_with_curves(folder, probe))
    if len(saved) > 1:
        say(f"Results: {out}")
        return write_results_json(out, {"comparison": saved})
    _print_selection(saved[0])
    if (head := probed[0].probe.head) and not inputs.encoders[0].weights.is_custom:
        print_how_to_predict(out, *([] if head.query is None else ["level=group"]))
    return saved[0]


def _probe_files(
    name: str,
    call: Call,
    settings: ProbeSettings,
    files: tuple[Path, Path],
    world: World,
    initial_head: Head | None,
) -> dict[str, Any]:
    """Probes feature files. One process does it all, since nothing is embedded."""

    def alone() -> dict[str, Any]:
        features, data = open_feature_files(
            *files, TASKS[settings.task], settings.dataset, initial_head, not settings.converges
        )
        print_notes(data.notes)
        data = GroupData.over(data) if settings.by_group else data
        probe = run_probe(features, data, settings, World(world.device), initial_head=initial_head)
        print_results(_TITLES[name], [(str(files[0]), probe.result)])
        out = call.out or unused_path(RUNS / "eval" / name)
        if probe.head:
            save_tensors(probe.head.to_content(), RunFolder(out).model)
        _print_selection(saved := _save_with_curves(out, probe))
        return saved

    return world.on_rank_zero(alone)


def _check_inputs(
    call: Call, settings: ProbeSettings, train: Path | None, test: Path | None, needs_train: bool
) -> None:
    has_files = bool(test and (train or not needs_train))
    if bool(call.ckpts) == bool(train or test) or not (call.ckpts or has_files):
        raise UserError("give either --ckpt, or both --train-features and --test-features.")
    if has_files and (settings.input_sizes or "dataset.source" in call.layer):
        raise UserError("feature files hold no images. Drop --data and input_sizes, or use --ckpt.")


def _at_size(encoder: EncoderSource, side: int, settings: ProbeSettings) -> EncoderSource:
    def resized(weights: Weights) -> Weights:
        shape = (side, side, weights.architecture.bands)
        return adjusted(weights, settings.dataset.updated(input_shape=shape))

    return replace(encoder, weights=with_fixed_size(encoder.weights.mapped(resized)))


def _save_with_curves(folder: Path, probe: Probe) -> dict[str, Any]:
    saved = save_result(folder, probe.result)
    with SummaryWriter(str(folder)) as board:
        for name, step, value in probe.curves:
            board.add_scalar(name, value, step)
    return saved


def _print_selection(saved: dict[str, Any]) -> None:
    params = ", ".join(
        f"{name} {value if isinstance(value, str) else format(value, 'g')}"
        for name, value in saved["selected"].items()
    )
    say(f"Used {params} (picked on: {saved['selected_on']}). Results: {saved['out']}")
