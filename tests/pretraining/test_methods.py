"""A method of one's own, and the examples that show it."""

import copy
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    ROOT,
    TINY,
    assert_same_weights,
    finish,
    metrics,
    saved,
    start,
    stop_after,
    weights_of,
)
from torch import nn

import simclr
from examples.moco import MoCo
from examples.two_sizes import TwoSizes
from simclr.io.errors import StoppedError, UserError
from simclr.models.loading import read_weights

SHORT = TINY | {"max_steps": 4, "log_every_n_steps": 1, "monitor.enabled": False}
# Under plain SGD and without batch statistics, weights differ exactly as their gradients do.
PLAIN = SHORT | {"model.norm": "group", "optimizer": "sgd", "momentum": 0, "learning_rate": 0.1}


class Learning(simclr.SimCLR):
    """It trains a weight in `forward`, one in `loss`, and one in both. One is never used."""

    def __init__(self, network, settings):
        super().__init__(network, settings)
        self.head, self.unused = nn.Linear(128, 8), nn.Linear(2, 2)  # the network has a head too
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, views):
        return self.head(super().forward(views))

    def loss(self, z, batch):
        return self.scale**2 * super().loss(z, batch) + self.head.bias.square().sum()


def state_of_method(run):
    return saved(Path(run, "checkpoints/last.pt"))["training"]["engine"]["method"]


def assert_close_runs(found, expected, tolerance=1e-4):
    for part in (state_of_method, lambda run: weights_of(run / "encoder.pt")):
        torch.testing.assert_close(part(found), part(expected), atol=tolerance, rtol=0)


def test_a_subclass_that_changes_nothing_trains_as_simclr_does(shapes):
    class Same(simclr.SimCLR):
        pass

    runs = (simclr.pretrain(SHORT, data=shapes, method=each) for each in (Same, None))
    assert_same_weights(*(run / "encoder.pt" for run in runs))


def test_a_methods_own_weights_get_the_gradient_of_plain_autograd(shapes):
    twins = []

    class Compared(Learning):
        def forward(self, views):
            if self.training:
                twins.append((copy.deepcopy(self), views))
            return super().forward(views)

        def after_step(self, outputs, batch):
            twin, views = twins.pop()
            with torch.enable_grad():
                twin.loss(Learning.forward(twin, views), batch).backward()
            for ours, theirs in zip(self.parameters(), twin.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)

    state = state_of_method(simclr.pretrain(PLAIN, data=shapes, method=Compared))
    assert state["scale"] < 0.9 and not twins


@pytest.mark.parametrize("method", [MoCo, Learning, TwoSizes])
@pytest.mark.slow
def test_a_method_resumes_exactly_and_needs_to_be_given_again(method, shapes, monkeypatch):
    whole = simclr.pretrain(SHORT, data=shapes, method=method)
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        simclr.pretrain(SHORT, data=shapes, method=method, out="run")
    with pytest.raises(UserError, match=r"pretrain\(method="):
        simclr.pretrain(out="run", resume=True)
    with pytest.raises(UserError, match="Give the method"):
        simclr.pretrain(out="run", resume=True, method=Learning if method is MoCo else MoCo)
    assert_close_runs(simclr.pretrain(out="run", resume=True, method=method), whole, tolerance=0)
    assert simclr.load_encoder("run").embed(shapes / "test").shape[0] == 33


@pytest.mark.parametrize("method", [MoCo, Learning, TwoSizes])
@pytest.mark.slow
def test_micro_batches_change_no_methods_result(method, shapes):
    runs = (simclr.pretrain(PLAIN, data=shapes, method=method, micro_batch_size=n) for n in (5, 16))
    assert_close_runs(*runs)


def test_loss_scaling_leaves_the_gradient_of_a_weight_in_the_loss_as_it_is(shapes, monkeypatch):
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=16))
    settings = PLAIN | {"max_steps": 1, "batch_size": 4}
    half, full = (
        state_of_method(simclr.pretrain(settings, data=shapes, method=Learning, precision=name))
        for name in ("fp16", "fp32")
    )
    assert full["scale"] < 0.9 and abs(half["scale"] - full["scale"]) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("method", [MoCo, Learning])
def test_two_processes_give_one_processs_result(method, shapes):
    import cloudpickle

    cloudpickle.register_pickle_by_value(__import__(__name__))
    settings = PLAIN | {"batch_size": 15}
    assert_close_runs(
        *(simclr.pretrain(settings, data=shapes, method=method, n_gpu=n) for n in (2, 1))
    )


def test_moco_keeps_a_moving_average_and_a_queue_of_the_latest_keys(shapes):
    weights, keys = [], []

    class Watched(MoCo):
        def after_step(self, outputs, batch):
            if not weights:
                weights.append(self.key_network.head[-1].weight.clone())
            weights.append(self.network.head[-1].weight.clone())
            keys.insert(0, outputs[:, 1] / outputs[:, 1].norm(dim=1, keepdim=True))
            super().after_step(outputs, batch)

    method = partial(Watched, queue_size=40, momentum=0.5)
    state = state_of_method(simclr.pretrain(SHORT, data=shapes, method=method))
    average = sum(w * share for w, share in zip(weights, (1, 1, 2, 4, 8), strict=True)) / 16
    torch.testing.assert_close(state["key_network.head.3.weight"], average)
    torch.testing.assert_close(state["queue"], torch.cat(keys)[:40])


def test_a_method_sees_labels_only_if_the_encoder_then_remembers_them(shapes):
    seen = set()

    class Peeking(simclr.SimCLR):
        def loss(self, z, batch):
            seen.update(batch.labels.tolist())
            return super().loss(z, batch)

    run = simclr.pretrain(SHORT, data=shapes, method=Peeking)
    assert seen == {-1} and not len(read_weights(run).history.fitted_on)
    Peeking.uses_labels = True
    run = simclr.pretrain(SHORT, data=shapes, method=Peeking)
    assert seen > {0, 1, 2} and len(read_weights(run).history.fitted_on)


def test_a_teacher_stays_in_eval_mode_and_the_run_names_its_method(shapes):
    class WithTeacher(MoCo):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.key_network.eval()

    run = simclr.pretrain(SHORT, data=shapes, method=WithTeacher, eval_every_n_epochs=0.2)
    assert state_of_method(run)["key_network.head.1.num_batches_tracked"] == 0
    assert weights_of(run / "encoder.pt")["1.num_batches_tracked"] == 4
    assert read_weights(run).settings["method_name"] == "WithTeacher"


def test_unfreezing_a_parameter_that_the_optimizer_lacks_is_refused(shapes):
    class Unfreezing(MoCo):
        def after_step(self, outputs, batch):
            self.key_network.requires_grad_()

    with pytest.raises(UserError, match="unfrozen during the run"):
        simclr.pretrain(SHORT, data=shapes, method=Unfreezing)


class Flat(simclr.SimCLR):
    def forward(self, views):
        return super().forward(views).flatten(0, 1)


class Unreduced(simclr.SimCLR):
    def loss(self, z, batch):
        return z.sum(dim=(1, 2))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"method": "moco"}, "not an instance or a name"),
        ({"method": nn.Sequential}, "subclass of simclr.Method"),
        ({"method": simclr.Method}, "must define forward and loss"),
        ({"method": MoCo, "loss": lambda a, b: a.sum()}, "either method or loss"),
        ({"method": Flat}, "a row for each image"),
        ({"method": Unreduced}, "scalar"),
        ({"on_log": []}, "on_log must be a function"),
    ],
)
def test_an_unusable_method_is_refused_before_anything_is_written(parts, message, shapes):
    with pytest.raises(UserError, match=message):
        simclr.pretrain(SHORT, data=shapes, out="run", **parts)
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_plain_loop_example_learns(shapes):
    output = finish(start(ROOT / "examples/plain_loop.py", shapes / "train", 15))
    losses = [float(x) for x in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 15 and min(losses[-3:]) < losses[0] - 0.3 and saved("backbone.pt")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "out"), [("moco", "runs/moco"), ("two_sizes", "runs/sizes")])
def test_the_method_examples_run_as_scripts(name, out, shapes):
    finish(start(ROOT / f"examples/{name}.py", shapes, 2))
    assert read_weights(out).settings["method_name"] == {"moco": "MoCo"}.get(name, "TwoSizes")


@pytest.mark.slow
@pytest.mark.parametrize("method", [partial(MoCo, queue_size=16, momentum=0.8), TwoSizes])
def test_the_method_examples_learn(method, shapes):
    trained, untrained = (
        simclr.pretrain(SHORT, data=shapes, method=method, max_steps=60, learning_rate=lr)
        for lr in ("auto", 1e-12)
    )
    last = [
        np.mean(list(metrics(run, "train_loss").values())[-10:]) for run in (trained, untrained)
    ]
    assert last[0] < last[1] - 0.3
