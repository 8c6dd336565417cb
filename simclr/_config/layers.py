"""Reads one layer of settings from a YAML file, `key=value` arguments or Python values."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from simclr._console import warn
from simclr._errors import UserError
from simclr._files import read_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 8
FROM_PYTHON = "<python>"
_MAX_VALUES = 10_000  # aliases can make a small file expand without bound
_NULLS = {"", "~", "null", "none"}
RECIPES = Path(__file__).parent.parent / "recipes"


class Entry(NamedTuple):
    value: Any
    origin: str


Layer = dict[str, Entry]


def from_config(config: str | Path) -> Layer:
    """A YAML file, or a recipe by name."""
    recipes = sorted(path.stem for path in RECIPES.glob("*.yaml"))
    path = Path(os.path.expanduser(config))
    if not os.path.isfile(path) and str(config) in recipes:
        path = RECIPES / f"{config}.yaml"
    if not os.path.isfile(path):
        close = difflib.get_close_matches(str(config), recipes, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UserError(
            f"--config {config} is neither a file nor a recipe ({', '.join(recipes)}).{hint}"
        )
    if path.stat().st_size > MAX_BYTES:
        raise UserError(
            f"{path} is too large for a config (the limit is {MAX_BYTES // 1024} KiB). "
            "If it is data, give it as --data."
        )
    text = read_text(path)
    if space := re.search("^[^#\n]*[\u00a0\u202f]", text, re.MULTILINE):
        line = text.count("\n", 0, space.end()) + 1
        warn(f"{path}, line {line} has a no-break space, which YAML does not take for a space")
    root = _compose(text, str(path))
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}, line 1: a config is made of `key: value` lines.")
    layer: Layer = {}
    for key, value, line in _Walker(str(path)).entries(root):
        if key in layer:
            raise UserError(f"{path}, line {line}: duplicate key {key}. Keep one of the two.")
        layer[key] = Entry(value, f"{path}, line {line}")
    return layer


def from_arguments(arguments: Iterable[str]) -> Layer:
    layer: Layer = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise UserError(
                f"cannot understand {argument!r}. Write settings as key=value, "
                "and give images as --data."
            )
        value = None if text.lower() in _NULLS else text
        layer[key] = Entry(value, "the command line")
    return layer


def from_python(values: Mapping[str, Any], prefix: str = "") -> Layer:
    """Keys may be dotted, or sections may be dicts."""
    layer: Layer = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            layer |= from_python(value, f"{prefix}{key}.")
        else:
            layer[f"{prefix}{key}"] = Entry(value, "the arguments")
    return layer


def from_data(data: Any) -> tuple[Layer, Any]:
    """`--data` as a layer, and the data itself if it is an object, not a path or a name."""
    if data is None:
        return {}, None
    if isinstance(data, str | os.PathLike):
        if not os.fspath(data):
            raise UserError("--data is empty. Give it a folder or file of images.")
        return {"dataset.source": Entry(os.fspath(data), "--data")}, None
    if getattr(data, "has_only_unlabeled", False):
        return {}, data
    return {"dataset.source": Entry(FROM_PYTHON, "the arguments")}, data


def _compose(text: str, name: str) -> yaml.Node | None:
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_deep(name)
        node: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{name}, line {mark.line + 1}" if mark else name
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(
            f"{place}: not valid YAML: {problem}. Check the colons, quotes and brackets there, "
            "and use spaces, not tabs."
        ) from error
    return node


def _too_deep(name: str) -> UserError:
    return UserError(
        f"{name} nests deeper than {MAX_DEPTH} levels or holds over {_MAX_VALUES:,} values. "
        "Settings need two levels at most; see config.yaml."
    )


class _Walker:
    """Keeps every scalar as text, so that the key's type decides what `10e-6` or `no` means."""

    def __init__(self, name: str) -> None:
        self._name, self._visited = name, 0

    def entries(
        self, node: yaml.MappingNode, path: tuple[str, ...] = ()
    ) -> Iterator[tuple[str, Any, int]]:
        sections: set[str] = set()
        for key_node, child in node.value:
            line = key_node.start_mark.line + 1
            keys = (*path, str(self._value(key_node, len(path))))
            key = ".".join(keys)
            if key in sections:
                raise UserError(f"{self._name}, line {line}: duplicate key {key}. Merge the two.")
            if isinstance(child, yaml.MappingNode):
                sections.add(key)
                yield from self.entries(child, keys)
            else:
                yield key, self._value(child, len(keys)), line

    def _value(self, node: yaml.Node, depth: int) -> Any:
        self._visited += 1
        if depth > MAX_DEPTH or self._visited > _MAX_VALUES:
            raise _too_deep(self._name)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return "{...}"
        return None if node.value.lower() in _NULLS else node.value
