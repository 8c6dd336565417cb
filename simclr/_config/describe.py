"""Puts a setting's type into words, for error messages and the reference."""

from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from simclr._config.fields import Ordered

_NOUNS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    type(None): "null",
}
_LIMITS = {
    "ge": "at least",
    "gt": "above",
    "le": "at most",
    "lt": "below",
    "multiple_of": "a multiple of",
}


def describe(field: FieldInfo) -> str:
    return _words(field.annotation, field.metadata)


def _words(kind: Any, metadata: list[Any]) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        extras = [item for extra in arguments[1:] for item in getattr(extra, "metadata", [extra])]
        return _words(arguments[0], metadata + extras)
    if origin is Literal:
        return " or ".join(arguments)
    if origin is Union or isinstance(kind, type(int | None)):
        return ", or ".join(_words(option, []) for option in arguments)
    if origin in (tuple, list):
        count = f" of {len(arguments)}" if origin is tuple else ""
        order = ", the smaller first" if Ordered in metadata else ""
        return f"a list{count}, each {_words(arguments[0], [])}{order}"
    limits = [
        f"{phrase} {getattr(item, name):g}"
        for item in metadata
        for name, phrase in _LIMITS.items()
        if hasattr(item, name)
    ]
    return _NOUNS[kind] + (f" ({', '.join(limits)})" if limits else "")
