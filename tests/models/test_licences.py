"""Exports and reports name the public models in them, and an export has its output to itself."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from support import saved

import feature_eval
import simclr
from simclr.export import export_encoder
from simclr.io.errors import UserError
from simclr.models import Weights, read_weights

STORED = Path(__file__).parents[1] / "project" / "format-1"
SOURCES = {"published": "cc-by-nc-4.0"}
DINO, UNNAMED = "hf:facebook/dinov2-small", "any model that it started from"


@pytest.fixture
def published(public):
    shutil.copytree(public, "published")
    Path("published/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    return "published"


def test_they_survive_adapting_joining_and_exporting(published, run, shapes, capsys):
    quick = {"max_steps": 1, "batch_size": 4, "monitor.enabled": False, "augment.view_scale": 1}
    adapted = simclr.pretrain(quick, data=shapes, fine_tune_from=published, out="adapted")
    export_encoder(adapted, "transformers", "folder")
    assert json.loads(Path("folder/simclr.json").read_text())["sources"] == SOURCES
    export_encoder(f"{run}+folder", "safetensors", "both.safetensors")
    with safe_open("both.safetensors", "pt") as file:
        assert json.loads(file.metadata()["sources"]) == SOURCES
    assert [each.sources for each in read_weights("both.safetensors").members()] == [{}, SOURCES]
    assert "published (licence: cc-by-nc-4.0)" in capsys.readouterr().out


@pytest.mark.slow
def test_a_student_names_its_teachers_models(published, run, shapes):
    onnx = pytest.importorskip("onnx")
    quick = {"max_steps": 1, "batch_size": 8}
    feature_eval.fine_tune(published, shapes, out="teacher", **quick)
    feature_eval.distill_classifier("teacher", shapes, out="student", student=str(run), **quick)
    assert "published (licence: cc-by-nc-4.0)" in Path("student/report.html").read_text("utf-8")
    export_encoder("student", "onnx", "student.onnx")
    metadata = {each.key: each.value for each in onnx.load("student.onnx").metadata_props}
    assert json.loads(metadata["sources"]) == SOURCES


def test_another_tools_checkpoint_has_an_unknown_licence():
    from torchvision.models import resnet18

    torch.save(resnet18().state_dict(), "theirs.pth")
    export_encoder("theirs.pth", "torchvision", "ours.pth", dataset={"input_shape": (32, 32, 3)})
    expected = {"another tool's resnet18": "unknown"}
    assert json.loads(Path("ours.json").read_text())["sources"] == expected
    assert read_weights("ours.pth").sources == expected


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (None, {}),
        (DINO, {DINO: "apache-2.0"}),
        ("timm:resnet34.a1_in1k", {"timm:resnet34.a1_in1k": "unknown"}),
        ("timm:local-dir:/private/model", {UNNAMED: "unknown"}),
    ],
)
def test_an_older_file_says_what_it_can(start, expected):
    content = saved(STORED / "deep-end.pt")
    content["settings"]["fine_tune_from"] = start
    assert Weights.from_content(content, "old").sources == expected


def test_an_older_student_does_not_know_its_teacher():
    assert read_weights(STORED / "student").sources["its teacher"] == "unknown"


def test_a_second_export_to_one_path_is_refused_and_harms_nothing(run, monkeypatch):
    def second_export(_):
        monkeypatch.undo()
        with pytest.raises(UserError, match="another process is writing"):
            export_encoder(STORED / "probe", "safetensors", out)

    out = Path("out/x.safetensors").absolute()
    with monkeypatch.context() as monkeypatch:
        monkeypatch.setattr(os, "fsync", second_export)
        export_encoder(run, "safetensors", out)
    assert os.listdir("out") == [out.name]
    assert read_weights(out).digest() == read_weights(run).digest()
