import copy
from functools import cache
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn

import simclr
from simclr.io.console import print_notes
from simclr.io.errors import UserError
from simclr.models.foreign import read_foreign
from simclr.preprocessing import IMAGENET_MEAN

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
WIDER = torch.rand(2, 3, 40, 40, generator=torch.Generator().manual_seed(1))  # for instance norm


def settled(model, images=WIDER):
    with torch.no_grad():
        model.train()(images)  # moves the running statistics off their defaults
    return model.eval()


@cache
def resnet(norm=nn.BatchNorm2d, padding=None):
    """With a padding, it has a 3x3 stem and no max-pool."""
    torch.manual_seed(0)
    model = torchvision.models.resnet18(norm_layer=norm)
    model.fc = nn.Identity()
    if padding:
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, padding, bias=False), nn.Identity()
    return settled(model)


def keys(prefix, module=None):
    return (resnet() if module is None else module).state_dict(prefix=prefix)


def another(prefix):
    """The same network, with other weights."""
    return keys(prefix) | {f"{prefix}conv1.weight": -resnet().conv1.weight.detach()}


def sequence(model, without=()):
    return nn.Sequential(*(part for name, part in model.named_children() if name not in without))


def head(prefix):
    return keys(prefix, nn.Sequential(nn.Linear(512, 16), nn.ReLU(), nn.Linear(16, 8)))


def linear(prefix):
    return keys(prefix, nn.Linear(512, 8))


def classic(model, prefix=""):
    layers = keys(f"{prefix}l1.", nn.Linear(512, 16)) | keys(f"{prefix}l2.", nn.Linear(16, 8))
    return keys(f"{prefix}features.", sequence(model)) | layers


def read(content):
    weights = read_foreign(content, Path("model.pth"))
    print_notes(weights.notes)
    return weights


def assert_features(content, model, images=WIDER):
    weights = read(content)
    with torch.no_grad():
        torch.testing.assert_close(weights.build()[0].eval()(images), model(images))
    return weights


def assert_backbone(content):
    """For layouts of `resnet()`, whose features other tests compare: this spares building it."""
    weights, expected = read(content), keys("")
    assert str(weights.architecture) == "resnet18, imagenet stem, batch norm"
    assert weights.backbone.keys() == expected.keys()
    assert all(torch.equal(weights.backbone[key], expected[key]) for key in expected)
    return weights


def cyclic():
    content = {"net": keys("")}
    content["model"] = content
    return content


ADAM = {"state": {0: {"exp_avg": torch.zeros(64, 3, 7, 7)}}, "param_groups": [{"params": [0]}]}
LAYOUTS = {
    "torchvision": lambda: keys("") | linear("fc."),
    "lightly": lambda: {"state_dict": keys("backbone.") | head("projection_head.layers.")},
    "lightly-sequential": lambda: {"state_dict": keys("backbone.", sequence(resnet()))},
    "swav": lambda: (
        keys("module.") | head("module.projection_head.") | linear("module.prototypes.")
    ),
    "simsiam": lambda: {"state_dict": keys("module.encoder.") | head("module.encoder.fc.")},
    "vissl": lambda: {
        "classy_state_dict": {
            "base_model": {"model": {"trunk": keys("_feature_blocks."), "heads": head("0.clf.")}},
            "optimizer": ADAM,
        }
    },
    "list": lambda: [ADAM, ("net", keys("_orig_mod.module.net._orig_mod.")), 3],
    "beside-the-optimizer": lambda: keys("") | {"optimizer": ADAM, "queue": torch.zeros(8, 4)},
    "sequential-with-a-head": lambda: keys("0.", sequence(resnet())) | linear("0.11."),
    "beside-a-head-called-model": lambda: {"model": head(""), 7: keys("")},
    "sequential-in-a-sequential": lambda: keys("0.0.") | linear("1."),
    "cyclic": cyclic,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_backbone_is_found_anywhere(name, capsys):
    weights = assert_backbone(LAYOUTS[name]())
    assert (weights.preprocessing.mean, weights.head) == (IMAGENET_MEAN, {})
    assert "several" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layout", "side"),
    [
        (lambda: classic(resnet()), 224),
        (lambda: {"net": classic(resnet(), "simclr.")}, 224),
        (lambda: {"state_dict": keys("backbone.") | head("backbone.fc.")}, 96),
    ],
)
def test_sthalles_files_keep_their_head_and_plain_pixels(layout, side):
    weights = assert_backbone(layout())
    assert (weights.preprocessing.input_shape[0], weights.preprocessing.std) == (side, (1, 1, 1))
    assert str(weights.head_shape) == "16 to 8"


def test_dsmil_files_have_instance_norm_and_plain_pixels():
    model = resnet(nn.InstanceNorm2d)
    for content in (classic(model, "module."), keys("feature_extractor.", model) | linear("fc.")):
        preprocessing = assert_features(content, model).preprocessing
        assert (preprocessing.mean, preprocessing.center_crop) == ((0, 0, 0), 1)


@pytest.mark.parametrize(
    ("taken", "left", "reason"),
    [
        ("teacher_backbone.", "student_backbone.", "the teacher"),
        ("module.momentum_encoder.", "module.base_encoder.", "the teacher"),
        ("targetNet.net.", "onlineNet.net.", "the teacher"),
        ("ema.ema_model.", "ema.online_model.", "the teacher"),
        ("moco.encoder_k.", "moco.encoder_q.", "the teacher"),
        ("ema.", "", "the teacher"),
        ("module.encoder_q.", "module.encoder_k.", "the main one"),
        ("backbone.", "momentum_backbone.", "the main one"),
    ],
)
def test_of_two_backbones_one_is_taken_and_named(taken, left, reason, capsys):
    assert_backbone({"state_dict": another(left) | keys(taken)})
    taken, left = (f"state_dict.{name.removeprefix('module.')}*" for name in (taken, left))
    assert f"Taking {taken}, {reason}, and not {left}" in capsys.readouterr().err


def test_two_backbones_in_containers_of_their_own():
    assert_backbone({"student": another("module.backbone."), "teacher": keys("backbone.")})
    assert_backbone({"model_ema": another(""), "model": keys("")})
    assert_backbone({"best": keys(""), "last": keys("")})


def test_what_is_no_whole_backbone_does_not_compete():
    parameters = {key: -value.detach() for key, value in resnet().named_parameters()}
    assert_backbone({"ema": parameters, "net": keys("")})
    decoder = {"conv1.weight": (3, 64, 3, 3), "layer1.0.conv1.weight": (256, 512, 3, 3)}
    assert_backbone(keys("enc.") | {f"dec.{k}": torch.zeros(v) for k, v in decoder.items()})


@pytest.mark.parametrize("names", [("rgb.", "depth."), ("net.", "net.module."), ("cinema.", "tv.")])
def test_two_backbones_that_cannot_be_told_apart_are_refused(names):
    with pytest.raises(UserError, match=rf"\({names[0]}\*, {names[1]}\*\).*file of its own"):
        read(keys(names[0]) | another(names[1]))


def lightning(state, *groups):
    optimizers = [{"param_groups": [{"name": name} for name in groups]}] if groups else []
    return {"state_dict": state, "optimizer_states": optimizers}


@pytest.mark.parametrize(
    ("padding", "heads", "groups"),
    [
        (2, ["classifier.", "projector.0."], []),
        (2, ["classifier.", "head.mlp.0."], ["backbone", "classifier", "head"]),
        (1, ["projector.0."], []),
        (1, ["classifier."], []),
        (1, ["classifier.", "projector.0."], ["all"]),
    ],
)
@pytest.mark.slow
def test_only_solo_learns_whole_layout_gives_its_stem(padding, heads, groups, capsys):
    model = resnet(padding=padding)
    state = keys("backbone.", model) | {k: v for name in heads for k, v in linear(name).items()}
    assert_features(lightning(state, *groups), model, IMAGES)
    assert f"padding {padding} and no max-pool" in capsys.readouterr().err


def test_a_sequential_shows_which_layers_its_stem_lacks():
    small = resnet(padding=1)
    assert_features(keys("f.", sequence(small, ["maxpool"])) | head("g."), small, IMAGES)
    with pytest.raises(UserError, match="stem has 3 layers"):
        read(keys("f.", sequence(resnet(), ["maxpool"])))


@pytest.mark.parametrize(
    ("stem", "norm", "bands", "width", "extra"),
    [("small", "batch", 3, 8, 0), ("imagenet", "group", 13, 12, 2), ("small", "instance", 1, 4, 1)],
)
def test_our_own_network_from_a_loop_of_ones_own(stem, norm, bands, width, extra):
    model = simclr.ResNetSimCLR(
        "resnet_small", stem=stem, norm=norm, bands=bands, width=width, extra_layers=extra
    )
    nn.init.normal_(model.backbone.gate)
    images = torch.rand(2, bands, 32, 32)
    assert_features({"net": settled(model, images).state_dict()}, model.backbone, images)


@pytest.mark.slow
def test_a_densenet_whole_or_as_its_features(capsys):
    model = torchvision.models.densenet121().eval()
    whole, model.classifier = keys("net.", model), nn.Identity()
    weights = assert_features(whole, model, IMAGES)
    assert "ReLU before" not in capsys.readouterr().err
    old = {
        k.replace("norm1.", "norm.1."): v for k, v in keys("my_features.", model.features).items()
    }
    assert read(old).digest() == weights.digest()
    assert "ReLU before" in capsys.readouterr().err


@pytest.fixture
def generator(monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # or importing it calls home
    return pytest.importorskip("lightly.models").ResNetGenerator


@pytest.mark.slow
@pytest.mark.parametrize(("name", "splits"), [("resnet-18", 2), ("resnet-50", 0)])
def test_lightlys_generator_is_read(generator, name, splits):
    model = generator(name, num_splits=splits)
    with torch.no_grad():
        model(IMAGES)
    content, model.linear = copy.deepcopy(keys("backbone.", model)), nn.Identity()
    assert_features(content, model.eval(), IMAGES)


@pytest.mark.slow
def test_lightlys_generator_is_refused_by_name_where_it_differs(generator):
    with pytest.raises(UserError, match="ResNetGenerator.*lacks the ReLU"):
        read(keys("backbone.", sequence(generator("resnet-18"), ["linear"])))
    with pytest.raises(UserError, match="ResNetGenerator.*width 1"):
        read(keys("", generator("resnet-9", width=0.25)))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"sa.conv1.weight": torch.zeros(1, 2, 7, 7)}, "sa.conv1.weight"),
        ({"avgpool.p": torch.ones(1)}, "unexpected: avgpool.p"),
        ({"layer1.0.se.fc1.weight": torch.zeros(4, 64)}, "unexpected: layer1.0.se"),
        ({"arch": "resnetblur18"}, "resnetblur18"),
        ({"hyper_parameters": {"maxpool1": False}}, "maxpool1=False"),
    ],
)
@pytest.mark.slow
def test_networks_that_only_look_like_torchvisions_are_refused(extra, message):
    with pytest.raises(UserError, match=message):
        read(keys("") | extra).build()


def test_a_guess_about_the_network_is_said(capsys):
    parameters = {key: value.detach() for key, value in resnet().named_parameters()}
    read(parameters | linear("embedding."))
    said = capsys.readouterr().err
    assert "no running statistics" in said and "do not depend on embedding" in said


def test_a_file_without_a_backbone_shows_its_keys():
    with pytest.raises(UserError, match="no ResNet.*net.blocks.0.weight"):
        read({"net": linear("blocks.0.")})
