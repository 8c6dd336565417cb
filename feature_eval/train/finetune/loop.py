"""A fine-tune's training loop and its final scoring. The linear probe competes as step 0."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.novelty import ENOUGH_NOVELTY_ROWS, fit_novelty_detector
from feature_eval.core.output import print_how_to_predict, print_results, save_result
from feature_eval.core.result import Result, evaluate, untested
from feature_eval.core.tasks.task import Task
from feature_eval.train.finetune.plan import Plan
from simclr.data import in_batches, sample
from simclr.engine import Run
from simclr.features import EncoderFeatures, outputs_in_order
from simclr.io.console import say

Metrics = dict[str, float]
Network = Callable[[Tensor], Tensor]
# To replace the probe, a step must beat it by this many points / sqrt(validation images or groups).
_MARGIN = 40


def start_from_probe(plan: Plan) -> Metrics | None:
    """Initialises the head from the probe. Returns its validation scores if it competes."""
    if not (plan.probe and plan.is_from_probe):
        return None
    if plan.method.network.is_standardised:
        plan.method.network.set_feature_statistics(*plan.probe.moments())
    plan.load_head(plan.probe.without_validation.head)
    has_other_objective = plan.settings.balanced or plan.given.loss is not None
    return None if has_other_objective else plan.probe.without_validation.result.metrics


def train(run: Run, plan: Plan, start: Metrics | None) -> None:
    """Trains, and then restores the best weights. `start` is the result of `start_from_probe`."""
    valid, task = plan.data.valid, plan.data.task
    if start and len(valid):
        margin = _MARGIN / len(np.unique(plan.data.independent_units(valid))) ** 0.5
        run.record_initial_evaluation(_logged(start), _score(task, start, margin))
    for values in run.steps():
        if len(valid) and run.is_evaluation_due():
            with run.evaluating() as step:
                outputs = _outputs(plan, partial(step.call, plan.method), valid)
            metrics = _validation_metrics(plan, outputs)
            values |= _logged(metrics)
            run.record_evaluation(_score(task, metrics))
    if len(valid) and run.best.score > -math.inf and run.best.step < run.clock.step:
        run.restore_best()


def finish(run: Run, plan: Plan) -> dict[str, Any]:
    """Calibrates the head, scores the test split, and saves and prints the results."""
    data, folder, world = plan.data, run.folder, plan.world
    with run.evaluating() as step:

        def network(inputs: Tensor) -> Tensor:
            """Runs without autocast, as the saved model will."""
            return plan.method(step.prepared(inputs))

        validation = _finish_head(plan, run.clock.step, network)
        outputs = _outputs(plan, network, data.test)
    plan.method.eval()
    result = world.on_rank_zero(
        lambda: evaluate(outputs, data) if len(data.test) else untested(data)
    )
    result = result.with_details(
        n_validation=len(data.valid),
        selected={"step": run.clock.step},
        selected_on="validation images" if len(data.valid) else "nothing: the last step",
        **({"validation": validation} if validation else {}),
        **({"probe": _probe_figures(plan)} if plan.is_from_probe else {}),
    )
    saved = world.on_rank_zero(lambda: save_result(folder.path, result))
    run.save_final(folder.model, _novelty(plan))
    _print(plan, result, folder.path)
    return saved


def _finish_head(plan: Plan, kept_step: int, network: Network) -> Metrics:
    """Calibrates the head, and returns the validation scores from before the calibration."""
    valid, task = plan.data.valid, plan.data.task
    if not len(valid):
        return {}
    if plan.probe and kept_step == 0:  # the probe won, so it may now use the validation labels
        plan.load_head(plan.probe.on_all_labels.head)
        return plan.probe.without_validation.result.metrics
    outputs = _outputs(plan, network, valid)
    if plan.encoder and task.classes:
        targets = plan.data.targets[valid]
        calibration = plan.world.on_rank_zero(lambda: task.calibration(outputs, targets))
        plan.load_head(plan.head().calibrated(calibration))
    return _validation_metrics(plan, outputs)


def _outputs(plan: Plan, network: Network, rows: np.ndarray) -> Tensor:
    """The network's outputs in the targets' units. Only rank 0 gets any."""
    batches = in_batches(rows, plan.settings.micro_batch_size)
    parts = list(outputs_in_order(network, plan.feed.plain, batches, plan.world))
    return plan.method.scale.undo(torch.cat(parts or [torch.empty(0)]))


def _validation_metrics(plan: Plan, outputs: Tensor) -> Metrics:
    data, world = plan.data, plan.world
    found = world.on_rank_zero(lambda: data.task.metrics(outputs, data.targets[data.valid]))
    return {name: value for name, value in found.items() if isinstance(value, float)}


def _logged(metrics: Metrics) -> Metrics:
    return {f"validation_{name}": value for name, value in metrics.items()}


def _score(task: Task, metrics: Metrics, margin: float = 0) -> float:
    """Higher is better. Regression is judged by its loss, which otherwise only breaks ties."""
    if not task.classes:
        return -metrics["loss"] * 1e-6
    return metrics[task.main_metric] + (margin or -metrics["loss"] * 1e-6)


def _novelty(plan: Plan) -> dict[str, Any]:
    """The novelty detector, as model.pt stores it."""
    if not (plan.encoder and plan.images and plan.data.task.classes):
        return {}
    weights, uncached = plan.encoder_weights(), plan.settings.dataset.updated(cache=False)
    features = EncoderFeatures(weights, plan.images, plan.world, uncached)
    data = plan.data.for_encoder(weights.history)
    samples = [sample(x, ENOUGH_NOVELTY_ROWS) for x in (data.train, data.valid, data.unlabeled)]
    novelty = fit_novelty_detector(features, data, np.unique(np.concatenate(samples)), plan.world)
    return novelty.to_content() if novelty else {}


def _probe_figures(plan: Plan) -> dict[str, Any]:
    assert plan.probe
    whole, data = plan.probe.on_all_labels.result, plan.data
    test = whole.metrics if len(data.test) else {}
    valid = {"validation": plan.probe.without_validation.result.metrics} if len(data.valid) else {}
    return test | {"n_train": whole.n_train, "selected": whole.details["selected"]} | valid


def _print(plan: Plan, result: Result, folder: Path) -> None:
    task, probe, step = result.task, result.details.get("probe"), result.details["selected"]["step"]
    if result.n_test:
        name = plan.encoder.name if plan.encoder else "your model"
        name = "from scratch" if plan.settings.from_scratch else name
        if plan.images:
            name += " at {} x {} px".format(*plan.images.preprocessing.input_shape)
        baselines = {"probe": plan.probe.on_all_labels.result} if plan.probe and probe else {}
        print_results("Fine-tune", [(name, result.with_baselines(baselines))])
    if step == 0:
        say(
            "No step clearly beat the linear probe on the validation images, so the probe is kept. "
            "More labels, a longer run or another learning_rate may change that."
        )
    elif probe:
        metric, validation = task.main_metric, result.details.get("validation", {})
        pairs = {
            "validation": (validation, probe.get("validation", {})),
            "test": (result.metrics, probe),
        }
        gaps = [
            f"{task.gap_format.format(ours[metric] - theirs[metric])} on {split}"
            for split, (ours, theirs) in pairs.items()
            if metric in theirs
        ]
        if gaps:
            say(f"Against the linear probe: {', '.join(gaps)}.")
    say(f"Kept the weights of step {step:,}. Results: {folder}")
    if plan.encoder:
        print_how_to_predict(folder)
