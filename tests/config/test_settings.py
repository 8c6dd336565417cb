import os
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, call

from simclr.config.layers import (
    RECIPES,
    fields_of,
    from_arguments,
    from_config,
    load_settings,
    to_yaml,
)
from simclr.config.schema import PretrainSettings
from simclr.io.errors import UserError

KEYS = [key for key, _ in fields_of(PretrainSettings)]
STHALLES = """\
batch_size: 512
epochs: 80
eval_every_n_epochs: 1
fine_tune_from: None
log_every_n_steps: 50
weight_decay: 10e-6
fp16_precision: False

model:
  out_dim: 256
  base_model: "resnet18"

dataset:
  s: 1
  input_shape: (96,96,3)
  num_workers: 0
  valid_size: 0.05

loss:
  temperature: 0.5
  use_cosine_similarity: True
"""
DSMIL = (
    STHALLES.replace("512", "4096")
    .replace("None", "''")
    .replace("96,96", "224,224")
    .replace("0.05", "0.1")
    .replace("model:\n ", "n_gpu: 1\ngpu_ids: (0)\nmodel:\n ")
)


def load(text="", *arguments, encoding="utf-8"):
    Path("my.yaml").write_bytes(text.encode(encoding))
    return load_settings(PretrainSettings, [from_config("my.yaml"), from_arguments(arguments)])


def test_config_yaml_states_every_default():
    layer = from_config(ROOT / "config.yaml")
    assert sorted(layer) == sorted(KEYS)
    assert load_settings(PretrainSettings, [layer]) == PretrainSettings()


@pytest.mark.parametrize(
    ("text", "side"), [(STHALLES, 96), (DSMIL, 224)], ids=["sthalles", "dsmil"]
)
def test_classic_files_run_unchanged(text, side, shapes, capsys):
    settings = load(text)
    assert settings.weight_decay == 1e-5 and not settings.fine_tune_from
    assert settings.dataset.input_shape == (side, side, 3)
    assert call("simclr", "--config", "my.yaml", "--data", shapes, "--dry-run") == 0
    assert "resnet18" in capsys.readouterr().out


@pytest.mark.parametrize(("text", "ids"), [("(0)", [0]), ("(0,1)", [0, 1]), ("[0,1]", [0, 1])])
def test_gpu_ids_in_each_classic_spelling(text, ids):
    assert load(f"gpu_ids: {text}").gpu_ids == load("", f"gpu_ids={text}").gpu_ids == ids


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_each_recipe_trains(recipe, shapes, run):
    small = ["max_steps=2", "batch_size=4", "dataset.input_shape=40,40,3", "monitor.enabled=false"]
    if recipe == "imagenet":
        small.append("model.base_model=resnet18")
    if recipe == "adapt":
        small.append(f"fine_tune_from={run}")
    assert call("simclr", "--config", recipe, "--data", shapes, "--out", "run", *small) == 0
    assert Path("run/encoder.pt").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "seed: 1\nbatchsize: 4",
            r"my.yaml, line 2: unknown setting batchsize. Did you mean batch_size",
        ),
        ("temperature: 1", r"Did you mean loss.temperature"),
        ("seed: 1\nseed: 2", r"my.yaml, line 2: duplicate key seed"),
        ("loss:\n  temperature: 1\nloss:\n  temperature: 2", r"line 3: duplicate key loss"),
        (
            "loss:\n  temperature: 0",
            r"line 2: loss.temperature is '0', but must be a number \(above 0",
        ),
        ("batch_size: many", r"line 1: batch_size is 'many'"),
        ("batch_size: 2.5", r"batch_size is '2.5'"),
        ("learning_rate: nan", r"learning_rate is 'nan'"),
        ("epochs: 3\nmax_steps: 4", r"line 2: epochs and max_steps both set the length"),
        ("precision: bf16\nfp16_precision: true", r"line 2: fp16_precision cannot be"),
        ("augment:\n  crop_scale: [0.9, 0.2]", r"the smaller first"),
        ("model: resnet18", r"model is a section"),
        ("seed: [1", r"my.yaml, line 1: not valid YAML"),
        ("- a\n- b", r"key: value"),
        ("a: " + "[" * 5000, r"nests deeper"),
        ("#" * 300_000, r"too large"),
        ("a: &a [*a]", r"nests deeper"),
        ("weight_decay: __import__('os').mkdir('ran')", r"weight_decay is"),
        ("seed: !!python/object/apply:os.mkdir [ran]", r"seed is"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.slow
def test_a_bad_file_gets_its_key_and_line(text, message):
    with pytest.raises(UserError, match=message):
        load(text)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "setting",
    [
        *("encoding=klingon", "encoding=hex", "layout=both", "num_workers=100000", "s=1e30"),
        *("std=1e-60", "mean=1e60", "float_range=0,1e300", "uint16_range=70000,80000"),
        *("input_shape=32,32,5000", "input_shape=8192,8192,100", "center_crop=1e-9"),
        *("cache_gb=1e308", "root=a\0b"),
    ],
)
def test_absurd_dataset_settings_are_refused(setting):
    with pytest.raises(UserError, match=f"dataset.{setting.partition('=')[0]} "):
        load("", f"dataset.{setting}")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_no_config():
    os.mkfifo("pipe.yaml")
    with pytest.raises(UserError, match="neither a file nor"):
        from_config("pipe.yaml")


def test_no_break_spaces_are_spaces_except_inside_a_value():
    text = "dataset:\n~~source:~my~data~# a~b\n~~bands:~[1,~2]~\nseed:~3".replace("~", "\u00a0")
    found = load(text)
    assert (found.dataset.source, found.dataset.bands, found.seed) == ("my\u00a0data", [1, 2], 3)


@pytest.mark.parametrize("value", ["0%", "101%", "nan%", "%", "5%%", "five"])
def test_a_bad_percentage_is_refused(value):
    with pytest.raises(UserError, match="warmup_epochs .* or a percentage of the run"):
        load("", f"warmup_epochs={value}")


def test_the_last_layer_to_name_a_length_decides():
    settings = load("epochs: 7\nseed: 3", "max_minutes=2")
    assert (settings.epochs, settings.max_minutes, settings.seed) == (None, 2, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_from_windows_editors(encoding, capsys):
    settings = load("# é\r\ndataset:\r\n  source: café\r\n", encoding=encoding)
    assert settings.dataset.source == "café"
    assert ("1252" in capsys.readouterr().err) == (encoding == "cp1252")


@given(st.floats(1e-12, 1e6), st.integers(2, 10**6), st.booleans())
def test_resolved_settings_read_back(tmp_path_factory, rate, batch, switch):
    settings = PretrainSettings(learning_rate=rate, batch_size=batch, deterministic=switch)
    path = tmp_path_factory.mktemp("yaml") / "config.yaml"
    path.write_text(to_yaml(settings))
    assert load_settings(PretrainSettings, [from_config(path)]) == settings
    assert yaml.safe_load(path.read_text())["learning_rate"] == rate


@given(st.sampled_from(KEYS), st.text("0123456789.,-e()[] atuoinf", max_size=8))
def test_any_value_is_taken_or_refused_by_its_key(key, text):
    try:
        load_settings(PretrainSettings, [from_arguments([f"{key}={text}"])])
    except UserError as error:
        assert key in str(error)
