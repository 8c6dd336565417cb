"""Train a small, fast model to imitate a classifier, on the unlabelled images."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from feature_eval.core.call import Call, Location, run_call
from simclr.io.command import DATA_HELP, RESUME_HELP, new_parser
from simclr.io.errors import UserError

if TYPE_CHECKING:
    from simclr.engine import World


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.distill", __doc__)
    parser.add_argument(
        "--ckpt", required=True, metavar="DIR", help="the teacher: a fit, a probe or a fine-tune"
    )
    parser.add_argument("--data", metavar="LABELLED", help=f"{DATA_HELP} (default: the teacher's)")
    parser.add_argument("--unlabeled", metavar="SOURCE", help="default: the teacher's")
    parser.add_argument("--out", metavar="DIR", help="default: runs/student")
    parser.add_argument("--resume", action="store_true", help=RESUME_HELP)
    return run_call(parser, _run, argv)


def distill_classifier(
    ckpt: Location,
    data: Any = None,
    unlabeled: Any = None,
    *,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains a small student to match a classifier's outputs and features.

    The student is calibrated, compared with its teacher on the test split, and saved as a
    classifier that `load_classifier` opens.

    Args:
        ckpt: The teacher: the folder of a fit, a probe or a fine-tune.
        data: Labelled images, as for `fit_classifier`. The default is the teacher's.
        unlabeled: More images, without labels. The default is the teacher's.
        out: The output folder. The default is a new one, `runs/student`.
        resume: Continue the distillation in `out`.
        **settings: The command's settings, such as `student` and `max_minutes`.

    Returns:
        The content of results.json: the student's scores, `megabytes` and `images_per_second`,
        the same for its `teacher`, their `agreement` in percent, and the `speedup`.

    Example:
        >>> results = feature_eval.distill_classifier("runs/fit", max_minutes=5)
        >>> print(results["top1"], results["teacher"]["top1"], results["speedup"])
    """
    call = Call.of(ckpt, data, out, settings).with_unlabeled(unlabeled)
    return _run(replace(call, resume=resume))


def _run(call: Call) -> dict[str, Any]:
    from feature_eval.core.settings import DistillSettings
    from simclr.engine import launch_job

    settings = call.settings(DistillSettings)
    if len(call.ckpts) != 1 or not isinstance(call.ckpts[0], str):
        raise UserError("a student has one teacher. Give the folder of a fit, probe or fine-tune.")
    if call.resume and not call.out:
        raise UserError("--resume needs --out, the folder of the student to continue.")
    return launch_job(partial(_train, call), settings)


def _train(call: Call, world: "World") -> dict[str, Any]:
    """The work of each process."""
    from feature_eval.core.output import print_how_to_predict, print_results, save_result
    from feature_eval.core.settings import DistillSettings
    from feature_eval.reporting.pages import REPORT, comparison_table, write_student_page
    from feature_eval.reporting.sections import errors
    from feature_eval.search.job import EarlierFit
    from feature_eval.train.distillation import DistillData, Plan, compared, finished_student
    from feature_eval.train.training import finished_results
    from simclr.engine import Request, Run, choose_frozen_precision, locked_run_dir, with_precision
    from simclr.io.clock import now
    from simclr.io.console import say, table
    from simclr.io.files import unused_path
    from simclr.io.run_folder import MODEL, RUNS

    given, words, started = call.settings(DistillSettings), call.command_line, call.started
    out = call.out or world.on_rank_zero(lambda: unused_path(RUNS / "student"))
    if words and not call.out:
        words = (*words, "--out", str(out))
    request = Request(given, set(call.layer), out, out, call.resume, words)
    with locked_run_dir(request, MODEL, world) as run_dir:
        # 1. Open the teacher and its images.
        if run_dir.saved:
            call = call.with_sources_of(run_dir.settings.dataset)
        settings, fit = with_precision(run_dir.settings, world), EarlierFit.among(call.ckpts)
        precision = choose_frozen_precision(settings.teacher_precision, world.device)
        world = replace(world, frozen_precision=precision)
        opened = DistillData(call, settings, fit.recorded_splits if fit else None, world)
        run_dir.check_inputs(opened.fingerprints)
        if run_dir.is_finished:
            return finished_results(out)

        # 2. Choose the student's initial weights, and compute the teacher's targets.
        plan = Plan(opened, run_dir.folder.path, None if run_dir.saved else started)
        say(plan.describe(given))

        # 3. Train and calibrate the student, and compare it with its teacher.
        with Run(plan.training, run_dir, world) as run:
            run.train()
            student, features = finished_student(plan)

            def report() -> dict[str, Any]:
                ours, theirs = compared(plan, features, student.head)
                write_student_page(out, ours, theirs, errors(plan.images, plan.data, ours, student))
                print_results("Student", [(ours.details["name"], ours)])
                say(table(comparison_table(ours, theirs)))
                agreement, seconds = ours.details["agreement"], now() - started
                say(f"They agree on {agreement:.1f}% of them. Report: {out / REPORT}")
                return save_result(out, ours.with_details(seconds=round(seconds, 1)))

            results = world.on_rank_zero(report)
            run.save_final(out / MODEL, student.beside_weights())
    print_how_to_predict(out)
    return results


if __name__ == "__main__":
    sys.exit(main())
