import pytest
import torch
from torch import nn

from simclr.engine import devices
from simclr.io.errors import UserError
from simclr.models.kernels import Int8Linears

CPU = torch.device("cpu")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(64,), (5, 64), (3, 7, 64)], ids=str)
@torch.no_grad()
def test_a_linear_layer_is_rounded_by_about_a_hundredth(shape, bias):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(64, 48, bias), torch.randn(shape)
    with Int8Linears():
        rounded = layer(inputs)
    exact = layer(inputs)
    assert rounded.shape == exact.shape
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.015


@torch.no_grad()
def test_a_row_does_not_depend_on_its_batch():
    layer, row = nn.Linear(16, 8), torch.randn(1, 16)
    with Int8Linears():
        alone, among = layer(row), layer(torch.cat([row, 1e6 * row, 0 * row]))
    torch.testing.assert_close(among[0], alone[0])
    assert torch.equal(among[2], layer.bias)


@pytest.mark.parametrize(
    ("has_bf16", "has_vnni", "chosen"),
    [(True, True, "bf16"), (False, True, "int8"), (False, False, "fp32")],
)
def test_auto_takes_the_fastest_that_the_cpu_has(has_bf16, has_vnni, chosen, monkeypatch):
    monkeypatch.setattr(devices, "has_bf16", lambda _: has_bf16)
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: has_vnni)
    assert devices.choose_frozen_precision("auto", CPU) == chosen


def test_int8_is_refused_where_it_would_crawl(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: False)
    with pytest.raises(UserError, match="Set precision=auto"):
        devices.choose_frozen_precision("int8", CPU)
