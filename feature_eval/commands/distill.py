"""The command `distill`: a small model learns from a classifier, on images without labels."""

import json
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from feature_eval.core.call import Call
from feature_eval.core.features import EncoderFeatures
from feature_eval.core.output import RESULTS, print_how_to_predict, print_results, save_result
from feature_eval.core.settings import DistillSettings
from feature_eval.reporting.pages import REPORT, comparison_table, write_student_page
from feature_eval.search.rounds import EarlierFit
from feature_eval.train.distill.judging import compared, finished_student
from feature_eval.train.distill.plan import Plan, make_plan, open_distill_data
from simclr.engine import planning
from simclr.engine.devices import choose_frozen_precision
from simclr.engine.distributed import World
from simclr.engine.launch import launch
from simclr.engine.resume import Request, locked_run_dir
from simclr.engine.run import Run
from simclr.io.console import say, table
from simclr.io.errors import UserError
from simclr.io.files import read_text, unused_path
from simclr.io.run_folder import MODEL, RUNS


def distill(
    call: Call, resume: bool, started: float, words: tuple[str, ...] = ()
) -> dict[str, Any]:
    """`started` is when the command began, and `words` its line, for the advice on resuming."""
    settings = call.settings(DistillSettings)
    if len(call.ckpts) != 1 or not isinstance(call.ckpts[0], str):
        raise UserError("a student has one teacher. Give the folder of a fit, probe or fine-tune.")
    if resume and not call.out:
        raise UserError("--resume needs --out, the folder of the student to continue.")
    return launch(partial(_run, call, resume, started, words), settings)


def _run(
    call: Call, resume: bool, started: float, words: tuple[str, ...], world: World
) -> dict[str, Any]:
    given, out = call.settings(DistillSettings), call.out
    if not out:
        out = world.on_rank_zero(lambda: unused_path(RUNS / "student"))
        words = words and (*words, "--out", str(out))
    with locked_run_dir(
        Request(given, set(call.layer), out, out, resume, words), MODEL, world
    ) as run_dir:
        if run_dir.saved:
            call = call.with_sources_of(run_dir.settings.dataset)
        settings, fit = (
            planning.with_precision(run_dir.settings, world),
            EarlierFit.among(call.ckpts),
        )
        frozen = choose_frozen_precision(settings.teacher_precision, world.device)
        world = replace(world, frozen_precision=frozen)
        distill_data = open_distill_data(
            call, settings, fit.recorded_splits if fit else None, world
        )
        run_dir.check_inputs(distill_data.fingerprints)
        if run_dir.is_finished:
            say(f"{out} is finished; there is nothing to do.")
            return dict(json.loads(read_text(out / RESULTS)))
        plan = make_plan(
            distill_data, settings, run_dir.folder, None if run_dir.saved else started, world
        )
        say(plan.describe(given, world))
        with Run(plan.training(world), run_dir, world) as run:
            run.train()
            return _finish(run, plan, out, started, world)


def _finish(run: Run, plan: Plan, out: Path, started: float, world: World) -> dict[str, Any]:
    """Calibrates the student, scores it beside its teacher, and saves and prints."""
    (teacher, inputs, data, folds, _), raw = plan.distill_data, plan.student()
    exact, uncached = (
        replace(world, frozen_precision="fp32"),
        plan.settings.dataset.updated(cache=False),
    )
    features = EncoderFeatures(raw.weights, inputs.images, exact, uncached)
    student = finished_student(features, raw.head, data, folds, world)

    def report() -> dict[str, Any]:
        pairs = (features, student.head), (plan.taught, teacher.head)
        ours, theirs = compared(*pairs, data, plan.tested)
        ours = replace(ours, counts=ours.counts | {"n_train": len(plan.teacher_targets.rows)})
        write_student_page(out, ours, theirs, data, inputs.images, student)
        print_results("Student", [(ours.details["name"], ours)])
        say(table(comparison_table(ours, theirs)))
        say(f"They agree on {ours.details['agreement']:.1f}% of them. Report: {out / REPORT}")
        return save_result(out, ours.with_details(seconds=round(time.monotonic() - started, 1)))

    saved = world.on_rank_zero(report)
    run.save_final(out / MODEL, student.beside_weights())
    print_how_to_predict(out)
    return saved
