"""Settles the head of the kept weights, scores the test split, and saves and reports."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from feature_eval._finetuning.judging import outputs_of, rates_in, scores_of
from feature_eval._finetuning.plan import Plan
from feature_eval._shared.results import say_how_to_predict, say_scores, write_results
from simclr._console import say
from simclr._engine.distributed import World
from simclr._engine.run import Run


def finish(run: Run[Any], plan: Plan, world: World) -> dict[str, Any]:
    labels, folder = plan.labels, run.folder
    with run.evaluating() as step:

        def outputs_on(rows: np.ndarray) -> Tensor:
            """Without autocast, as the saved model will be used."""
            return outputs_of(plan, lambda x: plan.method(step.laid_out(x)), rows, world)

        validation = _settle_head(plan, run.clock.step, outputs_on, world)
        has_test = len(labels.test) > 0
        results = scores_of(plan, outputs_on(labels.test), labels.test, world) if has_test else {}
    plan.method.eval()
    if plan.probe and has_test:
        labels = replace(labels, near_copies=plan.probe.near_copies())
    results |= {
        "n_train": len(labels.train),
        "n_validation": len(labels.valid),
        **labels.test_counts(),
        "selected": {"step": run.clock.step},
        "selected_on": "validation images" if len(labels.valid) else "nothing: the last step",
        **({"validation": validation} if validation else {}),
        **({"probe": _probe_results(plan)} if plan.is_from_probe else {}),
    }
    written = world.lead(lambda: write_results(folder.path, results))
    run.save_final(folder.model)
    _say_results(plan, results, folder.path)
    return written


def _settle_head(
    plan: Plan, kept_step: int, outputs_on: Callable[[np.ndarray], Tensor], world: World
) -> dict[str, float]:
    """Gives the kept step's scores on the validation images, before those shape the head."""
    valid, task = plan.labels.valid, plan.labels.task
    if not len(valid):
        return {}
    if plan.probe and kept_step == 0:  # the labels that were held out can now be learnt too
        plan.take_head(plan.probe.on_all_labels.fitted.head)
        return rates_in(plan.probe.start.results)
    outputs = outputs_on(valid)
    if plan.origin and task.classes:
        calibration = world.lead(lambda: task.calibration(outputs, plan.labels.targets[valid]))
        plan.take_head(plan.head().calibrated(calibration))
    return rates_in(scores_of(plan, outputs, valid, world))


def _probe_results(plan: Plan) -> dict[str, Any]:
    assert plan.probe
    found, labels = plan.probe.on_all_labels.results, plan.labels
    kept = {key: found[key] for key in ("n_train", "selected")}
    test = rates_in(found) if len(labels.test) else {}
    valid = {"validation": rates_in(plan.probe.start.results)} if len(labels.valid) else {}
    return test | kept | valid


def _say_results(plan: Plan, results: dict[str, Any], folder: Path) -> None:
    task, probe, step = plan.labels.task, results.get("probe"), results["selected"]["step"]
    if results["n_test"]:
        name = "from scratch" if plan.settings.from_scratch else plan.origin and plan.origin.name
        size = (
            " at {} x {} px".format(*plan.images.preprocessing.input_shape) if plan.images else ""
        )
        rows = [((name or "your model") + size, results)]
        say_scores("Fine-tune", [*rows, ("  its linear probe", probe)] if probe else rows)
    if step == 0:
        say(
            "No step beat the linear probe on the validation images, so the probe is kept. More "
            "labels, a longer run or another learning_rate may change that."
        )
    elif probe:
        splits = {"validation": (results.get("validation", {}), probe.get("validation", {}))}
        gaps = [
            f"{task.gap_format.format(ours[task.headline] - theirs[task.headline])} on {split}"
            for split, (ours, theirs) in (splits | {"test": (results, probe)}).items()
            if task.headline in theirs
        ]
        if gaps:
            say(f"Against the linear probe: {', '.join(gaps)}.")
    say(f"Kept the weights of step {step:,}. Results: {folder}")
    if plan.origin:
        say_how_to_predict(folder)
