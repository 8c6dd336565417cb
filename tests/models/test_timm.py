import pytest
import torch
from support import patterns
from tiny_models import PICTURES, assert_same

import simclr
from simclr.export import export_encoder
from simclr.io.errors import UserError
from simclr.models.architecture import Architecture
from simclr.models.backbones import size_step
from simclr.models.inspection import state_of
from simclr.models.weights import Weights
from simclr.preprocessing import Preprocessing

pytestmark = pytest.mark.slow


def stored(name, size=None, shape=(32, 32, 3)):
    """timm's model of one size, and a file of it as the first release wrote them."""
    torch.manual_seed(0)
    options = {"img_size": size} if size else {}
    model = pytest.importorskip("timm").create_model(name, num_classes=0, **options).eval()
    architecture = Architecture(name, image_size=size)
    preprocessing = Preprocessing(
        shape, (0.4,) * 3, (0.2,) * 3, center_crop=0.9, resize_like="timm", interpolation="bicubic"
    )
    content = Weights(architecture, preprocessing, state_of(model)).to_content()
    del content["architecture"]["config"], content["kind"]
    torch.save(content, "encoder.pt")
    return model


@pytest.mark.parametrize(
    ("name", "size", "step"),
    [
        ("vit_tiny_patch16_224", (32, 32), 16),
        ("vit_tiny_patch16_224", (32, 48), 16),
        ("vit_tiny_patch16_224", (40, 40), None),
        ("deit_tiny_distilled_patch16_224", (32, 32), 16),
        ("eva02_tiny_patch14_224", (28, 42), 14),
        ("vit_tiny_r_s16_p8_224", (64, 64), 32),
        ("swin_tiny_patch4_window7_224", (64, 64), 4),
        ("swinv2_cr_tiny_224", (64, 64), 4),
        ("mixer_s32_224", (64, 64), None),
        ("test_resnet", None, 1),
    ],
)
def test_stored_runs_keep_their_features(name, size, step):
    shape = (*(size or (32, 32)), 3)
    model, images = stored(name, size, shape), torch.randn(2, 3, *shape[:2])
    encoder = simclr.load_encoder("encoder.pt")
    assert_same(encoder(images), model(images))
    assert size_step(Architecture(name, image_size=size)) == step
    if step:
        assert encoder(torch.randn(2, 3, 96 // step * step, 64 // step * step)).shape[0] == 2


def test_a_size_with_a_remainder_is_refused():
    stored("test_vit", (32, 32))
    with pytest.raises(UserError, match="32 or 48"):
        simclr.load_encoder("encoder.pt", input_shape=(40, 40, 3))
    with pytest.raises(UserError, match="32 or 48"):
        simclr.pretrain({"model.base_model": "test_vit"}, data=patterns(range(8), side=40))


@pytest.mark.parametrize(("name", "size"), [("test_vit", (32, 32)), ("resnet18", None)])
def test_timm_and_transformers_read_the_folder(name, size):
    import timm
    from transformers import AutoImageProcessor, AutoModel

    stored(name, size, shape=(48, 48, 3))
    export_encoder("encoder.pt", "transformers", "out")
    expected = simclr.load_encoder("encoder.pt").embed(PICTURES)
    model = timm.create_model("local-dir:out", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    assert_same(model(torch.stack(list(map(transform, PICTURES)))), expected)
    pixels = AutoImageProcessor.from_pretrained("out")(PICTURES, return_tensors="pt")
    assert_same(AutoModel.from_pretrained("out")(**pixels).pooler_output, expected)
    assert_same(simclr.load_encoder("out").embed(PICTURES), expected)


def test_onnx_at_another_size():
    runtime = pytest.importorskip("onnxruntime")
    stored("test_vit", (80, 80), shape=(48, 48, 3))
    export_encoder("encoder.pt", "onnx", "out.onnx")
    images = torch.rand(5, 3, 70, 50)
    (found,) = runtime.InferenceSession("out.onnx").run(None, {"images": images.numpy()})
    assert_same(torch.tensor(found), simclr.load_encoder("encoder.pt").embed(images))
