"""Stacks layers on a schema's defaults, and says where a bad value came from."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from simclr._config.describe import describe
from simclr._config.fields import OutOfReasonError, Section, SettingError
from simclr._config.layers import Entry, Layer
from simclr._config.schema import LENGTH_KEYS
from simclr._errors import UserError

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
    class Dumper(yaml.SafeDumper):
        pass

    Dumper.add_representer(
        list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
    )
    content = settings.model_dump(mode="json")
    return yaml.dump(content, Dumper=Dumper, sort_keys=False, allow_unicode=True)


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
    """A layer that names a length replaces the lengths of the layers before it."""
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
