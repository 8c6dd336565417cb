"""Writes config.yaml and docs/settings.md from the schemas: python -m scripts.write_reference"""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feature_eval.core import settings as evaluation
from simclr.config.fields import Section, describe
from simclr.config.layers import fields_of, flatten
from simclr.config.schema import CommonSettings, PretrainSettings, TrainingSettings
from simclr.slides.settings import TileSettings

ROOT = Path(__file__).parent.parent
_CONFIG_HEAD = """\
# The defaults. `python run.py` reads this file, and `key=value` arguments override it.
# `auto` is decided from the data and the machine, and the run prints what it chose.
"""
_PAGE_HEAD = """\
# Settings

Every command takes settings as `key=value`, such as `loss.temperature=0.1` or
`dataset.input_shape=96,96,3`. Pretraining also reads them from YAML: the defaults come first, then
each `--config` in turn, then `key=value`. Without `--config`, `run.py` reads the `config.yaml`
beside it. A run's own `config.yaml` holds what `auto` chose, and repeats the run.

`epochs`, `max_steps` and `max_minutes` each set the length. The last layer that names one decides.
A config may have up to 256 KiB and 8 levels of nesting.

| recipe for `--config` | what it is |
| --- | --- |
| `fast` | the most accuracy for a time budget, with four views and Muon |
| `adapt` | SimCLR on the last block of a [public encoder](encoders.md) |
| `pathology`, `satellite` | views to suit them. They stack: `--config fast --config satellite` |
| `classic`, `dsmil` | the models and preprocessing of sthalles/SimCLR and of dsmil-wsi |
| `cifar10`, `stl10`, `imagenet` | published GPU recipes, [slightly changed](training.md#recipes) |

The `config.yaml` files of sthalles/SimCLR and dsmil-wsi run unchanged, given `--data`. What they
leave out follows the defaults below. For the original model too, use
`--config classic --config theirs.yaml`.

`make docs` writes this page from the code.
"""
# Each part lists the keys that its base lacks, or has with another default.
_PARTS: list[tuple[str, type[Section], type[Section]]] = [
    ("Every command", CommonSettings, Section),
    ("Pretraining, finetune and distill", TrainingSettings, CommonSettings),
    ("Pretraining", PretrainSettings, TrainingSettings),
    (
        "Every command of feature_eval but finetune and distill",
        evaluation.FrozenSettings,
        CommonSettings,
    ),
    ("linear and knn", evaluation.ProbeSettings, evaluation.FrozenSettings),
    ("linear", evaluation.LinearSettings, evaluation.ProbeSettings),
    ("knn", evaluation.KnnSettings, evaluation.ProbeSettings),
    (
        "finetune, which also takes the other `augment` keys",
        evaluation.FinetuneSettings,
        PretrainSettings,
    ),
    ("fit", evaluation.FitSettings, evaluation.FrozenSettings),
    ("distill", evaluation.DistillSettings, TrainingSettings),
    ("extract", evaluation.ExtractSettings, evaluation.FrozenSettings),
    ("predict", evaluation.PredictSettings, evaluation.FrozenSettings),
    ("report", evaluation.ReportSettings, evaluation.FrozenSettings),
    ("pick", evaluation.PickSettings, evaluation.FrozenSettings),
    ("similar", evaluation.SimilarSettings, evaluation.FrozenSettings),
    ("tile", TileSettings, CommonSettings),
]


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def config_lines() -> Iterator[str]:
    yield _CONFIG_HEAD
    defaults, opened = flatten(PretrainSettings()), ""
    for key, field in sorted(fields_of(PretrainSettings), key=lambda item: "." in item[0]):
        section, _, name = key.rpartition(".")
        if section != opened:
            opened = section
            yield f"\n{section}:"
        indent = "  " * bool(section)
        comment = f"{indent}# "
        yield textwrap.fill(
            field.description or "", 100, initial_indent=comment, subsequent_indent=comment
        )
        yield f"{indent}{name}: {_as_yaml(defaults[key])}"


def page_lines() -> Iterator[str]:
    yield _PAGE_HEAD.rstrip()
    for title, schema, base in _PARTS:
        yield f"\n## {title}\n\n| key | default | meaning | values |\n| --- | --- | --- | --- |"
        defaults, inherited = flatten(schema()), flatten(base())
        for key, field in fields_of(schema):
            if key not in inherited or inherited[key] != defaults[key]:
                default = _as_yaml(defaults[key])
                meaning = str(field.description).replace("\n", " ")  # a row is one line
                yield f"| `{key}` | `{default}` | {meaning} | {describe(field)} |"


def contents() -> dict[Path, str]:
    files = {"config.yaml": config_lines(), "docs/settings.md": page_lines()}
    return {ROOT / name: "\n".join(lines) + "\n" for name, lines in files.items()}


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text, encoding="utf-8")
