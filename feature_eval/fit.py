"""From images and a few labels to the best classifier that a time budget allows."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feature_eval.core.call import Call, Location
from simclr.io.command import CKPT_HELP, DATA_HELP, new_parser, run_command
from simclr.io.errors import StoppedError, UserError

if TYPE_CHECKING:
    from feature_eval.core.eval_data import EvalData
    from feature_eval.search.job import FitJob


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.fit", __doc__)
    parser.add_argument(
        "--data", nargs="+", action="extend", metavar="LABELLED", help=f"{DATA_HELP}; or several"
    )
    parser.add_argument("--unlabeled", metavar="SOURCE", help="more images, without labels")
    parser.add_argument(
        "--ckpt",
        nargs="+",
        action="extend",
        help=f"an earlier fit, for a next round; or, in the place of DINOv2, {CKPT_HELP}",
    )
    parser.add_argument("--out", metavar="DIR", help="default: runs/fit")
    parser.add_argument("--resume", action="store_true", help="continue the fit in --out")

    def run(given: argparse.Namespace) -> None:
        started = time.monotonic()
        _run(Call.from_command_line(given).with_unlabeled(given.unlabeled), given.resume, started)

    return run_command(parser, run, argv)


def fit_classifier(
    data: Any,
    unlabeled: Any = None,
    *,
    ckpt: Location | Sequence[Location] | None = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Finds the best classifier that `max_minutes` allow.

    It compares frozen, pretrained and tuned encoders on held-out training labels, and averages the
    best ones. That ensemble is scored on the test split, and saved for `load_classifier`.

    Args:
        data: Labelled images: anything that `--data` takes, a list of such sources, a Dataset, an
            (images, labels) pair, or a dict of those by split.
        unlabeled: More images, without labels.
        ckpt: One or more encoders to start from, in place of DINOv2-small. Give the folder of an
            earlier fit to reuse its encoders and its test split in a next round of labelling.
        out: The output folder. The default is a new one, `runs/fit`.
        resume: Continue the fit in `out`.
        **settings: The command's settings, with a section such as `dataset` given as a dict.

    Returns:
        The content of results.json: scores such as `top1`, `candidates`, `baselines` and `out`.

    Example:
        >>> results = feature_eval.fit_classifier("labelled", "my_images", max_minutes=2)
        >>> classifier = feature_eval.load_classifier(results["out"])
    """
    started = time.monotonic()
    call = Call.from_python(ckpt, data, out, settings).with_unlabeled(unlabeled)
    return _run(call, resume, started)


def _run(call: Call, resume: bool, started: float) -> dict[str, Any]:
    """Opens or resumes the fit. `started` is when the command began, by `time.monotonic`."""
    from feature_eval.core.features import inference_world
    from feature_eval.core.output import RESULTS
    from feature_eval.core.settings import FitSettings
    from feature_eval.search import resume as resuming
    from feature_eval.search.journal import Journal
    from feature_eval.search.opening import open_job
    from feature_eval.search.rounds import EarlierFit
    from feature_eval.train.training import finished_results
    from simclr.io.run_folder import RunFolder

    out = _choose_folder(call, resume)
    journal, is_finished = Journal(out, started), (out / RESULTS).exists()
    must_verify, call = resuming.names_inputs(call), resuming.with_original_settings(call, journal)
    if is_finished and not must_verify:
        return finished_results(out)
    earlier = EarlierFit.among(call.ckpts)
    call = earlier.inherited_by(call) if earlier else call
    settings, folder = call.settings(FitSettings), RunFolder(out)
    with inference_world(settings.device, settings.precision) as world:
        job, data = open_job(call, settings, world, out, journal, earlier)
        folder.lock()
        try:
            resuming.record_or_check_training(call, job, data)
            if is_finished:
                resuming.check_same_test_data(job, data)
                return finished_results(out)
            return _fit(job, data)
        except StoppedError as stop:
            message = f"to go on, run the same command with --out {out} --resume"
            raise StoppedError(message, stop.exit_status - 128) from stop
        finally:
            folder.unlock()


def _fit(job: "FitJob", data: "EvalData") -> dict[str, Any]:
    from feature_eval.core.output import print_how_to_predict, print_results, save_result
    from feature_eval.reporting.pages import REPORT, candidate_table
    from feature_eval.reporting.verdict import refit_sentence
    from feature_eval.search.candidates import try_candidates
    from feature_eval.search.first_stage import begin_search
    from feature_eval.search.last_stage import finish
    from feature_eval.search.resume import record_test_data
    from simclr.io.console import say, table

    # 1. Evaluate the given encoders on held-out training labels.
    search = begin_search(job, data)

    # 2. Make and evaluate further encoders, while the time lasts.
    try_candidates(search)

    # 3. Score the ensemble of the best heads on the test split, and save it with its report.
    result = finish(search, data.test)
    record_test_data(job, data)
    results = save_result(job.out, result.with_details(seconds=round(job.journal.spent, 1)))

    say(f"Candidates, judged by {search.folds.description}")
    say(table(candidate_table(result)))
    print_results("Scored once", [("this classifier", result)])
    if results["n_refitted"]:
        say(refit_sentence(result))
    say(f"It took {results['seconds'] / 60:.1f} minutes. Report: {job.out / REPORT}")
    print_how_to_predict(job.out)
    return results


def _choose_folder(call: Call, resume: bool) -> Path:
    """Refuses a call that cannot work, before anything is read or written."""
    from feature_eval.core.output import check_out
    from feature_eval.core.settings import FitSettings
    from feature_eval.search.candidates import CANDIDATES, check_names
    from feature_eval.search.journal import JOURNAL
    from feature_eval.search.last_stage import OUTPUT_FILES
    from simclr.engine import job_size
    from simclr.io.files import unused_path
    from simclr.io.run_folder import RUNS

    check_names(call.settings(FitSettings))
    if job_size() > 1:
        raise UserError("a fit is made by one process. Run it with python, not torchrun.")
    if not all(isinstance(ckpt, str) for ckpt in call.ckpts):
        raise UserError("fit cannot save your own module in its folder. Give a run as ckpt.")
    if resume and not call.out:
        raise UserError("--resume needs --out, the folder of the fit to continue.")
    is_begun = bool(call.out and (call.out / JOURNAL).exists())
    if is_begun and not resume:
        raise UserError(
            f"{call.out} already holds a fit. Add --resume to continue it, or choose another --out."
        )
    if not is_begun:
        check_out(call.out, [*OUTPUT_FILES, *(each.name for each in CANDIDATES)])
        if "dataset.source" not in call.layer:
            raise UserError("fit needs labelled images. Give them as --data.")
    return call.out or unused_path(RUNS / "fit")


if __name__ == "__main__":
    sys.exit(main())
