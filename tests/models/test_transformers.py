import copy
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_same_weights, call, patterns, results, saved, stop_after
from tiny_models import MODELS, PICTURES, assert_same, library_features, library_pixels, save_model

import simclr
from feature_eval import linear_probe
from simclr.engine.run import Run
from simclr.export import export_encoder
from simclr.io.errors import StoppedError, UserError
from simclr.models.backbones import size_step
from simclr.models.encoder import Encoder
from simclr.models.loading import read_weights

pytestmark = pytest.mark.slow
QUICK = {"batch_size": 4, "precision": "fp32", "device": "cpu", "monitor.enabled": False}


def edit(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


@pytest.mark.parametrize("name", MODELS)
def test_features_are_the_librarys_and_survive_an_export_at_another_size(name, capfd):
    model = save_model(name)
    capfd.readouterr()
    encoder = simclr.load_encoder("model")
    assert capfd.readouterr() == ("", "")
    # DINOv3's processor does not round the resized picture to bytes.
    tolerance = 5e-3 if name == "DINOv3ViTModel" else 1e-4
    expected = library_features(model, library_pixels("model"))
    assert_same(encoder.embed(PICTURES), expected, tolerance)

    from transformers import AutoModel

    side = 48 if size_step(read_weights("model").architecture) else 32
    export_encoder("model", "transformers", "out", dataset={"input_shape": (side, side, 3)})
    expected = simclr.load_encoder("model", input_shape=(side, side, 3)).embed(PICTURES)
    pixels = library_pixels("out")
    assert pixels.shape[2:] == (side, side)
    assert_same(library_features(AutoModel.from_pretrained("out"), pixels, name), expected)
    assert_same(simclr.load_encoder("out").embed(PICTURES), expected)
    assert set(read_weights("out").backbone) == set(load_file("out/model.safetensors"))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_features_in_bf16_are_near_the_librarys_and_leave_the_weights_exact(name):
    model = save_model(name)
    weights, pixels = read_weights("model"), library_pixels("model")
    digest, expected = weights.digest(), library_features(model, pixels)
    frozen = Encoder(weights, "bf16")
    first, again = (frozen.infer(pixels) for _ in range(2))
    assert torch.equal(first, again)
    assert 0 < (first - expected).norm() < 0.05 * expected.norm()
    assert weights.digest() == digest


@pytest.mark.parametrize("name", ["ViTForImageClassification", "Dinov2Model"])
def test_a_transformer_takes_the_sizes_that_its_patches_divide(name):
    model, images = save_model(name), torch.randn(2, 3, 24, 48)
    expected = library_features(model, images, interpolate_pos_encoding=True)
    assert_same(simclr.load_encoder("model", input_shape=(24, 48, 3))(images), expected)
    assert size_step(read_weights("model").architecture) == 8
    with pytest.raises(UserError, match="24 or 32"):
        simclr.load_encoder("model", input_shape=(30, 30, 3))


def test_a_random_pooler_that_the_library_has_saved_is_not_used():
    from transformers import AutoModel

    model = save_model("ViTForImageClassification")
    saved_again = AutoModel.from_pretrained("model")
    saved_again.save_pretrained("model")
    assert "pooler.dense.weight" in load_file("model/model.safetensors")
    pixels, encoder = library_pixels("model"), simclr.load_encoder("model")
    assert_same(encoder.embed(PICTURES), library_features(model, pixels))
    export_encoder("model", "transformers", "plain")
    assert_same(AutoModel.from_pretrained("plain")(pixels).pooler_output, encoder.embed(PICTURES))

    stored = read_weights("model").to_content()  # to be as an earlier release stored it
    config = json.loads(stored["architecture"]["config"]) | {"add_pooling_layer": True}
    stored["architecture"]["config"] = json.dumps(config)
    torch.save(stored | {"backbone": load_file("model/model.safetensors")}, "stored.pt")
    export_encoder("stored.pt", "transformers", "out")
    for ckpt in ("stored.pt", "out"):
        assert_same(simclr.load_encoder(ckpt).embed(PICTURES), saved_again(pixels).pooler_output)


def test_a_copy_of_a_backbone_has_its_own_state():
    save_model("Dinov2ForImageClassification")
    weights, images = read_weights("model"), torch.randn(2, 3, 32, 32)
    backbone = weights.build()[0]
    expected, twin = backbone(images), copy.deepcopy(backbone)
    twin.load_state_dict({key: 0 * tensor for key, tensor in weights.backbone.items()})
    assert not twin(images).any() and torch.equal(backbone(images), expected)


def test_a_swin_takes_its_one_size():
    save_model("SwinForImageClassification")
    with pytest.raises(UserError, match="32 x 32 only"):
        simclr.load_encoder("model", input_shape=(16, 16, 3))


def test_weights_that_do_not_fit_the_config_are_refused():
    save_model("ViTForImageClassification")
    edit("model/config.json", num_hidden_layers=1)
    with pytest.raises(UserError, match=r"unexpected: \S+\.1\."):
        simclr.load_encoder("model")
    edit("model/config.json", num_hidden_layers=2, intermediate_size=8)
    with pytest.raises(UserError, match="of another shape"):
        simclr.load_encoder("model")
    edit("model/config.json", intermediate_size=24)
    state = load_file("model/model.safetensors")
    del state["vit.layernorm.bias"]
    save_file(state, "model/less.safetensors")
    Path("model/less.safetensors").replace("model/model.safetensors")
    with pytest.raises(UserError, match="missing: layernorm.bias"):
        simclr.load_encoder("model")
    Path("model/model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="cannot load model"):
        simclr.load_encoder("model")


def test_other_models_are_refused_by_name_and_their_code_never_runs():
    save_model("ViTModel")
    Path("model/own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    code = {"AutoConfig": "own.C", "AutoModel": "own.M", "AutoImageProcessor": "own.P"}
    edit("model/config.json", auto_map=code)
    edit("model/preprocessor_config.json", auto_map=code)
    simclr.load_encoder("model")
    edit("model/config.json", model_type="novel")
    with pytest.raises(UserError, match="novel.*no remote code"):
        simclr.load_encoder("model")
    Path("model/config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="bert.*not an image encoder"):
        simclr.load_encoder("model")
    assert not Path("ran").exists()


def test_preprocessing_that_is_odd_or_unstated_is_told(capsys):
    save_model("Dinov2Model")
    edit("model/preprocessor_config.json", do_center_crop=False)
    with pytest.raises(UserError, match="to one size"):
        simclr.load_encoder("model")
    Path("model/preprocessor_config.json").unlink()
    assert simclr.load_encoder("hf:model").preprocessing.input_shape == (32, 32, 3)
    assert "this is assumed" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["CLIPModel", "SiglipModel"])
def test_a_model_without_its_processor_gets_the_normalisation_of_its_type(name):
    save_model(name)
    stated = read_weights("model").preprocessing
    Path("model/preprocessor_config.json").unlink()
    assumed = read_weights("model").preprocessing
    assert assumed.mean + assumed.std == pytest.approx(stated.mean + stated.std)


@pytest.mark.parametrize(
    "name", ["Dinov2ForImageClassification", "ViTForImageClassification", "ResNetModel"]
)
def test_a_run_from_public_weights_resumes_and_stands_alone(name, monkeypatch):
    save_model(name)
    start = read_weights("model").backbone
    settings = QUICK | {"fine_tune_from": str(Path("model").absolute()), "augment.view_scale": 0.5}
    options = {"data": patterns(range(12), side=32), "max_steps": 4}
    whole = simclr.pretrain(settings, out="whole", **options)
    stop_after(monkeypatch, 1, signal.SIGTERM)
    with pytest.raises(StoppedError):
        simclr.pretrain(settings, out="run", **options)
    shutil.rmtree("model")
    run = simclr.pretrain(settings, out="run", resume=True, **options)
    assert_same_weights(run / "encoder.pt", whole / "encoder.pt")

    stored = saved(run / "encoder.pt")
    assert str(Path.cwd()) not in str(stored["architecture"])
    assert list(stored["backbone"]) == list(start)
    assert not all(torch.equal(stored["backbone"][key], start[key]) for key in start)
    expected = simclr.load_encoder(run).embed(PICTURES)
    for form in ("safetensors", "transformers"):
        export_encoder(run, form, form)
        assert_same(simclr.load_encoder(form).embed(PICTURES), expected)
        assert read_weights(form).settings["max_steps"] == 4
    edit("transformers/preprocessor_config.json", image_mean=[0.25] * 3)
    assert simclr.load_encoder("transformers").preprocessing.mean == (0.25,) * 3


def test_adapting_changes_the_last_block_alone_and_exports_exactly(shapes, capsys):
    model = save_model("Dinov2Model")
    run = simclr.pretrain(["adapt", QUICK], data=shapes, fine_tune_from="model", max_steps=3)
    last = f"encoder.layer.{model.config.num_hidden_layers - 1}."
    expected = {
        key for key in load_file("model/model.safetensors") if key.startswith((last, "layernorm."))
    }
    assert set(saved(run / "encoder.pt")["start"]["changed"]) == expected
    frozen = linear_probe("model", shapes, out="frozen", baselines=False)
    both = simclr.load_encoder(f"{run}+model").embed(PICTURES)
    shutil.rmtree("model")
    assert linear_probe(run)["baselines"]["start"]["loss"] == pytest.approx(
        frozen["loss"], rel=1e-4
    )
    assert call("feature_eval.report", "--ckpt", run) == 0
    assert "Use the frozen model with" in capsys.readouterr().out

    from transformers import AutoModel

    export_encoder(run, "transformers", "out")
    theirs = library_features(AutoModel.from_pretrained("out"), library_pixels("out"))
    # The second picture is long, so the library crops it and simclr does not.
    assert "resizes images differently" in capsys.readouterr().err
    assert_same(simclr.load_encoder(run).embed(PICTURES)[:1], theirs[:1])
    assert_same(both.chunk(2, dim=1)[0][:1], torch.nn.functional.normalize(theirs[:1]))


def test_adapting_to_photos_ends_between_its_start_and_its_last_weights(shapes, monkeypatch):
    save_model("Dinov2Model")

    def adapt(out, *views, **settings):
        settings |= {"fine_tune_from": "model", "max_steps": 3, "resume": True}
        return simclr.pretrain(["adapt", *views, QUICK], data=shapes, out=out, **settings)

    start, last = load_file("model/model.safetensors"), read_weights(adapt("last", start_share=0))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Run, "save_final", lambda *_: exit())
        adapt("mixed")
    mixed = read_weights(adapt("mixed")).backbone  # and not mixed twice by the resume
    assert max((last.backbone[key] - start[key]).abs().max() for key in start) > 1e-4
    for key, tensor in start.items():
        assert torch.allclose(mixed[key], 0.4 * tensor + 0.6 * last.backbone[key], atol=1e-6)
    assert read_weights(adapt("tiles", "satellite")).settings["start_share"] == 0


def test_supervised_fine_tuning(shapes):
    save_model("Dinov2Model")
    arguments = ("--ckpt", "model", "--data", shapes, "--out", "tuned", "max_steps=3", "device=cpu")
    assert call("feature_eval.finetune", *arguments, "dataset.valid_size=0", "adapter_rank=0") == 0
    before, after = (read_weights(ckpt).backbone for ckpt in ("model", "tuned"))
    assert results("tuned") and not torch.equal(before["layernorm.bias"], after["layernorm.bias"])


@pytest.mark.parametrize(
    "name", ["Dinov2Model", "Dinov2WithRegistersModel", "ViTMAEForPreTraining", "ResNetModel"]
)
def test_onnx_at_another_size(name):
    runtime, model = pytest.importorskip("onnxruntime"), save_model(name)
    export_encoder("model", "onnx", "out.onnx", dataset={"input_shape": (24, 24, 3)})
    export_encoder("model", "transformers", "out", dataset={"input_shape": (24, 24, 3)})
    session = runtime.InferenceSession("out.onnx")
    images = [np.asarray(each).transpose(2, 0, 1)[None] / np.float32(255) for each in PICTURES]
    found = np.concatenate([session.run(None, {"images": each})[0] for each in images])
    options = {"interpolate_pos_encoding": True} if "MAE" in name else {}
    # Pillow rounds some pixels the other way.
    assert_same(
        torch.tensor(found), library_features(model, library_pixels("out"), **options), 5e-3
    )


def test_a_real_download():
    transformers, name = pytest.importorskip("transformers"), "facebook/dinov2-small"
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    expected = library_features(transformers.AutoModel.from_pretrained(name), library_pixels(name))
    assert_same(simclr.load_encoder(f"hf:{name}@main").embed(PICTURES), expected)
