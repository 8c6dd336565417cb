"""The last stage of a fit: scores the ensemble once, and saves it as a classifier."""

from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from feature_eval.analysis.suspects import SUSPECTS, Suspect, find_suspects, write_suspects
from feature_eval.core.classifier import Classifier
from feature_eval.core.decision import decide, score_head
from feature_eval.core.eval_data import Folds
from feature_eval.core.novelty import ENOUGH_NOVELTY_ROWS, fit_novelty_detector
from feature_eval.core.output import RESULTS, predict_command
from feature_eval.core.result import Result, evaluate, name_with_size
from feature_eval.prediction.speed import images_per_second
from feature_eval.reporting import charts, sections, verdict
from feature_eval.reporting.pages import REPORT, candidate_table, write_page
from feature_eval.search.job import MEMBERS
from feature_eval.search.search import Search
from feature_eval.search.trial import FitEncoder, Trial, cost_of, megabytes_of
from simclr.features import FixedFeatures, prefetch_for
from simclr.io.run_folder import MODEL, RunFolder
from simclr.models import Weights

OUTPUT_FILES = (RESULTS, MODEL, REPORT, SUSPECTS, "splits.json", "confusion.png")
_SUSPECTS_SHOWN, _MIN_TIMED, _TIMING_SECONDS = 12, 8, 1.5
_MIN_TESTED = 100  # test images for the baseline, even if the time has run out


def finish(search: Search, test: np.ndarray) -> Result:
    """Scores the rows `test`, and writes the classifier and its report, but not results.json."""
    job, encoders, frozen = search.job, search.chosen.encoders, _best_frozen(search)
    suspects = find_suspects(frozen.features_of(frozen.data.train), frozen.data, job.settings.seed)
    details = _details(search) | {"half_labels": _with_half_the_labels(search, frozen)}
    familiar = _novelty_rows(search, encoders)

    history = reduce(or_, (each.weights.history for each in encoders))
    data = replace(search.data, test=test).for_encoder(history)
    features = FixedFeatures.joining([x.features for x in encoders], np.union1d(familiar, test))
    head = search.final_head(test[:0])
    result = score_head(head, features, data)
    if baseline := search.baseline:
        result = result.with_baselines({"start": _score_baseline(search, baseline, test)})

    search.free_networks()
    weights = job.inputs.source.recorded_in(Weights.joined([each.saved for each in encoders]))
    made = np.intersect1d(data.test, job.inputs.images.splits.made_test)
    novelty = fit_novelty_detector(features, data, np.union1d(familiar, made), job.world)
    classifier = Classifier(weights, head, novelty, precision=job.world.frozen_precision)
    if len(made):  # a test split that the fit made itself now becomes training data
        classifier = replace(classifier, head=search.final_head(made), scored_head=head)
    shape = [*weights.preprocessing.input_shape]
    result = result.with_details(**details, input_shape=shape, n_refitted=len(made))
    result = result.with_notes(job.notes)

    images = job.inputs.images
    RunFolder(job.out).record_splits(images.names(images.splits.made_test), [])
    classifier.save(job.out)
    timed = test[: max(_MIN_TIMED, int(_TIMING_SECONDS / cost_of(encoders)))]
    speed = images_per_second(classifier, images, timed, job.world.device)
    size = (job.out / MODEL).stat().st_size / 1e6
    result = result.with_details(megabytes=size, images_per_second=speed)
    write_suspects(job.out, suspects, images.manifest.names)
    errors = sections.errors(images, data, result, classifier.as_scored())
    _write_report(search, result, suspects or [], errors)
    job.journal.record(MEMBERS, {each.key: each.for_next_round() for each in search.encoders})
    return result


def _write_report(
    search: Search, result: Result, suspects: list[Suspect], errors: sections.Variables
) -> None:
    out, images, shown = search.job.out, search.job.inputs.images, suspects[:_SUSPECTS_SHOWN]
    captions = [f"labelled {each.label}\nlooks like {each.suggested}" for each in shown]
    names = {each.name: name_with_size(each.name, each.weights) for each in search.encoders}
    trained = [name for name in names if (out / name).parent == out and (out / name).is_dir()]
    write_page(
        out / REPORT,
        "fit.html",
        title=f"Classifier report: {out.name}",
        verdict=verdict.on_classifier(result),
        result=result,
        suspects=shown and sections.tiles(images, [each.row for each in shown], captions),
        n_suspects=len(suspects),
        candidates=candidate_table(result),
        encoders=names,
        curves={name: charts.training_curves(RunFolder(out / name)) for name in trained},
        predict_command=predict_command(out),
        **errors,
    )


def _best_frozen(search: Search) -> Trial:
    """The best trial with the most labels, preferring encoders that were not trained on labels."""
    return min(
        (trial for trial in search.trials if not trial.is_propagated),
        key=lambda x: (len(x.encoder.weights.history.fitted_on) > 0, -len(x.data.train), x.loss),
    )


def _with_half_the_labels(search: Search, trial: Trial) -> dict[str, float]:
    """A trial's validation score with all its training labels, and with half of them."""
    data = trial.data
    fitting = (np.intersect1d(rows, data.train) for rows, _ in search.folds.pairs)
    halves = [data.at_most(rows, max(2, len(rows) // 2), seed) for seed, rows in enumerate(fitting)]
    pairs = [(half, held) for half, (_, held) in zip(halves, search.folds.pairs, strict=True)]
    half = Trial.of(trial.encoder, trial.readout, data, Folds(pairs, ""))
    return {"all": trial.score, "half": half.score}


def _novelty_rows(search: Search, encoders: list[FitEncoder]) -> np.ndarray:
    """The rows for the novelty detector: labelled ones that are embedded, and some unlabelled."""
    trials = search.chosen.weights
    labelled = np.union1d(reduce(np.intersect1d, (x.data.train for x in trials)), search.data.valid)
    # The images whose labels trained an encoder cannot set the novelty threshold.
    usable = 0 if any(each.fold_models for each in encoders) else len(labelled)
    rows = search.unlabeled[: max(0, ENOUGH_NOVELTY_ROWS - usable)]
    seconds, stores = search.budget.at_most("novelty"), [each.features for each in encoders]
    return np.union1d(labelled, rows[: prefetch_for(seconds, stores, rows, at_least=0)])


def _score_baseline(search: Search, trial: Trial, test: np.ndarray) -> Result:
    """Scores a frozen encoder on as many of the test images as time allows."""
    job, encoder, weights = search.job, trial.encoder, trial.encoder.weights
    if encoder not in search.chosen.encoders:
        order, seconds = job.inputs.images.shuffled(test), search.budget.at_most("baseline")
        test = np.sort(order[: prefetch_for(seconds, [encoder.features], order, _MIN_TESTED)])
    data = replace(trial.data, test=test).for_encoder(weights.history)
    head = decide(trial.fitted.head, job.settings, data, search.folds, trial.outputs)
    result = evaluate(head.outputs(data.examples(trial.features_of(test), test)), data)
    name = name_with_size(f"the frozen {encoder.name}", weights)
    shape = [*weights.preprocessing.input_shape]
    return result.with_details(name=name, input_shape=shape, **_cost([encoder]))


def _cost(encoders: list[FitEncoder]) -> dict[str, float]:
    return {"megabytes": megabytes_of(encoders), "images_per_second": 1 / cost_of(encoders)}


def _details(search: Search) -> dict[str, Any]:
    """The candidates, for results.json. Each one's `seconds` are those of its whole encoder."""
    chosen, best, weights = search.chosen, search.ensembles[0], search.chosen.weights
    trials = sorted(search.trials, key=lambda trial: (-weights.get(trial, 0), trial.loss))
    candidates = [
        {
            "name": trial.name,
            "validation": trial.score,
            "loss": trial.loss,
            "weight": weights.get(trial, 0.0),
            "seconds": round(search.job.journal.seconds_of(trial.encoder.key), 1),
        }
        for trial in trials
    ]
    used = chosen.name
    if used in ("own", "semi") and not search.job.inputs.encoders:
        used += ", an encoder pretrained from scratch on your images,"
    larger = {"name": best.name, "gain": best.score - chosen.score} | _cost(best.encoders)
    substitutions = [
        f"the classifier uses {used} in place of {name}, which is left out: {why}"
        for name, why in search.job.left_out.items()
    ]
    return {
        **({"substitutions": substitutions} if substitutions else {}),
        "selected": {"name": trials[0].name, **trials[0].fitted.params},
        "selected_on": search.folds.description,
        "candidates": candidates,
        "ckpt": chosen.name,
        "larger_model": None if best is chosen else larger,
    }
