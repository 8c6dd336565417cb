"""`Encoder.feature_maps`, against what torchvision, timm and transformers give."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from tiny_models import save_model
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

import simclr
from simclr.io.errors import UserError
from simclr.models import CUSTOM, Architecture, Weights, build_backbone
from simclr.preprocessing import Preprocessing

WIDE = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
PLAIN = Preprocessing((32, 32, 3), (0.0,) * 3, (1.0,) * 3)


def untrained(name, **options):
    architecture = Architecture(name, **options)
    state = build_backbone(architecture)[0].state_dict()
    return simclr.Encoder(Weights(architecture, PLAIN, state))


def described_maps(encoder, images=WIDE):
    maps, (height, width) = encoder.feature_maps(images), images.shape[2:]
    pairs = zip(encoder.feature_channels, encoder.feature_strides, strict=True)
    assert [x.shape for x in maps] == [(2, c, height // s, width // s) for c, s in pairs]
    return maps


def test_a_resnet_gives_the_four_stages_that_torchvision_does():
    encoder = untrained("resnet18")
    stages = create_feature_extractor(encoder.backbone, [f"layer{n}" for n in (1, 2, 3, 4)])
    torch.testing.assert_close(described_maps(encoder), list(stages(WIDE).values()))
    assert encoder.feature_strides == [4, 8, 16, 32]


@pytest.mark.parametrize("name", ["test_convnext", "test_resnet", "test_vit"])
def test_a_timm_model_gives_its_own_intermediates(name):
    pytest.importorskip("timm")
    encoder = untrained(name, **{"image_size": (32, 32)} if "vit" in name else {})
    theirs = encoder.backbone.forward_intermediates(WIDE, intermediates_only=True)
    wanted = [theirs[at] for at in (1, 2, 4, 5)] if "vit" in name else theirs[-4:]
    torch.testing.assert_close(described_maps(encoder), wanted)


@pytest.mark.parametrize(
    "name", ["Dinov2WithRegistersModel", "DeiTForImageClassificationWithTeacher", "ConvNextV2Model"]
)
def test_a_transformers_model_gives_its_hidden_states_without_special_tokens(name):
    save_model(name)
    encoder = simclr.load_encoder("model")
    images = WIDE[..., :16, :24] if "Dino" in name else WIDE[..., :32, :32]
    maps = described_maps(encoder, images)
    states = encoder.backbone.model(images, output_hidden_states=True).hidden_states[1:]
    for ours, theirs in zip(maps, states, strict=True):
        if theirs.ndim == 3:
            ours, theirs = ours.flatten(2).mT, theirs[:, -ours[0, 0].numel() :]
        torch.testing.assert_close(ours, theirs)


def test_the_small_networks_last_map_averages_to_its_features_even_if_mirrored(run):
    encoder = simclr.load_encoder(run)
    maps = described_maps(encoder)
    torch.testing.assert_close(maps[-1].mean(dim=(2, 3)), encoder.backbone.last_features(WIDE))
    mirrored = simclr.Encoder(encoder.current_weights().with_readout("root_mirrored"))
    torch.testing.assert_close(mirrored.feature_maps(WIDE), maps)


def test_maps_keep_gradients_follow_a_copy_and_leave_no_hook(run):
    encoder = simclr.load_encoder(run)
    encoder.feature_maps(WIDE)[0].sum().backward()
    assert encoder.backbone.stem[0].weight.grad.any()
    assert not any(part._forward_hooks for part in encoder.modules())
    twin = copy.deepcopy(encoder)
    nn.init.zeros_(twin.backbone.stem[0].weight)
    assert not twin.feature_maps(WIDE)[0].equal(encoder.feature_maps(WIDE)[0])


def test_threads_get_their_own_maps(run):
    encoder, batches = simclr.load_encoder(run), [WIDE * number for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(encoder.feature_maps, batches))
    torch.testing.assert_close(found, list(map(encoder.feature_maps, batches)))


def test_a_users_module_has_maps_and_a_join_or_a_perceptron_is_refused(run):
    def own(*layers):
        module = nn.Sequential(*layers)
        weights = Weights(Architecture(CUSTOM), PLAIN, module.state_dict())
        return simclr.Encoder(replace(weights, module=module))

    stages = nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 6, 3, 2, 1), nn.Conv2d(6, 7, 1)
    encoder = own(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(7, 5))
    described_maps(encoder)
    assert (encoder.feature_channels, encoder.feature_strides) == ([4, 7], [2, 4])
    with pytest.raises(UserError, match="no layer of your own module gives a feature map"):
        own(nn.Flatten(), nn.Linear(3072, 5)).feature_maps(WIDE)
    with pytest.raises(UserError, match="Load one of them"):
        simclr.load_encoder(f"{run}+{run}").feature_maps(WIDE)
