"""Reads what earlier releases stored. No other module knows how their files differ from today's.

Each function passes today's files through unchanged. This module does not import torch.
"""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# Stored runs and their config files have these settings. Each value is what every run now does.
RETIRED_SETTINGS = {"replay_passes": "1"}
FIRST_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif")


def stored_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The flat settings of a run to resume.

    The first release read sources without inference and knew fewer file types. It also did not mix
    the initial weights into the final ones. Students used to train without the contrastive loss.
    """
    earlier = {"start_share": 0} if "fine_tune_from" in settings else {}
    if "student" in settings:
        earlier["contrastive"] = False
    if settings.get("dataset.infer") is not None:
        return {**earlier, **settings}
    first_rules = {"dataset.infer": False, "dataset.suffixes": list(FIRST_IMAGE_SUFFIXES)}
    return {**earlier, **settings, **first_rules}


def stored_preprocessing(content: Mapping[str, Any]) -> dict[str, Any]:
    """The preprocessing in a file of weights.

    `band_axis` used to be among the settings alone. Colour profiles, scales and offsets were
    ignored, and the range of the training images' values was not recorded, so it is estimated
    from their mean and standard deviation.
    """
    stored, settings = content["preprocessing"], content["settings"]
    earlier = {"band_axis": settings.get("dataset.band_axis", "auto"), "use_metadata": False}
    bright = max(mean + 2 * std for mean, std in zip(stored["mean"], stored["std"], strict=True))
    for depth, usual in (("uint16", [0, 65535]), ("float", [0, 1])):
        if list(stored[f"{depth}_range"]) != usual:
            earlier[f"{depth}_seen"] = (-1.0, 0.0)  # refuses only what lies far outside its range
        elif bright < 0.5 or max(stored["std"]) < 0.05:
            earlier[f"{depth}_seen"] = (0.0, bright)
    return earlier | stored


def stored_kind(content: Mapping[str, Any]) -> str:
    """The kind of the encoder in a file of weights. Earlier releases did not store it.

    Only public models resized images as their library does, and only runs stored an optimizer.
    """
    if "kind" in content:
        return content["kind"]
    if content.get("parts"):
        return "joined"
    is_public = bool(content["preprocessing"].get("resize_like"))
    if "optimizer" in content["settings"]:
        return "adapted" if is_public else "trained"
    return "public" if is_public else "foreign"


def stored_history(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """The history in a file of weights. A fine-tune used to note its images with the head alone."""
    if "history" in content:
        return content["history"]
    fitted_on = content.get("predictor", {}).get("fitted_on")
    if fitted_on is None or "from_scratch" not in content["settings"]:
        return {}
    return {"fitted_on": base64.b64encode(fitted_on.numpy().astype("<i8").tobytes()).decode()}


def stored_splits(content: Mapping[str, Any]) -> dict[str, Any]:
    """A run's splits. Earlier ones ignored copies of images, and a resume keeps them so."""
    return {"copies": [], **content}


def with_training_record(
    final: dict[str, Any], newest_checkpoint: Callable[[], Any]
) -> dict[str, Any]:
    """A run's final weights, with the data's fingerprints. Only checkpoints used to hold those."""
    if "training" in final:
        return final
    found = newest_checkpoint()
    return final | {"training": found[1]["training"] if found else {"data": {}}}


def stored_method_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's state dict of the Method. A caller's loss used to lie among the network's."""
    model = state["model"].items()
    found = {key if key.startswith("pair_loss.") else f"network.{key}": x for key, x in model}
    return found | state.get("method", {})


def stored_clock(state: Sequence[Any]) -> Sequence[Any]:
    """A checkpoint's clock. Earlier ones may have a fifth value, which only replay needed."""
    return state[:4]


def regrouped_optimizer_state(
    state: dict[str, Any], optimizer: Any, parts: Sequence[Any]
) -> dict[str, Any]:
    """An optimizer's state in today's groups.

    Class tokens and position embeddings used to be among the matrices. Their state is reset."""
    groups, theirs = optimizer.param_groups, state["param_groups"]
    if [len(group["params"]) for group in groups] == [len(group["params"]) for group in theirs]:
        return state
    earlier = [
        weight
        for part in parts
        for is_matrix in (True, False)
        for weight in part.parameters()
        if weight.requires_grad and (weight.ndim > 1) == is_matrix
    ]
    number_of = {weight: number for number, weight in enumerate(earlier)}
    moved = {number_of[w] for g in groups if not g["matrices"] for w in g["params"] if w.ndim > 1}
    return {
        "state": {number: each for number, each in state["state"].items() if number not in moved},
        "param_groups": [
            saved | {"params": [number_of[weight] for weight in group["params"]]}
            for saved, group in zip(theirs, groups, strict=True)
        ],
    }


def tile_settings(settings: Any, state: Mapping[str, Any]) -> Any:
    """The settings that continue a tile folder as it began.

    Format 1 took the scale from the objective, kept zero borders and band files, and dropped all
    metadata.
    """
    if state["format"] > 1:
        return settings
    nodata = "none" if settings.dataset.nodata == "auto" else settings.dataset.nodata
    dataset = settings.dataset.updated(nodata=nodata, use_metadata=False, infer=False)
    return settings.updated(dataset=dataset, scale_by="objective")


def began_from_probe(checkpoint: Mapping[str, Any]) -> bool:
    """Whether a fine-tune's first head was its linear probe. It used to be a random one."""
    return bool(checkpoint.get("from_probe", False))


def stored_adapter_rank(checkpoint: Mapping[str, Any]) -> int:
    """The rank of a fine-tune's adapters. It used to train all weights."""
    return int(checkpoint["settings"].get("adapter_rank", 0))
