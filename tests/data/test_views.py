import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

from simclr.augment import transforms
from simclr.augment.parameters import draw_parameters
from simclr.augment.views import PairedViews, center_view
from simclr.config.schema import ResolvedAugment
from simclr.preprocessing import Pixels, Preprocessing

OFF = {"flip_probability": 0, "jitter_probability": 0, "grey_probability": 0, "blur_probability": 0}
ALONE = {
    "crop": {},
    "flips": {"flip_probability": 0.5, "vertical_flip_probability": 0.5},
    "turns": {"quarter_turns": True},
    "jitter": {"jitter_probability": 0.8},
    "grey": {"grey_probability": 0.5},
    "blur": {"blur_probability": 0.5},
}
ALL = {key: value for options in ALONE.values() for key, value in options.items()}


def batch(count, height, width, bands=3):
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(256, (count, height, width, bands), generator=generator).byte()
    bounds = torch.tensor([[0.0, 255.0]]).expand(count, 2)
    return Pixels(values, bounds, np.tile([height, width], (count, 1)))


def maker(side, bands=3, strength=1.0, **settings):
    preprocessing = Preprocessing((side, side, bands), (0.0,) * bands, (1.0,) * bands)
    return PairedViews.from_settings(
        ResolvedAugment(**OFF | {"view_scale": 1} | settings), strength, preprocessing
    )


def by_torchvision(image, chosen, row, views):
    view = tv.resized_crop(
        image.permute(2, 0, 1) / 255, *chosen.box[row].long().tolist(), views.size
    )
    view = tv.vertical_flip(view) if chosen.flips[row, 0] else view
    view = tv.horizontal_flip(view) if chosen.flips[row, 1] else view
    view = view.rot90(int(chosen.turns[row]), (1, 2))
    operations = tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue
    amounts = [*chosen.factors[row].tolist(), float(chosen.hue[row, 0])]
    for which in chosen.order[row].tolist() if chosen.jitter[row] else ():
        view = operations[which](view, amounts[which])
    view = tv.rgb_to_grayscale(view, len(view)) if chosen.grey[row] else view
    if sigma := float(chosen.sigma[row]):
        view = tv.gaussian_blur(view, 2 * views.blur_radius + 1, sigma)
    return view


@pytest.mark.parametrize("operations", [*ALONE.values(), ALL], ids=[*ALONE, "all"])
@pytest.mark.parametrize(
    ("shape", "side", "scale"),
    [((20, 20, 3), 24, 1), ((50, 70, 3), 48, 0.5), ((150, 170, 3), 44, 1), ((28, 28, 1), 28, 1)],
)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_each_operation_matches_torchvision(
    operations, shape, side, scale, as_on_a_gpu, monkeypatch
):
    if as_on_a_gpu:
        monkeypatch.setattr(transforms, "is_eager_cpu", lambda _: False)
    pixels, views = batch(6, *shape), maker(side, shape[2], views=3, view_scale=scale, **operations)
    chosen = draw_parameters(views.settings, 1.0, pixels.sizes, shape, (5,))
    expected = [by_torchvision(pixels.values[row // 3], chosen, row, views) for row in range(18)]
    assert expected[0].shape[1] == side * scale
    torch.testing.assert_close(views.make(pixels, (5,)), torch.stack(expected), atol=5e-4, rtol=0)


@pytest.mark.parametrize("size", [(64, 64), (40, 200)])
def test_parameters_have_torchvisions_distributions(size):
    torch.manual_seed(0)
    count, image = 2000, torch.empty(3, *size)
    settings = ResolvedAugment(
        view_scale=1, crop_scale=(0.08, 1), jitter_probability=1, blur_probability=1
    )
    ours = draw_parameters(settings, 0.5, np.tile(size, (count // 2, 1)), (*size, 3), (0,))
    crop, jitter = v2.RandomResizedCrop(8), v2.ColorJitter(0.4, 0.4, 0.4, 0.1)
    blur = v2.GaussianBlur(3, (0.1, 2))
    theirs = [
        crop.make_params([image]) | jitter.make_params([]) | blur.make_params([])
        for _ in range(count)
    ]
    factors = [f"{name}_factor" for name in ("brightness", "contrast", "saturation", "hue")]
    columns = torch.cat([ours.box, ours.factors, ours.hue], dim=1).T
    for name, column in zip(["top", "left", "height", "width", *factors], columns, strict=True):
        assert ks_2samp(column, [drawn[name] for drawn in theirs]).pvalue > 1e-3, name
    assert ks_2samp(ours.sigma, [drawn["sigma"][0] for drawn in theirs]).pvalue > 1e-3
    assert len(ours.order.unique(dim=0)) == 24


def test_chances_are_as_set_and_views_are_independent():
    settings = ResolvedAugment(
        view_scale=1, flip_probability=0.3, grey_probability=0.2, blur_probability=0.6
    )
    drawn = draw_parameters(settings, 1, np.full((4000, 2), 32), (32, 32, 3), (0,))
    happened = torch.stack([drawn.flips[:, 1], drawn.grey, drawn.sigma > 0, drawn.jitter]).float()
    assert happened.mean(dim=1).tolist() == pytest.approx([0.3, 0.2, 0.6, 0.8], abs=0.02)
    columns = torch.cat([happened, drawn.box.T[2:3]])
    both_views = torch.cat([columns[:, 0::2], columns[:, 1::2]])
    assert (both_views.corrcoef() - torch.eye(10)).abs().max() < 0.06


def test_crops_follow_the_true_aspect_of_a_squeezed_image():
    settings = ResolvedAugment(
        view_scale=1, crop_scale=(0.05, 0.2), crop_ratio=(1, 1), blur_probability=0
    )
    box = draw_parameters(settings, 1, np.tile([100, 400], (500, 1)), (200, 200, 3), (0,)).box
    assert (box[:, 2] / box[:, 3]).mean().item() == pytest.approx(4, rel=0.02)
    assert box[:, 1].min() < 3 and (box[:, 1] + box[:, 3]).max() > 197


@pytest.mark.parametrize("side", [128, 256])
def test_shrinking_does_not_alias(side):
    lines = (torch.arange(side) % 2 * 255).byte().view(1, side, 1, 1).expand(4, side, side, 3)
    pixels = batch(4, side, side)._replace(values=lines)
    assert (maker(16).make(pixels, (0,)) - 0.5).abs().max() < 0.05


def test_views_depend_only_on_the_place_in_the_global_batch():
    pixels, views = batch(6, 16, 16), maker(16, **ALL)
    whole = views.make(pixels, (1, 2))
    torch.testing.assert_close(views.make(pixels.rows(4, 6), (1, 2), 4), whole[8:])
    assert not torch.allclose(views.make(pixels, (1, 3)), whole)


def test_many_bands_get_a_gain_each_and_keep_their_order():
    ramp = torch.linspace(40, 120, 13).byte().expand(8, 8, 8, 13)
    only_gain = {"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0.1}
    views = maker(8, 13, jitter_probability=1, **only_gain)
    gains = (
        views.make(batch(8, 8, 8, 13)._replace(values=ramp), (0,))[:, :, 0, 0] * 255 / ramp[0, 0, 0]
    )
    assert ((gains - 1).abs() <= 0.1001).all() and (gains.std(dim=1) > 0.02).all()


def test_evaluation_takes_the_centre():
    pixels = batch(2, 20, 40)
    preprocessing = Preprocessing((20, 20, 3), (0.0,) * 3, (1.0,) * 3, stored_size=(20, 40))
    expected = tv.center_crop(pixels.values.permute(0, 3, 1, 2), 20) / 255
    torch.testing.assert_close(center_view(pixels, preprocessing), expected)


def test_the_transform_gives_the_same_views_of_an_image_in_any_form():
    values = batch(1, 30, 40).values[0]
    tensor, views = values.permute(2, 0, 1), PairedViews(16, 3, mean=0.5, std=(0.2, 0.3, 0.4))
    found = []
    for image in (Image.fromarray(values.numpy()), tensor, tensor / 255, tensor[None]):
        torch.manual_seed(0)
        found.append(torch.stack(pickle.loads(pickle.dumps(views))(image)).view(3, 3, 16, 16))
        torch.testing.assert_close(found[-1], found[0], atol=1e-3, rtol=0)
    assert not torch.allclose(found[0][0], found[0][1])
    assert not torch.allclose(views(tensor)[0], found[0][0])


def test_without_randomness_the_transform_resizes_and_normalises_as_torchvision_does():
    images = batch(4, 24, 36).values.permute(0, 3, 1, 2)
    views = PairedViews(
        (12, 18), mean=0.4, std=0.2, crop_scale=(1, 1), crop_ratio=(1.5, 1.5), **OFF
    )
    expected = tv.normalize(tv.resize(images / 255, [12, 18]), [0.4], [0.2])
    torch.testing.assert_close(views(images), (expected, expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("mode", "channels"), [("L", 1), ("I;16", 1), ("P", 3), ("RGBA", 3)])
def test_the_transform_takes_other_modes_of_pil(mode, channels):
    image = Image.new("I;16", (9, 9), 65535) if mode == "I;16" else Image.new("L", (9, 9), 255)
    view, _ = PairedViews(8, **OFF)(image.convert(mode))
    torch.testing.assert_close(view, torch.ones(channels, 8, 8))


@pytest.mark.parametrize(
    ("options", "image", "message"),
    [
        ({"crop_scal": (0.2, 1)}, None, "Did you mean augment.crop_scale"),
        ({"flip_probability": 2}, None, "at most 1"),
        ({"views": 0}, None, "at least 1"),
        ({"mean": (0.5, 0.5), "std": (1, 1, 1)}, None, "as many"),
        ({"mean": (0.5, 0.5, 0.5)}, torch.zeros(1, 8, 8), "1 channels"),
        ({}, torch.full((3, 8, 8), 200.0), "floats in"),
        ({}, torch.zeros(8, 8, 3), "channels first"),
        ({}, np.zeros((8, 8, 3)), "Give a PIL image"),
    ],
)
def test_the_transform_refuses_what_it_would_get_wrong(options, image, message):
    with pytest.raises(ValueError, match=message):
        PairedViews(8, **options)(image)
