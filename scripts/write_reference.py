"""Generates config.yaml, docs/settings.md and docs/api.md: python -m scripts.write_reference"""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from feature_eval.core import settings as evaluation
from feature_eval.probing.run_differences import format_setting
from scripts.api_reference import api_blocks
from simclr.config.fields import Section, describe
from simclr.config.layers import fields_of, flatten
from simclr.config.schema import CommonSettings, PretrainSettings, TrainingSettings
from simclr.slides.settings import TileSettings

ROOT = Path(__file__).parent.parent
_MAIN_SETTINGS = (
    *("dataset.source", "dataset.input_shape", "max_minutes", "epochs", "batch_size"),
    *("learning_rate", "model.base_model", "fine_tune_from", "loss.temperature"),
    *("augment.crop_scale", "dataset.s", "device"),
)
_CONFIG_HEAD = """\
# The default settings of `python run.py`. Edit them here, or override them on the command line:
#     python run.py --data my_images max_minutes=10 loss.temperature=0.1
# A value of `auto` is chosen to suit the data and the machine, and the run prints its choice."""
_PAGE_HEAD = """\
# Settings

Every command takes settings as `key=value` arguments. A dot names a key inside a section, and
commas separate the items of a list:

```sh
python run.py --data my_images max_minutes=10 loss.temperature=0.1 dataset.input_shape=96,96,3
```

Most runs need only a few settings. [config.yaml](../config.yaml) starts with the dozen that matter
most. A value of `auto` is chosen to suit the data and the machine, and the choice is printed.

`none` means `null` for a setting that can be null, an empty list for a list, and otherwise the word
itself. If `target_recall` is set, `target_class=none` names a class called `none`.

## Config files and recipes

Pretraining also reads settings from YAML files. Later sources override earlier ones, in this order:

1. The defaults in the tables below.
2. Each `--config`, which names a YAML file or a recipe. Without one, `run.py` reads the
   `config.yaml` beside it.
3. The `key=value` arguments.

`epochs`, `max_steps` and `max_minutes` are three ways to set the length of a run, so setting one
clears any that an earlier source set. A config file may have up to 256 KiB and 8 levels of nesting.

Each run saves its settings, with the values that `auto` chose, as `config.yaml` in its own folder.
Pass that file as `--config` to repeat the run.

| recipe | what it is for |
| --- | --- |
| `fast` | the best accuracy in a given time, with four views and the Muon optimizer |
| `teacher`, `semi` | also learning from [a public encoder, or from a few labels](guided.md) |
| `backbone` | a stock network for [detection and segmentation](backbone.md) |
| `adapt` | training the last block of a [public encoder](encoders.md) with SimCLR |
| `pathology`, `satellite` | views for tissue or aerial images: `--config fast --config satellite` |
| `classic`, `dsmil` | the models and preprocessing of sthalles/SimCLR and of dsmil-wsi |
| `cifar10`, `stl10`, `imagenet` | published GPU recipes, [slightly changed](training.md#recipes) |

The `config.yaml` files of sthalles/SimCLR and dsmil-wsi work unchanged, if you add `--data`. Keys
that they leave out take the defaults below. To get the original model too, use
`--config classic --config theirs.yaml`.

The heading of each table below names the commands that take its settings. `make docs` generates
this page from the code.
"""
# (heading, schema, base): a table lists the keys that the base lacks or gives another default.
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


def config_lines() -> Iterator[str]:
    """Yields config.yaml: the main settings by dotted key, then the others by section."""
    fields, defaults = dict(fields_of(PretrainSettings)), flatten(PretrainSettings())

    def setting(key: str, name: str, indent: str = "") -> str:
        comment = textwrap.fill(fields[key].description or "", 98 - len(indent))
        text = f"{textwrap.indent(comment, '# ')}\n{name}: {format_setting(defaults[key])}"
        return textwrap.indent(text, indent)

    yield _CONFIG_HEAD
    yield "\n# ===== The settings that matter most =====\n"
    yield from (setting(key, key) for key in _MAIN_SETTINGS)
    yield "\n# ===== All other settings =====\n"
    others, opened = [key for key in fields if key not in _MAIN_SETTINGS], ""
    for key in sorted(others, key=lambda key: "." in key):
        section, _, name = key.rpartition(".")
        if section != opened:
            opened = section
            yield f"\n{section}:"
        yield setting(key, name, "  " if section else "")


def page_lines() -> Iterator[str]:
    """Yields docs/settings.md."""
    yield _PAGE_HEAD.rstrip()
    for title, schema, base in _PARTS:
        yield f"\n## {title}\n\n| key | default | meaning | values |\n| --- | --- | --- | --- |"
        defaults, inherited = flatten(schema()), flatten(base())
        for key, field in fields_of(schema):
            if key not in inherited or inherited[key] != defaults[key]:
                default = format_setting(defaults[key])
                meaning = str(field.description).replace("\n", " ")  # a row is one line
                meaning = meaning.replace("|", "\\|")  # a bare bar would end the cell
                yield f"| `{key}` | `{default}` | {meaning} | {describe(field)} |"


def contents() -> dict[Path, str]:
    """Returns the text of each generated file."""
    return {
        ROOT / "config.yaml": "\n".join(config_lines()) + "\n",
        ROOT / "docs/settings.md": "\n".join(page_lines()) + "\n",
        ROOT / "docs/api.md": "\n\n".join(api_blocks()) + "\n",
    }


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text, encoding="utf-8")
