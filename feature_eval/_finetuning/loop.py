"""Trains from the probe, which stays in the contest for the best weights."""

import math
from functools import partial
from typing import Any

from feature_eval._finetuning.judging import outputs_of, rates_in, scores_of
from feature_eval._finetuning.plan import Plan
from feature_eval._tasks import Task
from simclr._engine.distributed import World
from simclr._engine.run import Run


def begin_with_probe(plan: Plan) -> dict[str, Any] | None:
    """Gives the probe's scores on the validation images, if it is to compete."""
    if not (plan.probe and plan.is_from_probe):
        return None
    if plan.classifier.is_centred:
        plan.classifier.centre_on(*plan.probe.moments())
    plan.take_head(plan.probe.start.fitted.head)
    has_other_aim = plan.settings.balanced or plan.own.loss is not None
    return None if has_other_aim else plan.probe.start.results


def train(run: Run[Any], plan: Plan, start: dict[str, Any] | None, world: World) -> None:
    """Ends on the best weights. `start` has the scores of step 0, if it is to compete."""
    valid, task = plan.labels.valid, plan.labels.task
    if start and len(valid):
        run.note_start(_logged(start), _merit(task, start, wins_ties=True))
    for values in run.steps():
        if len(valid) and run.is_evaluation_due():
            with run.evaluating() as step:
                outputs = outputs_of(plan, partial(step.through, plan.method), valid, world)
            scores = scores_of(plan, outputs, valid, world)
            values |= _logged(scores)
            run.note_evaluation(_merit(task, scores))
    if len(valid) and run.best.score > -math.inf and run.best.step < run.clock.step:
        run.go_back_to_best()


def _logged(scores: dict[str, Any]) -> dict[str, float]:
    return {f"validation_{name}": value for name, value in rates_in(scores).items()}


def _merit(task: Task, scores: dict[str, Any], wins_ties: bool = False) -> float:
    """Numbers go by their loss. For classes it only breaks ties."""
    if not task.classes:
        return float(-scores["loss"] * 1e-6)
    return float(scores[task.headline] - (0 if wins_ties else scores["loss"] * 1e-6))
