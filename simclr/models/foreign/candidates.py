"""Finds the backbones in another tool's checkpoint, however they are nested, and picks one."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from simclr.io.console import Note, some
from simclr.io.errors import UserError
from simclr.models.state_dict import State, under

Layout = Literal["resnet", "sequence", "densenet", "dense_features", "small"]

# A key that identifies each kind of backbone. Whatever comes before it is the prefix.
_MARKERS: dict[Layout, str] = {
    "resnet": r"layer1\.0\.conv[12]\.weight",
    "sequence": r"\d+\.0\.conv[12]\.weight",
    "densenet": r"features\.denseblock1\..+",
    "dense_features": r"(?<!\bfeatures\.)denseblock1\..+",
    "small": r"gate",
}
_WRAPPERS = re.compile(r"(^|(?<=\.))(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
_MAIN_CONTAINERS = ("state_dict", "model_state_dict", "model")
_MAIN_PREFIXES = (
    *("backbone.", "model.backbone.", "encoder.", "encoder_q.", "features.", "model."),
    "",
)
_TEACHER_WORDS = {"teacher", "momentum", "ema", "swa", "target", "key", "k"}


@dataclass(eq=False)
class Candidate:
    """A place in a checkpoint where a backbone's keys are."""

    kind: Layout
    prefix: str
    container: str  # the keys that lead to the state dict, joined by dots
    state: State  # the whole of that state dict
    tensors: State  # those under the prefix, without it
    is_main: bool  # it has the name that tools usually give the network that they evaluate

    def __str__(self) -> str:
        return f"{self.container}{self.prefix}*"

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".").rpartition(".")[2]

    @property
    def siblings(self) -> State:
        """The other tensors of the module that holds the backbone."""
        parent = self.prefix.removesuffix(f"{self.name}.")
        return under(parent, {k: v for k, v in self.state.items() if not k.startswith(self.prefix)})

    @property
    def first_layer(self) -> str:
        return {
            "resnet": "conv1.weight",
            "sequence": "0.weight",
            "densenet": "features.conv0.weight",
            "dense_features": "conv0.weight",
            "small": "stem.0.weight",
        }[self.kind]


def find_backbone(content: Any, path: Path) -> tuple[Candidate, list[Note]]:
    """Finds the backbone in a checkpoint. If there are several, a note says which was taken."""
    main = _main_container(content)
    states = list(_state_dicts(content))
    found = [
        candidate
        for container, mapping in states
        for candidate in _candidates(container, _unwrapped(mapping), mapping is main)
    ]
    if not found:
        keys = [container + key for container, mapping in states for key in _unwrapped(mapping)]
        raise UserError(
            f"{path} holds no ResNet, DenseNet or resnet_small (its keys: {some(keys) or 'none'}). "
            "docs/encoders.md lists the networks. Give another kind as timm:NAME."
        )
    chosen, reason = _choose(found, path)
    if not (others := [candidate for candidate in found if candidate is not chosen]):
        return chosen, []
    text = (
        f"{path} holds several networks. Taking {chosen}, {reason}, and not {some(others)}. "
        "To use another, save its state dict alone."
    )
    return chosen, [Note(text)]


def _main_container(content: Any) -> Any:
    seen = set()
    while isinstance(content, Mapping) and id(content) not in seen:
        seen.add(id(content))
        inner = (content.get(key) for key in _MAIN_CONTAINERS)
        content = next((each for each in inner if isinstance(each, Mapping)), content)
    return content


def _state_dicts(content: Any) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Yields every nested mapping with its path, once each, since a pickle may have cycles."""
    queue, seen = deque([("", content)]), set()
    while queue:
        container, item = queue.popleft()
        if id(item) in seen or not isinstance(item, Mapping | list | tuple):
            continue
        seen.add(id(item))
        if isinstance(item, Mapping):
            yield container, item
        entries = item.items() if isinstance(item, Mapping) else enumerate(item)
        queue.extend((f"{container}{key}.", value) for key, value in entries)


def _unwrapped(mapping: Mapping[Any, Any]) -> State:
    state = {str(key): value for key, value in mapping.items() if isinstance(value, Tensor)}
    plain = {_WRAPPERS.sub("", key): tensor for key, tensor in state.items()}
    # Keep the wrappers' prefixes if they are all that tells two networks apart.
    return plain if len(plain) == len(state) else state


def _candidates(container: str, state: State, in_main: bool) -> Iterator[Candidate]:
    kinds = {
        match[1]: kind
        for kind, marker in _MARKERS.items()
        for match in map(re.compile(rf"(|.*?\.){marker}").fullmatch, state)
        if match and (kind != "small" or f"{match[1]}expansion.0.weight" in state)
    }
    for prefix, kind in kinds.items():
        nested = tuple(other for other in kinds if other != prefix and other.startswith(prefix))
        own = {key: tensor for key, tensor in state.items() if not key.startswith(nested)}
        is_main = in_main and prefix in _MAIN_PREFIXES and not nested
        tensors = under(prefix, own)
        # A ResNet at `0.0.` also gives the marker of a Sequential at the top.
        if any(re.fullmatch(_MARKERS[kind], key) for key in tensors):
            yield Candidate(kind, prefix, container, state, tensors, is_main)


def _choose(found: list[Candidate], path: Path) -> tuple[Candidate, str]:
    whole = [each for each in found if _has_stem(each) and not _lacks_statistics(each, found)]
    if not whole:
        return found[0], "the first"  # loading it will report the missing keys
    if len(whole) == 1:
        return whole[0], "the only whole backbone"
    if mains := [each for each in whole if each.is_main]:
        return min(mains, key=lambda each: _MAIN_PREFIXES.index(each.prefix)), "the main one"
    most = max(map(_teacher_words, whole))
    first, *rest = (each for each in whole if _teacher_words(each) == most)
    if not all(_same(first.tensors, other.tensors) for other in rest):
        raise UserError(
            f"{path} holds several backbones ({some([first, *rest])}), and their names do not "
            "show which to take. Save the state dict of the one you want in a file of its own."
        )
    return first, "the teacher" if len(rest) + 1 < len(whole) else "as they are equal"


def _has_stem(candidate: Candidate) -> bool:
    """Whether it has an encoder's first layer. A decoder may use the same key names."""
    first = candidate.tensors.get(candidate.first_layer)
    if first is None or first.ndim != 4:
        return False
    block = candidate.tensors.get("layer1.0.conv1.weight")
    return block is None or block.shape[1:2] == first.shape[:1]


def _lacks_statistics(candidate: Candidate, found: list[Candidate]) -> bool:
    """Whether it lacks BatchNorm statistics that another copy of the network has.

    A moving average of only the parameters would be mistaken for a network with group norm.
    """
    keys = candidate.tensors.keys()
    return not any("running_" in key for key in keys) and any(
        key.removesuffix("running_mean") + "bias" in keys
        for other in found
        for key in other.tensors
        if key.endswith("running_mean")
    )


def _teacher_words(candidate: Candidate) -> int:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(candidate))
    return sum(word.lower() in _TEACHER_WORDS for word in words)


def _same(one: State, other: State) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)
