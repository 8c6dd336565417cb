"""The validated types that settings are declared with, and their descriptions in words."""

import math
import os
from typing import Annotated, Any, Literal, Self, TypeVar, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

T = TypeVar("T")
Auto = Literal["auto"]
_MAX_NUMBER, _MIN_TEMPERATURE = 1e12, 1e-6


class Section(BaseModel):
    """The base class of a group of settings. It is immutable, and rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, frozen=True, use_attribute_docstrings=True
    )

    def updated(self, **changes: Any) -> Self:
        """A validated copy with some values replaced."""
        return self.model_validate({**dict(self), **changes})


class ExtremeValueError(ValueError):
    """A value beyond a sanity limit, which is too wide to mention in the setting's description."""


class SettingError(ValueError):
    """A failed check that involves several settings. The message points at `key`."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def if_auto(value: T | Auto, choice: T) -> T:
    """Resolves a setting: returns `choice` if `value` is `auto`, and `value` otherwise."""
    return choice if value == "auto" else value


def parse_percentage(percentage: str) -> float:
    """Converts text such as `5%` to a fraction."""
    return float(percentage.removesuffix("%")) / 100


def _check_percentage(text: str) -> str:
    if not (text.endswith("%") and 1e-6 <= parse_percentage(text) <= 1):
        raise ValueError("not a percentage")
    return text


def _parse_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("not a number")
    if isinstance(value, str) and "e" in value.lower():
        return float(value)  # so that 1e4 is accepted as an integer
    return value


def _as_list(value: Any) -> Any:
    """Splits text such as `(96,96,3)` or `(0)`, as the original SimCLR configs write lists."""
    if isinstance(value, str):
        value = "" if value == "none" else value
        return [part.strip() for part in value.strip("()[] ").split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def _check_order(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the lower bound comes first")
    return pair


def _check_magnitude(value: Any) -> Any:
    number = float(value) if isinstance(value, str) else value
    if isinstance(number, int | float) and _MAX_NUMBER < number < math.inf:
        raise ExtremeValueError(f"at most {_MAX_NUMBER:g}")
    return value


def _check_temperature(temperature: float) -> float:
    if temperature < _MIN_TEMPERATURE:
        raise ExtremeValueError(f"at least {_MIN_TEMPERATURE:g}")
    return temperature


Number = BeforeValidator(_parse_number)
_Bounded = BeforeValidator(_check_magnitude)
Listed = BeforeValidator(_as_list)
_Ordered = AfterValidator(_check_order)
_InPercent = AfterValidator(_check_percentage)
NoneAsText = BeforeValidator(lambda value: "none" if value is None else value)

Text = Annotated[str, BeforeValidator(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x)]
Real = Annotated[float, Number]
Count = Annotated[int, Field(ge=1), Number, _Bounded]
Plural = Annotated[int, Field(ge=2), Number, _Bounded]
Natural = Annotated[int, Field(ge=0), Number, _Bounded]
Seed = Annotated[int, Field(ge=0, lt=2**63), Number]
Side = Annotated[int, Field(ge=1, le=8192), Number]
Byte = Annotated[int, Field(ge=0, le=255), Number]
Positive = Annotated[float, Field(gt=0), Number, _Bounded]
Temperature = Annotated[Positive, AfterValidator(_check_temperature)]
NonNegative = Annotated[float, Field(ge=0), Number, _Bounded]
Probability = Annotated[float, Field(ge=0, le=1), Number]
Fraction = Annotated[float, Field(gt=0, le=1), Number]
Share = Annotated[float, Field(ge=0, lt=1), Number]
Percentage = Annotated[str, _InPercent]

# NaN is kept as a string, because it is not equal to itself and JSON cannot store it.
_NanAsText = BeforeValidator(lambda x: "nan" if str(x).lower() in ("nan", ".nan") else x)
NoData = Annotated[Literal["nan"] | Real, _NanAsText]

Counts = Annotated[list[Count], Field(min_length=1), Listed]
Reals = Annotated[list[Real], Field(min_length=1), Listed]
Positives = Annotated[list[Positive], Field(min_length=1), Listed]
Interval = Annotated[tuple[Real, Real], Listed, _Ordered]
PositiveInterval = Annotated[tuple[Positive, Positive], Listed, _Ordered]
FractionInterval = Annotated[tuple[Fraction, Fraction], Listed, _Ordered]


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
    """A setting's type in words, for error messages and the reference."""
    return _describe_type(field.annotation, field.metadata)


def _describe_type(kind: Any, metadata: list[Any]) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        extras = [item for extra in arguments[1:] for item in getattr(extra, "metadata", [extra])]
        return _describe_type(arguments[0], metadata + extras)
    if _InPercent in metadata:
        return "a percentage of the run, such as 5%"
    if origin is Literal:
        return " or ".join(arguments)
    if origin is Union or isinstance(kind, type(int | None)):
        return ", or ".join(_describe_type(option, []) for option in arguments)
    if origin in (tuple, list):
        count = f" of {len(arguments)}" if origin is tuple else ""
        order = ", the smaller first" if _Ordered in metadata else ""
        return f"a list{count}, each {_describe_type(arguments[0], [])}{order}"
    limits = [
        f"{phrase} {getattr(item, name):,}"
        for item in metadata
        for name, phrase in _LIMITS.items()
        if hasattr(item, name)
    ]
    return _NOUNS[kind] + (f" ({', '.join(limits)})" if limits else "")
