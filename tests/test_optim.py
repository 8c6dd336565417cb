import copy
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from simclr.config.schema import TrainingSettings
from simclr.engine.clock import Clock, Schedule
from simclr.engine.optimizers import build_optimizer
from simclr.optim import LARS, Muon, WarmupCosine, orthogonalise


def unit_sgd():
    return torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1)


def run_clock(schedule, durations=(0,)):
    """The learning rate of each step of a run."""
    clock, found, seconds = Clock(schedule, optimizer := unit_sgd()), [], 0
    while clock.progress < 1:
        clock.tick(seconds)
        found.append(optimizer.param_groups[0]["lr"])
        seconds += durations[len(found) % len(durations)]
    return found


def factors(steps, warmup):
    return run_clock(Schedule.of(TrainingSettings(epochs=steps, warmup_epochs=warmup), 1))


@given(st.integers(2, 100), st.integers(0, 99), st.integers(0, 99))
def test_the_scheduler_alone_gives_a_runs_rates_through_a_resume(steps, warmup, stop):
    warmup, found = warmup % steps, []
    scheduler = WarmupCosine(optimizer := unit_sgd(), warmup, steps)
    for step in range(steps):
        if step == stop:
            states = optimizer.state_dict(), scheduler.state_dict()
            scheduler = WarmupCosine(optimizer := unit_sgd(), warmup, steps)
            optimizer.load_state_dict(states[0]), scheduler.load_state_dict(states[1])
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
    assert found == factors(steps, warmup) and scheduler.get_last_lr() == [0]


def test_a_warm_up_that_outlasts_the_run_is_refused():
    with pytest.raises(ValueError, match="warmup_steps is 11"):
        WarmupCosine(unit_sgd(), 11, 10)


@given(st.integers(2, 300), st.integers(0, 400))
def test_the_schedule_is_a_line_and_then_a_cosine_to_zero(steps, warmup):
    rise = max(1, warmup if warmup < steps else steps // 2)
    expected = [
        step / rise
        if step <= rise
        else (1 + math.cos(math.pi * (step - rise) / (steps - rise))) / 2
        for step in range(1, steps + 1)
    ]
    assert factors(steps, warmup) == pytest.approx(expected, abs=1e-9)


def test_a_warm_up_may_be_a_percentage_of_the_run():
    assert factors(40, "25%") == pytest.approx(factors(40, 10))


def test_a_single_step_trains():
    assert factors(1, 0) == factors(1, 5) == [1]


@given(st.lists(st.floats(0.01, 2), min_size=10, max_size=50), st.sampled_from(["auto", 1, 1000]))
def test_a_time_budget_completes_the_schedule(durations, warmup):
    schedule = Schedule.of(TrainingSettings(epochs=None, max_minutes=0.5, warmup_epochs=warmup), 3)
    found = run_clock(schedule, durations)
    peak = found.index(1)
    assert found[:peak] == sorted(found[:peak]) and found[peak:] == sorted(found[peak:])[::-1]
    assert found[-1] == pytest.approx(0, abs=1e-12)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9, bias=False), nn.LayerNorm(9), nn.Tanh(), nn.Linear(9, 4))


def ours(model, **settings):
    settings = TrainingSettings(
        **{"batch_size": 64, "weight_decay": 0.1, "precision": "fp32", "optimizer": "adam"}
        | settings
    )
    return build_optimizer([(model, 0.02)], settings)


def train(model, *optimizers):
    inputs = torch.randn(32, 6, generator=torch.Generator().manual_seed(1))
    for _ in range(4):
        model.zero_grad()
        (model(inputs) - inputs[:, :4]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    return list(model.parameters())


def by_shape(model):
    return [
        [w for w in model.parameters() if (w.ndim > 1) == is_matrix] for is_matrix in (True, False)
    ]


@pytest.mark.parametrize(
    ("settings", "stock", "options"),
    [
        ({}, torch.optim.AdamW, {}),
        ({"coupled_weight_decay": True}, torch.optim.Adam, {}),
        ({"optimizer": "sgd"}, torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_norms_and_biases_are_not_decayed(settings, stock, options):
    model, twin = network(), network()
    matrices, vectors = by_shape(twin)
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    expected = train(twin, stock(groups, lr=0.02, **options))
    torch.testing.assert_close(train(model, ours(model, **settings)), expected)


def test_lars_follows_its_formula():
    class Naive:
        def __init__(self, model):
            self.speeds = dict.fromkeys(model.parameters(), 0)

        @torch.no_grad()
        def step(self):
            for w in self.speeds:
                change = w.grad + 0.1 * w * (w.ndim > 1)
                trust = 0.001 * w.norm() / change.norm() if w.ndim > 1 else 1
                self.speeds[w] = 0.9 * self.speeds[w] + 0.02 * trust * change
                w -= self.speeds[w]

    model, twin = network(), network()
    found, expected = train(model, ours(model, optimizer="lars")), train(twin, Naive(twin))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("kind", [LARS, Muon])
@pytest.mark.parametrize("parameters", [nn.Module.parameters, nn.Module.named_parameters])
def test_an_optimizer_alone_takes_the_steps_of_a_run(kind, parameters):
    model, twin = network(), network()
    expected = train(twin, ours(twin, optimizer=kind.__name__.lower()))
    found = train(model, kind(parameters(model), lr=0.02, weight_decay=0.1))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert all(weight.grad is not None for weight in found)


@pytest.mark.parametrize("make", [LARS, Muon, partial(Muon, fused=True)])
def test_an_optimizer_alone_works_under_a_grad_scaler(make):
    model, twin, scaler = network(), network(), torch.amp.GradScaler("cpu")
    inputs, optimizer = (
        torch.linspace(-1, 1, 12).view(2, 6),
        make(model.parameters(), 0.02, 0.9, 0.1),
    )
    scaler.scale(model(inputs).square().sum()).backward()
    scaler.step(optimizer)
    make(twin.parameters(), 0.02, 0.9, 0.1).step(lambda: twin(inputs).square().sum().backward())
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))


def test_muon_agrees_with_torchs():
    model, twin, before = network(), network(), network()
    matrices, vectors = by_shape(twin)
    muon = torch.optim.Muon(matrices, lr=0.02, weight_decay=0.1, momentum=0.9)
    expected = train(twin, muon, torch.optim.AdamW(vectors, lr=0.003, weight_decay=0))
    found = train(model, ours(model, optimizer="muon"))
    for start, a, b in zip(before.parameters(), found, expected, strict=True):
        assert (a - b).norm() < 0.06 * (b - start).norm()  # torch's works in bfloat16


def test_muon_moves_a_kernel_along_its_gradients_singular_vectors():
    conv = nn.Conv2d(3, 5, 3, bias=False).to(memory_format=torch.channels_last)
    before = copy.deepcopy(conv.weight.detach())
    conv.weight.grad = gradient = torch.randn(
        5, 3, 3, 3, generator=torch.Generator().manual_seed(0)
    )
    ours(conv, optimizer="muon", weight_decay=0).step()
    u, _, vt = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    inner = u.T @ ((before - conv.weight) / 0.02).flatten(1) @ vt.T
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-3, rtol=0)
    assert ((inner.diag() > 0.6) & (inner.diag() < 1.25)).all()
    assert not orthogonalise(torch.zeros(3, 4)).any()


@pytest.mark.parametrize(("scaling", "rate"), [("none", 0.02), ("linear", 0.005), ("sqrt", 0.16)])
def test_the_rate_scales_with_the_batch(scaling, rate):
    assert ours(network(), learning_rate_scaling=scaling).param_groups[0]["lr"] == pytest.approx(
        rate
    )
