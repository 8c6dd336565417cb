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
from feature_eval.reporting import charts, sections, verdict
from feature_eval.reporting.pages import REPORT, candidate_table, write_page
from feature_eval.search.job import MEMBERS
from feature_eval.search.search import BASELINE_FRACTION, NOVELTY_FRACTION, Search
from feature_eval.search.trial import Ensemble, FitEncoder, Trial, cost_of, embed_for
from simclr.features import FixedFeatures
from simclr.io.run_folder import MODEL, RunFolder
from simclr.models import Weights

OUTPUT_FILES = (RESULTS, MODEL, REPORT, SUSPECTS, "splits.json", "confusion.png")
_SUSPECTS_SHOWN = 12
_MIN_TESTED = 100  # test images, even if the time has run out


def finish(search: Search, test: np.ndarray) -> Result:
    """Scores the rows `test`, and writes the classifier and its report, but not results.json."""
    job, ensemble = search.job, search.ensemble
    assert ensemble
    encoders, frozen = ensemble.encoders, _best_frozen(search)
    suspects = find_suspects(frozen.features_of(frozen.data.train), frozen.data, job.settings.seed)
    details = _details(search, ensemble) | {"half_labels": _with_half_the_labels(search, frozen)}
    familiar = _novelty_rows(search, encoders)

    history = reduce(or_, (each.weights.history for each in encoders))
    order = job.inputs.images.shuffled(test)
    data = replace(search.data, test=_embed_test(search, encoders, order)).for_encoder(history)
    rows = np.union1d(familiar, data.test)
    for encoder in encoders:
        encoder.embed(rows)
    features = FixedFeatures.joining([each.features for each in encoders], rows)
    head = search.final_head(test[:0])
    result = score_head(head, features, data)
    if search.start:
        result = result.with_baselines({"start": _score_baseline(search, order[: len(data.test)])})

    search.free_networks()
    weights = job.inputs.source.recorded_in(Weights.joined([each.saved for each in encoders]))
    made = np.intersect1d(data.test, job.inputs.images.splits.made_test)
    novelty = fit_novelty_detector(features, data, np.union1d(familiar, made), job.world)
    classifier = Classifier(weights, head, novelty)
    if len(made):  # a test split that the fit made itself now becomes training data
        classifier = Classifier(weights, search.final_head(made), novelty, head)
    shape = [*weights.preprocessing.input_shape]
    result = result.with_details(**details, input_shape=shape, n_refitted=len(made))
    result = result.with_notes(job.notes)

    images = job.inputs.images
    RunFolder(job.out).record_splits(images.names(images.splits.made_test), [])
    classifier.save(job.out)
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
    job, trials = search.job, [x for x in search.trials if x.encoder in encoders]
    labelled = np.union1d(reduce(np.intersect1d, (x.data.train for x in trials)), search.data.valid)
    rows = job.inputs.images.shuffled(search.data.unlabeled)
    # The images that tuned an encoder cannot set the novelty threshold.
    usable = 0 if any(each.fold_models for each in encoders) else len(labelled)
    wanted = rows[: max(0, ENOUGH_NOVELTY_ROWS - usable)]
    seconds = min(NOVELTY_FRACTION * job.budget, job.seconds_left / 4)
    count = job.count("familiar", lambda: embed_for(seconds, encoders, wanted, 0))
    return np.union1d(labelled, rows[:count])


def _embed_test(search: Search, encoders: list[FitEncoder], order: np.ndarray) -> np.ndarray:
    """The test images that there is time to score."""
    job, start, cost = search.job, search.start, cost_of(encoders)
    seconds = job.seconds_left - search.seconds_to_save()
    if start and start not in encoders:  # reserve time to test the baseline on these images too
        seconds -= min(BASELINE_FRACTION * job.budget, seconds * start.cost / (start.cost + cost))
    count = _embed_to_score(search, "scored", seconds, encoders, order)
    job.warn_if_sampled(count, len(order), "test")
    return np.sort(order[:count])


def _embed_to_score(
    search: Search, name: str, seconds: float, encoders: list[FitEncoder], rows: np.ndarray
) -> int:
    job = search.job
    added = max(0, len(rows) - job.earlier.tested) if job.earlier else 0
    return job.count(name, lambda: embed_for(seconds, encoders, rows, _MIN_TESTED), added)


def _score_baseline(search: Search, order: np.ndarray) -> Result:
    """Scores the first given encoder, unchanged, on as many of these rows as time allows."""
    job, trial = search.job, search.trials[0]
    seconds = job.seconds_left - search.seconds_to_save()
    count = _embed_to_score(search, "scored for the start", seconds, [trial.encoder], order)
    if trial.encoder in search.kept:
        count = len(order)
    weights = trial.encoder.weights
    data = replace(trial.data, test=np.sort(order[:count])).for_encoder(weights.history)
    head = decide(trial.fitted.head, job.settings, data, search.folds, trial.outputs)
    result = evaluate(head.outputs(data.examples(trial.features_of(data.test), data.test)), data)
    name = name_with_size(f"the frozen {trial.encoder.name}", weights)
    return result.with_details(name=name, input_shape=[*weights.preprocessing.input_shape])


def _details(search: Search, ensemble: Ensemble) -> dict[str, Any]:
    """The candidates, for results.json. Each one's `seconds` are those of its whole encoder."""
    weights = ensemble.weights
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
    names = " + ".join(each.name for each in ensemble.encoders)
    used = "own, an encoder pretrained from scratch on your images," if names == "own" else names
    substitutions = [
        f"the classifier uses {used} in place of {name}, which is left out: {why}"
        for name, why in search.job.left_out.items()
    ]
    return {
        **({"substitutions": substitutions} if substitutions else {}),
        "selected": {"name": trials[0].name, **trials[0].fitted.params},
        "selected_on": search.folds.description,
        "candidates": candidates,
        "ckpt": names,
    }
