"""What an encoder says about its origin, in new files and in those of earlier releases."""

import pytest
import torch
import torchvision
from support import ROOT, TINY
from tiny_models import save_model

import simclr
from simclr.config.dataset import DatasetSettings
from simclr.export import export_encoder
from simclr.models.loading import adjusted, read_weights
from simclr.models.weights import JoinedWeights, Kind

STORED = ROOT / "tests/project/format-1"


def test_files_that_state_no_kind_get_one():
    assert read_weights(STORED / "probe").kind is Kind.TRAINED
    joined = read_weights(STORED / "joined")
    assert isinstance(joined, JoinedWeights) and joined.kind is Kind.JOINED
    assert Kind.JOINED not in [member.kind for member in joined.members()]


def test_a_run_and_its_export_are_trained(run):
    assert read_weights(run).kind is Kind.TRAINED
    export_encoder(run, "safetensors", "out")
    assert read_weights("out").kind is Kind.TRAINED


@pytest.mark.slow
def test_a_run_from_a_public_model_is_adapted(shapes):
    save_model("Dinov2Model")
    assert read_weights("model").kind is Kind.PUBLIC
    settings = {key: value for key, value in TINY.items() if not key.startswith("model.")}
    run = simclr.pretrain(settings, data=shapes, fine_tune_from="model", max_steps=1)
    assert read_weights(run).kind is Kind.ADAPTED
    members = read_weights(f"{run}+model").members()
    assert [member.kind for member in members] == [Kind.ADAPTED, Kind.PUBLIC]


def test_reading_returns_its_notes_and_prints_nothing(run, capsys):
    torch.save(torchvision.models.resnet18().state_dict(), "other.pth")
    capsys.readouterr()
    weights = adjusted(read_weights(f"{run}+other.pth"), DatasetSettings())
    assert weights.members()[1].kind is Kind.FOREIGN
    assert sum("this is assumed" in note.text for note in weights.notes) == 1
    assert capsys.readouterr() == ("", "")
