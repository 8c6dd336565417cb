import pytest
import torch
import torchvision
from torch import nn

from simclr import ResNetSimCLR


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "resnet50",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "resnet34",
                "resnet101",
                "resnet152",
                "resnext50_32x4d",
                "wide_resnet50_2",
                "densenet121",
            )
        ),
    ],
)
def test_backbones_are_torchvisions(name):
    network, stock = ResNetSimCLR(name, 24).eval(), torchvision.models.get_model(name).eval()
    setattr(stock, "classifier" if "dense" in name else "fc", nn.Identity())
    stock.load_state_dict(network.backbone.state_dict())
    images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        (features, projections), expected = network(images), stock(images)
    assert (features - expected).abs().max() <= 1e-4 * expected.abs().max()
    assert projections.shape == (2, 24)


@pytest.mark.parametrize("base", ["resnet_small", "resnet18"])
@pytest.mark.parametrize(
    ("norm", "kind"),
    [("batch", nn.BatchNorm2d), ("group", nn.GroupNorm), ("instance", nn.InstanceNorm2d)],
)
def test_norms_stem_bands_and_head(base, norm, kind):
    network = ResNetSimCLR(base, 5, stem="small", norm=norm, bands=4, head_layers=3, head_width=7)
    norms = {type(part) for part in network.modules() if "Norm" in type(part).__name__}
    assert norms == ({kind, nn.BatchNorm1d} if norm == "batch" else {kind})
    assert [part.out_features for part in network.head if isinstance(part, nn.Linear)] == [7, 7, 5]
    assert next(w for w in network.parameters() if w.ndim == 4).shape[1:] == (4, 3, 3)
    assert network(torch.randn(2, 4, 16, 16))[1].shape == (2, 5)


def test_a_timm_backbone_and_an_unknown_name():
    pytest.importorskip("timm")
    assert ResNetSimCLR("mobilenetv3_small_050", 6)(torch.randn(2, 3, 32, 32))[1].shape == (2, 6)
    with pytest.raises(ValueError, match="Did you mean resnet18"):
        ResNetSimCLR("resnett18")


def test_the_readouts_pool_what_they_say():
    networks = {
        readout: ResNetSimCLR("resnet_small", width=8, stem="small", readout=readout).eval()
        for readout in ("last", "layers", "mirrored")
    }
    for network in networks.values():
        network.load_state_dict(networks["last"].state_dict())
    images = torch.randn(2, 3, 16, 32, generator=torch.Generator().manual_seed(0))
    (last, projection), (layers, same), (mirrored, _) = (n(images) for n in networks.values())
    parts = networks["last"].backbone
    second = parts.layer1(first := parts.stem(images))
    third = parts.layer2(second)  # the shortcut starts closed
    pooled = [x for maps in (first, second, third) for x in (maps.mean((2, 3)), maps.amax((2, 3)))]
    centres = [maps[:, :, 1:3, 2:6].mean((2, 3)) for maps in (second, third)]
    torch.testing.assert_close(layers, torch.cat([last, *pooled, *centres], dim=1))
    torch.testing.assert_close(same, projection)
    torch.testing.assert_close(mirrored, (layers + networks["layers"](images.flip(3))[0]) / 2)
    with pytest.raises(ValueError, match="has no readout layers"):
        ResNetSimCLR("resnet18", readout="layers")


def test_extra_layers_are_residual_and_change_the_last_features_alone():
    plain, deep = (
        ResNetSimCLR("resnet_small", width=8, readout="layers", extra_layers=extra).backbone.eval()
        for extra in (0, 2)
    )
    assert not deep.load_state_dict(plain.state_dict(), strict=False).unexpected_keys
    images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for extra in deep.layer3:
        assert not deep(images).equal(plain(images))
        assert deep(images)[:, 1024:].equal(plain(images)[:, 1024:])
        extra[2].weight.data.zero_()
    assert deep(images).equal(plain(images))
    with pytest.raises(ValueError, match="extra_layers is for resnet_small"):
        ResNetSimCLR("resnet18", extra_layers=2)


@pytest.mark.parametrize(("root", "plain"), [("root", "layers"), ("root_mirrored", "mirrored")])
def test_a_root_readout_adds_the_last_centre_and_leaves_the_projection(root, plain):
    ours, theirs = (
        ResNetSimCLR("resnet_small", width=8, stem="small", readout=readout).eval()
        for readout in (root, plain)
    )
    ours.backbone.gate.data.fill_(-1)  # which makes some features negative
    theirs.load_state_dict(ours.state_dict())
    maps = []
    theirs.backbone.expansion.register_forward_hook(lambda *call: maps.append(call[-1]))
    images = torch.randn(2, 3, 16, 32, generator=torch.Generator().manual_seed(0))
    (roots, projection), (features, same) = ours(images), theirs(images)
    centre = torch.stack(maps)[..., 1:3, 2:6].mean((0, 3, 4))
    assert (features < 0).any() and (features == 0).any()
    expected = torch.cat([features.clamp(min=0), centre], dim=1)
    torch.testing.assert_close(roots**2, expected + 1e-4)
    torch.testing.assert_close(projection, same)
    assert roots.shape[1] == ours.backbone.num_features
    assert ours.architecture.unmirrored().readout == "root"
    roots.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in ours.backbone.parameters())
