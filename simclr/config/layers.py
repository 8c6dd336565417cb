"""Loads settings from layers: YAML files, `key=value` arguments and Python values.

A layer maps dotted keys to values. Later layers override earlier ones, and all override defaults.
"""

import difflib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from simclr.config.fields import ExtremeValueError, Section, SettingError, describe
from simclr.config.schema import LENGTH_KEYS
from simclr.io.console import Note, notice, print_notes
from simclr.io.errors import UserError, first_line
from simclr.io.files import read_text
from simclr.io.migrations import RETIRED_SETTINGS

_MAX_BYTES = 256 * 1024
_MAX_DEPTH = 8
FROM_PYTHON = "<python>"  # the value of dataset.source when the data is a Python object
_MAX_VALUES = 10_000  # aliases can make a small file expand without bound
_NULLS = {"", "~", "null"}
# No-break spaces in text pasted from a web page. Those inside a value, such as a path, are kept.
_PASTED_SPACE = re.compile(r"(?<![^\s:,])[\u00a0\u202f]|[\u00a0\u202f](?![^\s#])")
RECIPES = Path(__file__).parent.parent / "recipes"


class Entry(NamedTuple):
    """A setting's value, and where it was given, for error messages."""

    value: Any
    origin: str


Layer = dict[str, Entry]


def from_config(config: str | Path) -> Layer:
    """Reads a YAML file, or a built-in recipe by its name."""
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
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(
            f"{path} is too large for a config (the limit is {_MAX_BYTES // 1024} KiB). "
            "If it is data, give it as --data."
        )
    notes: list[Note] = []
    text = read_text(path, notes=notes)
    print_notes(notes)  # if the encoding had to be guessed
    return _parse_yaml(_PASTED_SPACE.sub(" ", text), path)


def from_arguments(arguments: Iterable[str]) -> Layer:
    layer: Layer = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise UserError(
                f"cannot understand {argument!r}. Write settings as key=value, "
                "and give images as --data."
            )
        layer[key] = Entry(None if text.lower() in _NULLS else text, "the command line")
    return layer


def from_python(values: Mapping[str, Any], prefix: str = "") -> Layer:
    """Converts keyword arguments to a layer. A section may be a dict, or keys may be dotted."""
    layer: Layer = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            layer |= from_python(value, f"{prefix}{key}.")
        else:
            layer[f"{prefix}{key}"] = Entry(value, "the arguments")
    return layer


def from_data(data: Any) -> tuple[Layer, Any]:
    """Converts `--data` to a layer. Also returns the data if it is an object rather than a path."""
    if data is None:
        return {}, None
    if isinstance(data, str | os.PathLike):
        if not os.fspath(data):
            raise UserError("--data is empty. Give it a folder or file of images.")
        return {"dataset.source": Entry(os.fspath(data), "--data")}, None
    if getattr(data, "has_only_unlabeled", False):
        return {}, data
    return {"dataset.source": Entry(FROM_PYTHON, "the arguments")}, data


def _parse_yaml(text: str, path: Path) -> Layer:
    """Scalars stay text, so that the setting's type decides what `10e-6` or `no` means."""
    layer: Layer = {}
    visits = itertools.count(1)
    too_deep = UserError(
        f"{path} nests deeper than {_MAX_DEPTH} levels or holds over {_MAX_VALUES:,} values. "
        "Settings need two levels at most; see config.yaml."
    )

    def value_of(node: yaml.Node, depth: int) -> Any:
        if depth > _MAX_DEPTH or next(visits) > _MAX_VALUES:
            raise too_deep
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return "{...}"
        return None if node.value.lower() in _NULLS else node.value

    def add_entries(node: yaml.MappingNode, parents: tuple[str, ...]) -> None:
        sections = set()
        for key_node, child in node.value:
            keys = (*parents, str(value_of(key_node, len(parents))))
            key, origin = ".".join(keys), f"{path}, line {key_node.start_mark.line + 1}"
            if key in sections or (key in layer and not isinstance(child, yaml.MappingNode)):
                raise UserError(f"{origin}: duplicate key {key}. Merge the two, or keep one.")
            if isinstance(child, yaml.MappingNode):
                sections.add(key)
                add_entries(child, keys)
            else:
                layer[key] = Entry(value_of(child, len(keys)), origin)

    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except RecursionError:
        raise too_deep from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(
            f"{place}: not valid YAML: {getattr(error, 'problem', None) or first_line(error)}. "
            "Check the colons, quotes and brackets there, and use spaces, not tabs."
        ) from error
    if isinstance(root, yaml.MappingNode):
        add_entries(root, ())
    elif root is not None:
        raise UserError(f"{path}, line 1: a config is made of `key: value` lines.")
    return layer


S = TypeVar("S", bound=Section)


def fields_of(schema: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields the dotted key and the field of every setting in a schema."""
    for name, field in schema.model_fields.items():
        if isinstance(field.default, Section):
            yield from fields_of(type(field.default), f"{name}.")
        else:
            yield prefix + name, field


def flatten(settings: Section) -> dict[str, Any]:
    """Returns the settings as JSON values, by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in settings.model_dump(mode="json").items():
        section = value if isinstance(value, dict) else None
        flat |= {f"{name}.{key}": section[key] for key in section} if section else {name: value}
    return flat


def to_yaml(settings: Section) -> str:
    """Writes a config that reproduces these settings.

    Keys left at their default `auto` are omitted. Once a run has resolved its settings, those
    depend on the machine or on each file, or do not apply to the model.
    """

    class Dumper(yaml.SafeDumper):
        pass

    Dumper.add_representer(
        list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
    )
    return yaml.dump(_without_autos(settings), Dumper=Dumper, sort_keys=False, allow_unicode=True)


def _without_autos(settings: Section) -> dict[str, Any]:
    values, fields = settings.model_dump(mode="json"), type(settings).model_fields
    return {
        name: _without_autos(value) if isinstance(value, Section) else values[name]
        for name, value in settings
        if not value == fields[name].default == "auto"
    }


def load_settings(schema: type[S], layers: Sequence[Layer]) -> S:
    """Merges and validates layers. A UserError names the bad key and where it was given."""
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
    layer = {key: _with_none_read(key, entry, layer, fields) for key, entry in layer.items()}
    for key, entry in layer.items():
        if key in RETIRED_SETTINGS and str(entry.value) not in (RETIRED_SETTINGS[key], "auto"):
            notice(f"{key} no longer has any effect, so you can drop it")
        if key in fields or key in RETIRED_SETTINGS or (key in sections and entry.value is None):
            continue
        if key in sections:
            example = next(name for name in fields if name.startswith(f"{key}."))
            raise UserError(f"{entry.origin}: {key} is a section. Set a key in it, like {example}.")
        if (parent := key.rpartition(".")[0]) in fields:
            raise UserError(f"{entry.origin}: {parent} must be {describe(fields[parent])}.")
        raise UserError(f"{entry.origin}: unknown setting {key}. {_suggest_key(key, list(fields))}")
    return {key: entry for key, entry in layer.items() if key in fields}


def _with_none_read(key: str, entry: Entry, layer: Layer, fields: dict[str, FieldInfo]) -> Entry:
    """Reads `none` as null if the setting may be null, and otherwise as that word.

    Beside `target_recall`, which needs a class, it is the name of `target_class`.
    """
    is_class = key == "target_class" and layer.get("target_recall", Entry(None, "")).value
    is_literal = is_class or entry.origin in ("--data", "the arguments")
    if is_literal or not isinstance(entry.value, str) or entry.value.lower() != "none":
        return entry
    may_be_null = key not in fields or type(None) in get_args(fields[key].annotation)
    return entry._replace(value=None if may_be_null else "none")


def _suggest_key(key: str, known: list[str]) -> str:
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
    """If a layer sets the run's length in one unit, clears the other units from earlier layers."""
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
        (str(c) for c in causes if isinstance(c, ExtremeValueError)), describe(fields[key])
    )
    return UserError(f"{entry.origin}: {key} is {given}, but must be {needed}.")
