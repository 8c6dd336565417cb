"""The value types that settings are made of, and their descriptions in words."""

import math
import os
from typing import Annotated, Any, Literal, Self, TypeVar, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

T = TypeVar("T")
Auto = Literal["auto"]
_LARGEST, _COLDEST = 1e12, 1e-6


class Section(BaseModel):
    """A frozen group of settings that refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, frozen=True, use_attribute_docstrings=True
    )

    def updated(self, **changes: Any) -> Self:
        """A validated copy with some values replaced."""
        return self.model_validate({**dict(self), **changes})


class OutOfReasonError(ValueError):
    """A value beyond a bound so wide that no description mentions it."""


class SettingError(ValueError):
    """Raised by a rule that spans several keys, to say which of them to point at."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def if_auto(value: T | Auto, choice: T) -> T:
    """`value`, or `choice` if that is `auto`."""
    return choice if value == "auto" else value


def share_of(percentage: str) -> float:
    """0.05 for `5%`."""
    return float(percentage.removesuffix("%")) / 100


def _a_percentage(text: str) -> str:
    if not (text.endswith("%") and 1e-6 <= share_of(text) <= 1):
        raise ValueError("not a percentage")
    return text


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("not a number")
    if isinstance(value, str) and "e" in value.lower():
        return float(value)  # lets 1e4 be a whole number
    return value


def _as_list(value: Any) -> Any:
    """Splits text such as `(96,96,3)` or `(0)`, which is how classic files write lists."""
    if isinstance(value, str):
        return [part.strip() for part in value.strip("()[] ").split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _nan_as_a_word(value: Any) -> Any:
    return "nan" if str(value).lower() in ("nan", ".nan") else value


def _ordered(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the lower bound comes first")
    return pair


def _within_reason(value: Any) -> Any:
    number = float(value) if isinstance(value, str) else value
    if isinstance(number, int | float) and _LARGEST < number < math.inf:
        raise OutOfReasonError(f"at most {_LARGEST:g}")
    return value


def _warm_enough(temperature: float) -> float:
    if temperature < _COLDEST:
        raise OutOfReasonError(f"at least {_COLDEST:g}")
    return temperature


Number = BeforeValidator(_not_a_switch)
Reasonable = BeforeValidator(_within_reason)
Listed = BeforeValidator(_as_list)
Ordered = AfterValidator(_ordered)
InPercent = AfterValidator(_a_percentage)
NoneIsAWord = BeforeValidator(lambda value: "none" if value is None else value)

Text = Annotated[str, BeforeValidator(_as_text)]
Real = Annotated[float, Number]
Count = Annotated[int, Field(ge=1), Number, Reasonable]
Plural = Annotated[int, Field(ge=2), Number, Reasonable]
Natural = Annotated[int, Field(ge=0), Number, Reasonable]
Seed = Annotated[int, Field(ge=0, lt=2**63), Number]
Side = Annotated[int, Field(ge=1, le=8192), Number]
Byte = Annotated[int, Field(ge=0, le=255), Number]
Positive = Annotated[float, Field(gt=0), Number, Reasonable]
Temperature = Annotated[Positive, AfterValidator(_warm_enough)]
NonNegative = Annotated[float, Field(ge=0), Number, Reasonable]
Probability = Annotated[float, Field(ge=0, le=1), Number]
Fraction = Annotated[float, Field(gt=0, le=1), Number]
Share = Annotated[float, Field(ge=0, lt=1), Number]
Percentage = Annotated[str, InPercent]

# NaN is kept as a word, since it equals nothing and JSON cannot hold it.
NoData = Annotated[Literal["nan"] | Real, BeforeValidator(_nan_as_a_word)]

Counts = Annotated[list[Count], Field(min_length=1), Listed]
Reals = Annotated[list[Real], Field(min_length=1), Listed]
Positives = Annotated[list[Positive], Field(min_length=1), Listed]
Interval = Annotated[tuple[Real, Real], Listed, Ordered]
PositiveInterval = Annotated[tuple[Positive, Positive], Listed, Ordered]
FractionInterval = Annotated[tuple[Fraction, Fraction], Listed, Ordered]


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
    return _words(field.annotation, field.metadata)


def _words(kind: Any, metadata: list[Any]) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        extras = [item for extra in arguments[1:] for item in getattr(extra, "metadata", [extra])]
        return _words(arguments[0], metadata + extras)
    if InPercent in metadata:
        return "a percentage of the run, such as 5%"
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
