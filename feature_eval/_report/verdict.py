"""Says in a few sentences whether pretraining helped."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from feature_eval._tasks.rates import wilson

_CLEAR_R2_GAIN = 0.02


class Verdict(NamedTuple):
    tone: str  # good, unclear or bad
    title: str
    sentences: list[str]


def with_labels(curve: Sequence[Mapping[str, Any]]) -> Verdict:
    """`curve` holds the probe's results with ever more labels."""
    results = curve[-1]
    baselines, count = results["baselines"], results["n_test"]
    if "top1" not in results:
        return _for_regression(results)
    own, random, pixels = results["top1"], baselines["random"]["top1"], baselines["pixels"]["top1"]
    low, high = results["top1_interval"]
    sentences = [
        f"A simple classifier on this encoder's features gets {own:.1f}% of {count:,} test images "
        f"right (95% interval: {low:.1f} to {high:.1f}). That is {_gap(own - pixels)} the same "
        f"classifier on raw pixels ({pixels:.1f}%), and {_gap(own - random)} the same network "
        f"before any training ({random:.1f}%)."
    ]
    if len(curve) > 1:
        few = curve[-2]
        rival = max(baseline["top1"] for baseline in few["baselines"].values())
        sentences.append(
            f"With only {few['n_train']:,} labels it gets {few['top1']:.1f}%, and the better of "
            f"those two gets {rival:.1f}%."
        )
    if baselines["pixels"]["n_train"] < results["n_train"]:
        sentences.append(
            f"The two baselines used {baselines['pixels']['n_train']:,} of the "
            f"{results['n_train']:,} labels, which flatters the encoder a little."
        )
    if copies := results["n_test_copies"]:
        sentences.append(
            f"{copies:,} further test images are copies of images that were trained on with their "
            "labels, and are left out."
        )
    if seen := results.get("n_test_pretrained"):
        sentences.append(f"Pretraining saw {seen:,} of the test images, without their labels.")
    return _judged(_standing(own, max(random, pixels), count), sentences)


def _for_regression(results: Mapping[str, Any]) -> Verdict:
    own = results["r2"]
    random, pixels = (results["baselines"][name]["r2"] for name in ("random", "pixels"))
    sentence = (
        f"A linear fit on this encoder's features is off by {results['mae']:.3g} on average, over "
        f"{results['n_test']:,} test images. Its R² is {own:.3f}, where 1 is perfect and 0 is no "
        f"better than the mean. Raw pixels give {pixels:.3f}, and the same network before any "
        f"training gives {random:.3f}."
    )
    gain = own - max(random, pixels)
    margin = max(_CLEAR_R2_GAIN, 4 * (1 - own) / math.sqrt(results["n_test"]))
    return _judged((gain > margin) - (gain < -margin), [sentence])


def without_labels(count: int, rates: Mapping[str, float], are_held_out: bool, why: str) -> Verdict:
    own, random, pixels = rates["encoder"], rates["random"], rates["pixels"]
    which = "that it never trained on" if are_held_out else "that it may have trained on"
    sentences = [
        f"Shown a cropped and recoloured copy of one of {count:,} images {which}, the encoder "
        f"picks out another such copy of the same image {own:.1f}% of the time. Raw pixels manage "
        f"{pixels:.1f}%, and the same network before any training {random:.1f}%.",
        "That is the task it trained on. Only labels can show whether it helps with yours, and "
        f"this report could use none: {why}",
    ]
    standing = _standing(own, max(random, pixels), count)
    verdict = _judged(standing, sentences)
    return verdict._replace(title="Pretraining learnt its task.") if standing > 0 else verdict


def _standing(own: float, rival: float, count: int) -> int:
    """1 or -1 if the gap is more than the choice of test images explains, and else 0."""
    widths = (high - low for low, high in (wilson(rate / 100, count) for rate in (own, rival)))
    margin = math.hypot(*widths) / 2
    return (own - rival > margin) - (rival - own > margin)


def _judged(standing: int, sentences: list[str]) -> Verdict:
    if standing > 0:
        return Verdict("good", "Pretraining helped.", sentences)
    advice = "Train for longer, add images, and check that the views below keep what matters."
    if standing < 0:
        return Verdict("bad", "Pretraining did not help.", [*sentences, advice])
    unclear = "The gap to the better baseline is small enough to be chance."
    return Verdict(
        "unclear", "Pretraining made no clear difference.", [*sentences, unclear, advice]
    )


def _gap(points: float) -> str:
    return f"{abs(points):.1f} points {'above' if points >= 0 else 'below'}"
