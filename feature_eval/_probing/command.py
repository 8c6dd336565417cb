"""The linear and knn commands."""

from dataclasses import replace
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any, TypeGuard

from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from feature_eval._groups.labels import GroupLabels, score_groups
from feature_eval._groups.pooling import note_other_level
from feature_eval._probing.files import open_feature_files, warn_of_divided_groups
from feature_eval._probing.pooled import probe_encoder_on_groups, probe_groups
from feature_eval._probing.protocol import Outcome, label_draws
from feature_eval._probing.subject import Subject, probe_features, rivals_of
from feature_eval._shared.call import Call
from feature_eval._shared.fairness import with_near_copies, without_fitted
from feature_eval._shared.features import world_for
from feature_eval._shared.heads import Head, read_head
from feature_eval._shared.labels import Labels
from feature_eval._shared.opening import borrowing, choose_source, open_origin, sized
from feature_eval._shared.results import (
    RESULTS,
    check_out,
    name_with_size,
    say_how_to_predict,
    say_scores,
    write_results,
)
from feature_eval._shared.scoring import score_head, score_saved
from feature_eval._shared.settings import KnnSettings, LinearSettings, ProbeSettings
from feature_eval._tasks import TASKS
from simclr._console import say, warn
from simclr._data.history import History
from simclr._engine.distributed import World
from simclr._errors import UserError
from simclr._files import unused_path
from simclr._inputs import EncoderSource
from simclr._models.loading import adjusted
from simclr._models.weights import Weights
from simclr._runs.run_folder import RUNS, RunFolder
from simclr._tensor_files import save_tensors

_TITLES = {"linear": "Linear probe", "knn": "kNN"}


def probe(kind: str, call: Call, train_file: Path | None, test_file: Path | None) -> dict[str, Any]:
    settings = call.settings(LinearSettings) if kind == "linear" else call.settings(KnnSettings)
    head_name = settings.head if isinstance(settings, LinearSettings) else None
    score_only = isinstance(settings, LinearSettings) and settings.score_only
    has_files = bool(test_file and (train_file or score_only))
    if bool(call.ckpts) == bool(train_file or test_file) or not (call.ckpts or has_files):
        raise UserError("give either --ckpt, or both --train-features and --test-features.")
    if has_files and (settings.input_sizes or "dataset.source" in call.layer):
        raise UserError("feature files hold no images. Drop --data and input_sizes, or use --ckpt.")
    with borrowing(call.ckpts), world_for(settings) as world:
        world.lead(
            lambda: check_out(call.out, [RESULTS, "model.pt", "splits.json", "confusion.png"])
        )
        if test_file:
            out = call.out or unused_path(RUNS / "eval" / kind)
            if score_only:
                return world.lead(lambda: _score_file(test_file, head_name, settings, out))
            return world.lead(
                lambda: _probe_files(kind, train_file, test_file, settings, out, world)
            )
        if score_only:
            return score_saved(call, settings.dataset, head_name, world, partial(_score, settings))
        return _probe_encoders(kind, call, settings, world)


def _is_by_group(settings: ProbeSettings) -> TypeGuard[LinearSettings]:
    return isinstance(settings, LinearSettings) and settings.level == "group"


def _score(settings: ProbeSettings, head: Head, features: Tensor, labels: Labels) -> dict[str, Any]:
    note_other_level(head, _is_by_group(settings))
    return (score_groups if _is_by_group(settings) else score_head)(head, features, labels)


def _score_file(
    test_file: Path, head_name: str | None, settings: ProbeSettings, out: Path
) -> dict[str, Any]:
    if not head_name:
        raise UserError("score_only has nothing to score. Set head to a probe's output folder.")
    head = read_head(head_name)
    features, labels = open_feature_files(None, test_file, type(head.task), head)
    results = _score(settings, head, features(labels.test).load(head.weight.device), labels)
    say_scores("Saved head", [(head_name, results)])
    say(f"Results: {out}")
    return write_results(out, results)


def _probe_files(
    kind: str, train: Path | None, test: Path, settings: ProbeSettings, out: Path, world: World
) -> dict[str, Any]:
    head = _given_head(settings)
    features, labels = open_feature_files(train, test, TASKS[settings.task], head)
    start = head and head.for_start(labels.task)
    if _is_by_group(settings):
        groups = GroupLabels.over(labels)
        groups.check()
        draws = label_draws(groups, settings)
        outcome = probe_groups(features, groups, settings, start, World(world.device), draws)
    else:
        labels.check()
        warn_of_divided_groups(labels)
        labels = with_near_copies(labels, features(labels.train), features(labels.test))
        if start:
            start.check_width(features(labels.test).width)
        draws = label_draws(labels, settings)
        outcome = probe_features(settings, features, labels, draws, start, world.device)
    say_scores(_TITLES[kind], [(str(train), outcome.results)])
    results = _save(out, outcome, {})
    _say_choice(results)
    return results


def _probe_encoders(kind: str, call: Call, settings: ProbeSettings, world: World) -> dict[str, Any]:
    """All encoders are judged on the data and the split of the first."""
    origins = [open_origin(call, ckpt, settings.dataset) for ckpt in call.ckpts]
    with_data = next((o for o in origins if "dataset.source" in o.weights.settings), origins[0])
    source, head = choose_source(call, settings.dataset, with_data), _given_head(settings)
    histories = [origin.weights.history for origin in origins]
    history = reduce(or_, histories, History(head.fitted_on) if head else History())
    source = replace(source, past=source.past._replace(history=history))
    catalog = TASKS[settings.task].prepared(source.catalog())
    done: list[tuple[EncoderSource, Outcome, list[str]]] = []
    if settings.input_sizes:
        origins = [
            _at_size(each, side, settings) for each in origins for side in settings.input_sizes
        ]
    else:
        origins = [sized(each, source, catalog, head, world.device) for each in origins]
    for origin in origins:
        images = source.images(catalog, origin.weights.preprocessing)
        if not done:
            source.show(images)
        labels = Labels.of(images, TASKS[settings.task], source, origin)
        (GroupLabels.over(labels) if _is_by_group(settings) else labels).check()
        labels = without_fitted(labels, history.fitted_on)
        if settings.has_budget and labels.known:
            warn(
                f"{origin.name} has been trained on {labels.known:,} of these training labels, so "
                "the score does not show what the few that are drawn would give"
            )
        rivals = rivals_of(origin.weights) if settings.baselines else {}
        start = head and head.for_start(labels.task)
        if _is_by_group(settings):
            outcome = probe_encoder_on_groups(
                origin.weights, images, GroupLabels.over(labels), settings, rivals, start, world
            )
        else:
            outcome = Subject(origin.weights, images, labels, world).probe(settings, rivals, start)
        outcome.results |= {"ckpt": origin.name, "input_shape": [*images.preprocessing.input_shape]}
        done.append((origin, outcome, images.names(images.splits.made_test)))

    def finish() -> dict[str, Any]:
        out, saved = call.out or unused_path(with_data.default_out(kind)), []
        rows = [(name_with_size(o.name, o.weights), each.results) for o, each, _ in done]
        say_scores(_TITLES[kind], rows)
        for number, (origin, outcome, made_test) in enumerate(done, 1):
            folder = out / str(number) if len(done) > 1 else out
            check_out(folder, [RESULTS])
            RunFolder(folder).record_splits(made_test, [])
            saved.append(_save(folder, outcome, source.recorded_in(origin.weights).to_content()))
        if len(saved) > 1:
            say(f"Results: {out}")
            return write_results(out, {"comparison": saved})
        _say_choice(saved[0])
        if kind == "linear" and not origins[0].weights.is_custom:
            say_how_to_predict(out, *["level=group"] * _is_by_group(settings))
        return saved[0]

    return world.lead(finish)


def _at_size(origin: EncoderSource, side: int, settings: ProbeSettings) -> EncoderSource:
    def resized(weights: Weights) -> Weights:
        shape = (side, side, weights.architecture.bands)
        return adjusted(weights, settings.dataset.updated(input_shape=shape))

    return replace(origin, weights=origin.weights.mapped(resized))


def _given_head(settings: ProbeSettings) -> Head | None:
    name = settings.head if isinstance(settings, LinearSettings) else None
    return read_head(name) if name else None


def _save(folder: Path, outcome: Outcome, encoder: dict[str, Any]) -> dict[str, Any]:
    if head := outcome.fitted.head:
        save_tensors(encoder | head.to_content(), RunFolder(folder).model)
    results = write_results(folder, outcome.results)
    with SummaryWriter(str(folder)) as board:
        for name, step, value in outcome.curves:
            board.add_scalar(name, value, step)
    return results


def _say_choice(results: dict[str, Any]) -> None:
    choice = ", ".join(
        f"{name} {value if isinstance(value, str) else format(value, 'g')}"
        for name, value in results["selected"].items()
    )
    say(f"Used {choice} (picked on: {results['selected_on']}). Results: {results['out']}")
