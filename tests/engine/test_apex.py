import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support import TINY, assert_same_weights, saved, stop_after

import simclr
from simclr.augment.views import PairedViews
from simclr.engine import planning, precision
from simclr.io.errors import StoppedError, UserError

SCALE = 1024
APEX = {"amp_backend": "apex", "precision": "auto"}
SETTINGS = TINY | {"optimizer": "sgd", "max_steps": 4, "micro_batch_size": 6, "clip_grad_norm": 0.5}


class StrictAmp:
    """apex.amp as its documentation has it, refusing any call that is out of order."""

    def __init__(self):
        self.calls, self.state, self.steps = [], "new", 0
        self.is_casting = False

    def initialize(self, model, optimizer, opt_level, keep_batchnorm_fp32=None):
        assert self.state == "new" and not optimizer.state
        assert not isinstance(model, torch.nn.parallel.DistributedDataParallel)
        assert {weight.dtype for weight in model.parameters()} == {torch.float32}
        assert keep_batchnorm_fp32 == (True if opt_level in ("O2", "O3") else None)
        step, zero_grad = optimizer.step, optimizer.zero_grad

        def checked_step():
            assert self.state == "unscaled"
            self.state, self.steps = "ready", self.steps + 1
            self.is_casting = False
            step()
            self.is_casting = self.patches_torch  # whatever it was before

        optimizer.step, optimizer.zero_grad = checked_step, lambda: zero_grad()
        self.state, self.weights = "ready", list(model.parameters())
        self.calls.append(opt_level)
        self.is_casting = self.patches_torch = opt_level == "O1"
        model.register_forward_pre_hook(lambda *_: self.expect_casting(self.patches_torch))
        return model, optimizer

    def expect_casting(self, expected):
        assert self.is_casting == expected

    @contextmanager
    def disable_casts(self):
        assert self.patches_torch
        self.is_casting = False
        yield
        self.is_casting = True

    @contextmanager
    def scale_loss(self, loss, optimizer, delay_unscale=False):
        self.expect_casting(False)
        assert self.state in ("ready", "scaled") and not torch.is_autocast_enabled("cpu")
        yield loss * SCALE
        self.state = "scaled" if delay_unscale else "unscaled"
        self.calls.append(self.state)
        for weight in () if delay_unscale else self.weights:
            weight.grad /= SCALE

    def master_params(self, optimizer):
        assert self.state == "unscaled"
        self.calls.append("master_params")
        return self.weights

    def state_dict(self):
        return {"loss_scaler0": {"loss_scale": SCALE, "unskipped": self.steps}}

    def load_state_dict(self, state):
        assert self.state == "ready"
        self.steps = state["loss_scaler0"]["unskipped"]


def install(monkeypatch):
    amp = StrictAmp()
    for module in (precision, planning):
        monkeypatch.setattr(module, "find_apex_amp", lambda _: amp)
    return amp


@pytest.mark.slow
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_calling_order_through_a_resume(level, shapes, monkeypatch):
    amp, make_views = install(monkeypatch), PairedViews.apply
    monkeypatch.setattr(
        PairedViews, "apply", lambda *given: amp.expect_casting(False) or make_views(*given)
    )
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        simclr.pretrain(SETTINGS | APEX, data=shapes, out="run", apex_opt_level=level)
    assert amp.calls == [level, *["scaled", "scaled", "unscaled", "master_params"] * 2]
    amp = install(monkeypatch)
    simclr.pretrain(out="run", resume=True, device="cpu")
    assert amp.steps == 4
    native = simclr.pretrain(SETTINGS, data=shapes)
    torch.testing.assert_close(
        *(saved(Path(run, "encoder.pt"))["backbone"] for run in ("run", native))
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "apex is not installed"),
        ({"__init__.py": ""}, "has no amp"),
        ({"__init__.py": "from pyramid.session import Gone"}, "unrelated web toolkit"),
        ({"__init__.py": "", "amp.py": ""}, "needs CUDA"),
    ],
)
def test_each_way_that_apex_is_unusable(files, message, shapes, monkeypatch, tmp_path):
    for name in ("apex", "apex.amp"):
        monkeypatch.setitem(sys.modules, name, None)  # so that the stand-in is gone afterwards
        del sys.modules[name]
    others = [path for path in sys.path if not Path(path, "apex").exists()]
    if files is None and len(others) < len(sys.path):
        pytest.skip("apex is installed")
    for name, text in (files or {}).items():
        Path("apex").mkdir(exist_ok=True)
        Path("apex", name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=f"{message}.*amp_backend=native"):
        simclr.pretrain(TINY | APEX, data=shapes)


@pytest.mark.gpu
def test_real_apex(shapes):
    pytest.importorskip("apex.amp")
    run = simclr.pretrain(SETTINGS | APEX, data=shapes, device="cuda", max_steps=30)
    assert "loss_scaler0" in saved(run / "checkpoints/last.pt")["training"]["engine"]["scaler"]
    assert simclr.load_encoder(run).embed(list(shapes.rglob("*.png"))).isfinite().all()


def test_the_classic_switch_needs_no_apex(shapes):
    small = TINY | {"precision": "auto", "batch_size": 4, "max_steps": 2, "monitor.enabled": False}
    classic = simclr.pretrain(small, data=shapes, fp16_precision=True)
    assert_same_weights(
        classic / "encoder.pt", simclr.pretrain(small, data=shapes, precision="fp16") / "encoder.pt"
    )
