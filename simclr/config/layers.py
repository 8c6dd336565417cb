"""Loads settings in layers: defaults, then YAML files, `key=value` arguments or Python values."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from simclr.config.fields import OutOfReasonError, Section, SettingError, describe
from simclr.config.schema import LENGTH_KEYS
from simclr.io.errors import UserError
from simclr.io.files import read_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 8
FROM_PYTHON = "<python>"
_MAX_VALUES = 10_000  # aliases can make a small file expand without bound
_NULLS = {"", "~", "null", "none"}
# Text from a web page has no-break spaces. Those inside a value, such as a path, are kept.
_PASTED_SPACE = re.compile(r"(?<![^\s:,])[\u00a0\u202f]|[\u00a0\u202f](?![^\s#])")
RECIPES = Path(__file__).parent.parent / "recipes"


class Entry(NamedTuple):
    """A setting's value, and where it was given, for error messages."""

    value: Any
    origin: str


Layer = dict[str, Entry]


def from_config(config: str | Path) -> Layer:
    """A YAML file, or a recipe by name, as a layer."""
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
    root = _compose(_PASTED_SPACE.sub(" ", read_text(path)), str(path))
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
    """Keyword arguments as a layer. Keys may be dotted, or sections may be dicts."""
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
    """Lists a YAML tree's values by dotted key.

    Every scalar stays text, so that the key's type decides what `10e-6` or `no` means."""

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


S = TypeVar("S", bound=Section)


def fields_of(schema: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in schema.model_fields.items():
        if isinstance(field.default, Section):
            yield from fields_of(type(field.default), f"{name}.")
        else:
            yield prefix + name, field


def flatten(settings: Section) -> dict[str, Any]:
    """Plain values by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in settings.model_dump(mode="json").items():
        section = value if isinstance(value, dict) else None
        flat |= {f"{name}.{key}": section[key] for key in section} if section else {name: value}
    return flat


def to_yaml(settings: Section) -> str:
    """A config that repeats these settings.

    Keys that are still `auto` are left out. In settled settings, those follow the machine or each
    file, or do not apply to the model."""

    class Dumper(yaml.SafeDumper):
        pass

    Dumper.add_representer(
        list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
    )
    return yaml.dump(_stated(settings), Dumper=Dumper, sort_keys=False, allow_unicode=True)


def _stated(settings: Section) -> dict[str, Any]:
    values, fields = settings.model_dump(mode="json"), type(settings).model_fields
    return {
        name: _stated(value) if isinstance(value, Section) else values[name]
        for name, value in settings
        if not value == fields[name].default == "auto"
    }


def load_settings(schema: type[S], layers: Sequence[Layer]) -> S:
    fields = dict(fields_of(schema))
    merged: Layer = {}
    for layer in layers:
        merged |= _with_one_length(_known_entries(layer, fields), fields)
    nested: dict[str, Any] = {}
    for key, entry in merged.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = entry.value
    for section, values in nested.items():
        if isinstance(default := schema.model_fields[section].default, Section):
            nested[section] = dict(default) | values
    try:
        return schema.model_validate(nested)
    except ValidationError as error:
        raise _explain(error, merged, fields) from None


def named_keys(layers: Sequence[Layer]) -> set[str]:
    return {key for layer in layers for key in layer}


def _known_entries(layer: Layer, fields: dict[str, FieldInfo]) -> Layer:
    sections = {key.partition(".")[0] for key in fields if "." in key}
    for key, entry in layer.items():
        if key in fields or (key in sections and entry.value is None):
            continue
        if key in sections:
            example = next(name for name in fields if name.startswith(f"{key}."))
            raise UserError(f"{entry.origin}: {key} is a section. Set a key in it, like {example}.")
        if (parent := key.rpartition(".")[0]) in fields:
            raise UserError(f"{entry.origin}: {parent} must be {describe(fields[parent])}.")
        raise UserError(f"{entry.origin}: unknown setting {key}. {_suggestion(key, list(fields))}")
    return {key: entry for key, entry in layer.items() if key in fields}


def _suggestion(key: str, known: list[str]) -> str:
    last = key.rpartition(".")[2].lower()
    last = {"lr": "learning_rate", "data": "source", "arch": "base_model"}.get(last, last)
    by_last = {name.rpartition(".")[2]: name for name in known}
    close = (
        ([by_last[last]] if last in by_last else [])
        or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
        or [by_last[name] for name in difflib.get_close_matches(last, list(by_last), n=1)]
    )
    return f"Did you mean {close[0]}?" if close else "docs/settings.md lists them all."


def _with_one_length(layer: Layer, fields: dict[str, FieldInfo]) -> Layer:
    """The layer, with null for the other lengths if it names one, so that it replaces them."""
    lengths = [key for key in LENGTH_KEYS if key in layer and layer[key].value is not None]
    named = [key for key in lengths if layer[key].value != "auto"] or lengths
    if len(named) > 1:
        raise UserError(
            f"{layer[named[1]].origin}: {' and '.join(named)} both set the length. Keep one."
        )
    others = [key for key in LENGTH_KEYS if named and key in fields and key not in named]
    return layer | {key: layer[named[0]]._replace(value=None) for key in others}


def _key_at(place: Sequence[Any], fields: dict[str, FieldInfo]) -> str:
    return str(place[0]) if place[0] in fields else ".".join(map(str, place[:2]))


def _explain(error: ValidationError, merged: Layer, fields: dict[str, FieldInfo]) -> UserError:
    first = error.errors()[0]
    place = [str(part) for part in first["loc"]]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        key = ".".join([*place, cause.key])
        entry = merged.get(key, Entry(fields[key].default, "the defaults"))
        return UserError(f"{entry.origin}: {key} cannot be {entry.value}: {cause}.")
    key = _key_at(place, fields)
    entry = merged[key]
    given = "empty" if entry.value is None else repr(entry.value)[:80]
    causes = (
        each.get("ctx", {}).get("error")
        for each in error.errors()
        if _key_at(each["loc"], fields) == key
    )
    needed = next(
        (str(c) for c in causes if isinstance(c, OutOfReasonError)), describe(fields[key])
    )
    return UserError(f"{entry.origin}: {key} is {given}, but must be {needed}.")
