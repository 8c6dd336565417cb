"""From images and a few labels to the best classifier that a time budget allows."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from feature_eval.core.call import Call, Location, run_call
from simclr.io.command import CKPT_HELP, DATA_HELP, new_parser

if TYPE_CHECKING:
    from feature_eval.core.eval_data import EvalData
    from feature_eval.search.job import FitJob


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.fit", __doc__)
    data_help = f"{DATA_HELP}; or several"
    ckpt_help = f"an earlier fit, for a next round; or, in the place of DINOv2, {CKPT_HELP}"
    parser.add_argument("--data", nargs="+", action="extend", metavar="LABELLED", help=data_help)
    parser.add_argument("--unlabeled", metavar="SOURCE", help="more images, without labels")
    parser.add_argument("--ckpt", nargs="+", action="extend", help=ckpt_help)
    parser.add_argument("--out", metavar="DIR", help="default: runs/fit")
    parser.add_argument("--resume", action="store_true", help="continue the fit in --out")
    return run_call(parser, _run, argv)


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

    It compares frozen encoders, and trains a network of its own with them as the teacher. Of the
    ensembles that held-out training labels cannot tell from the best, it keeps the smallest. That
    one is scored on the test split, and saved for `load_classifier`.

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
        The content of results.json: scores such as `top1`, and `megabytes`, `images_per_second`,
        `candidates`, `baselines` and `out`.

    Example:
        >>> results = feature_eval.fit_classifier("labelled", "my_images", max_minutes=2)
        >>> classifier = feature_eval.load_classifier(results["out"])
    """
    call = Call.of(ckpt, data, out, settings).with_unlabeled(unlabeled)
    return _run(replace(call, resume=resume))


def _run(call: Call) -> dict[str, Any]:
    from feature_eval.search.opening import start_or_resume

    return start_or_resume(call, _fit)


def _fit(job: "FitJob", data: "EvalData") -> dict[str, Any]:
    from feature_eval.core.output import print_how_to_predict, print_results, save_result
    from feature_eval.reporting.pages import REPORT, candidate_table
    from feature_eval.reporting.verdict import headline, on_larger_model, refit_sentence
    from feature_eval.search.candidates import try_candidates
    from feature_eval.search.last_stage import finish
    from feature_eval.search.search import begin_search
    from simclr.io.console import say, stage, table

    # 1. Evaluate the given encoders on held-out training labels.
    search = begin_search(job, data)

    # 2. Make and evaluate further encoders, while the time lasts.
    try_candidates(search)

    # 3. Score the chosen ensemble on the test split, and save it with its report.
    with stage("testing"):
        result = finish(search, data.test)
    job.record_test_data(data)
    results = save_result(job.out, result.with_details(seconds=round(job.journal.spent, 1)))

    say(f"Candidates, judged by {search.folds.description}")
    say(table(candidate_table(result)))
    print_results("Scored once", [("this classifier", result)])
    say("\n".join([headline(result), *on_larger_model(result)]))
    if results["n_refitted"]:
        say(refit_sentence(result))
    say(f"It took {results['seconds'] / 60:.1f} minutes. Report: {job.out / REPORT}")
    print_how_to_predict(job.out)
    return results


if __name__ == "__main__":
    sys.exit(main())
