"""The one rule that cleans the labels and groups of every table."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from simclr._config.dataset import DatasetSettings
from simclr._console import notice, some, warn
from simclr._errors import UserError
from simclr._files import read_text

# As in #N/A, #DIV/0! and #NAME?, in any language. A bare #3 or #red is a name.
_NO_VALUE = re.compile(r"#\S+[!?]|#\w/\w{1,2}|#NV|#{3,}|Err:\d{3}|(?i:n/a)|<NA>|NaN|nan|NULL|\\N")
_WHOLE = re.compile(r"([+-]?\d{1,99})(?:[.,]0+)?")
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([., '’])\d{3}(?:\2\d{3}){0,9})(?:(?!\2)[.,]0+)?")


def tidy(cell: str) -> str:
    """With accents composed, and one plain space for each run of spaces of any kind."""
    if not cell.isascii():
        cell = re.sub("[\ufeff\u200b\u2060\u00ad]", "", unicodedata.normalize("NFC", cell))
    return " ".join(cell.split())


def is_no_number(cell: str) -> bool:
    """Whether a cell in a column of numbers stands for none."""
    return cell.lower() in ("", "na", "nan", "null") or bool(_NO_VALUE.fullmatch(cell))


def identity(name: str) -> str:
    """Equal for the spellings of one name. A single letter keeps its case, as in an alphabet."""
    name = tidy(name)
    number = name.replace("−", "-")
    if match := _GROUPED.fullmatch(number):
        return str(int(match[1].replace(match[2], "")))
    if match := _WHOLE.fullmatch(number):
        return str(int(match[1]))
    return name.casefold() if len(name) > 1 else name


def clean_names(cells: Sequence[str], what: str, literal: Collection[str] = ()) -> list[str]:
    """One spelling for each name, and "" for no value. `literal` names stay as they are."""
    counts = Counter(cells)
    names = {cell: tidy(cell) for cell in counts}
    absent = _without_value(set(names.values())).difference(literal)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, name in names.items():
        if name not in absent:
            spellings[identity(name)][name] += counts[cell]

    chosen, merged = dict.fromkeys(absent, ""), []
    for key, found in spellings.items():
        commonest = max(sorted(found), key=found.__getitem__)
        usual = key if _WHOLE.fullmatch(key) and (key in found or " " in commonest) else commonest
        is_told_apart = len(found.keys() & literal) > 1
        chosen |= {name: name if is_told_apart else usual for name in found}
        if len(found) > 1 and not is_told_apart:
            merged.append(" = ".join(sorted(found)))
    if absent - {""}:
        count = sum(counts[cell] for cell, name in names.items() if name and name in absent)
        notice(f"{what}: {count:,} cells that read {some(sorted(absent - {''}))} count as empty")
    if merged:
        warn(f"{what}: these spellings count as one: {some(merged)}")
    if doubtful := sorted(spellings.keys() & {"na", "null", "-", "?"}):
        notice(f"{what}: {some(doubtful)} counts as a name. Empty those cells if it means none")
    if len({key.casefold() for key in spellings}) < len(spellings):
        warn(f"{what}: single letters that differ in case count as different names")
    return [chosen[names[cell]] for cell in cells]


def _without_value(names: set[str]) -> set[str]:
    marks = set(filter(is_no_number, names))
    others = names - marks
    if all(_WHOLE.fullmatch(identity(name)) for name in others):
        return marks
    # R writes NA for no value, but among codes such as EU and AS it is one of them.
    are_codes = all(re.fullmatch(r"[A-Z]{2}", name) for name in others)
    return {
        name
        for name in marks
        if not name or _NO_VALUE.fullmatch(name) or (name == "NA" and not are_codes)
    }


def clean_labels(cells: Sequence[str], table: str, settings: DatasetSettings) -> list[str]:
    listed = read_class_list(Path(settings.classes), settings.encoding) if settings.classes else []
    labels = clean_names(cells, f"the labels of {table}", set(listed))
    distinct = set(labels) - {""}
    if not all(_WHOLE.fullmatch(identity(label)) for label in distinct):
        return labels
    # Classes that are numbers are named in digits alone, so that they sort and convert as such.
    marked = (label for label in distinct if not re.fullmatch(r"[+-]?\d+|\d+[.,]\d{3}", label))
    digits = {label: identity(label) for label in marked}
    return [digits.get(label, label) for label in labels]


def in_class_order(names: set[str]) -> list[str]:
    return sorted(names, key=int if all(name.isdecimal() for name in names) else str)


def read_class_list(path: Path, encoding: str | None) -> list[str]:
    lines = (tidy(line.strip("\x1a")) for line in read_text(path, encoding).splitlines())
    classes = list(filter(None, lines))
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(f"{path} lists the class {repeated[0]} twice. Keep one.")
    return classes
