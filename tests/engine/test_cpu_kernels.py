from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torchvision
from support import TINY, metrics
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import simclr
from simclr.engine import cpu_kernels, step
from simclr.engine.cpu_kernels import CpuKernels


def run(network, maps):
    """The outputs and the gradients, and the operations that they took."""
    with FlopCounterMode(display=False) as counter:
        outputs = network(maps)
    gradients = torch.autograd.grad(outputs.sin().sum(), [maps, *network.parameters()])
    return [outputs, *gradients], counter.get_flop_counts()["Global"]


def both_ways(network, *shape, dtype=torch.float64):
    maps = torch.randn(*shape, dtype=dtype, requires_grad=True)
    expected, _ = run(network.to(dtype), maps)
    with CpuKernels():
        found, operations = run(network, maps)
    return found, expected, torch.ops.aten.convolution in operations


@pytest.mark.parametrize(
    ("kernel", "stride", "size"),
    [
        *((3, stride, size) for stride in (1, 2) for size in ((1, 1), (1, 2), (2, 2))),
        *((3, 1, (side, side)) for side in range(3, 15)),
        *((1, stride, size) for stride in (1, 2, (1, 3)) for size in ((1, 1), (5, 4))),
    ],
)
def test_a_shortcut_has_the_outputs_and_gradients_of_the_convolution(kernel, stride, size):
    torch.manual_seed(0)
    conv = nn.Conv2d(16, 5, kernel, stride, kernel // 2, bias=False)
    found, expected, convolved = both_ways(conv, 32, 16, *size)
    assert not convolved
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)

    found, expected, _ = both_ways(conv, 32, 16, *size, dtype=torch.float32)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"bias": True}, (32, 16, 4, 4)),
        ({"groups": 2}, (32, 16, 4, 4)),
        ({"dilation": 2}, (32, 16, 4, 4)),
        ({"stride": 2}, (32, 16, 4, 4)),
        ({"padding": 0}, (32, 16, 4, 4)),
        ({"padding": "same"}, (32, 16, 4, 4)),
        ({"padding_mode": "reflect"}, (32, 16, 2, 2)),
        *(({"kernel_size": size}, (32, 16, 4, 4)) for size in (1, (1, 3), (3, 1), 5)),
        ({"out_channels": 65}, (32, 16, 4, 4)),
        ({}, (32, 16, 4, 5)),
        ({}, (16, 2, 2)),
    ],
)
def test_other_convolutions_are_left_alone(options, shape):
    usual = {"out_channels": 6, "kernel_size": 3, "padding": 1, "bias": False}
    conv = nn.Conv2d(16, **usual | options)
    found, expected, convolved = both_ways(conv, *shape)
    assert convolved
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_bf16_keeps_the_direct_convolution():
    conv, maps = nn.Conv2d(16, 5, 3, padding=1, bias=False), torch.randn(32, 16, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        expected = conv(maps)
        with CpuKernels():
            assert torch.equal(conv(maps), expected)


def test_products_that_may_round_keep_the_direct_convolution(request):
    products = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "bf16"
    conv = nn.Conv2d(16, 5, 3, padding=1, bias=False)
    _, _, convolved = both_ways(conv, 32, 16, 8, 8, dtype=torch.float32)
    assert convolved


@pytest.mark.slow
def test_a_stock_resnet_trains_alike(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(cpu_kernels, "convolve", Mock(wraps=cpu_kernels.convolve))
    found, expected, _ = both_ways(torchvision.models.resnet18(), 64, 3, 32, 32)
    assert cpu_kernels.convolve.call_count == 7  # those of stride 1 in the first two stages
    torch.testing.assert_close(found, expected)


def test_a_run_takes_them_and_follows_the_same_path(shapes, monkeypatch):
    settings = TINY | {"max_steps": 3, "log_every_n_steps": 1}
    settings |= {"optimizer": "sgd", "learning_rate": 0.01}
    monkeypatch.setattr(cpu_kernels, "convolve", Mock(wraps=cpu_kernels.convolve))
    found = simclr.pretrain(settings, data=shapes, out="with")
    assert cpu_kernels.convolve.call_count >= 3
    monkeypatch.setattr(step, "CpuKernels", nullcontext)
    expected = simclr.pretrain(settings, data=shapes, out="without")
    for name in ("train_loss", "gradient_norm"):
        assert metrics(found, name) == pytest.approx(metrics(expected, name), rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 0.1, "dropout_p": 0.0}, {"is_causal": True}, {"attn_mask": torch.eye(9)}],
    ids=lambda options: " ".join(options),
)
def test_attention_in_bf16_is_the_fused_kernels(options):
    inputs = torch.randn(3, 2, 4, 9, 16, generator=torch.Generator().manual_seed(0))

    def attended():
        outputs = nn.functional.scaled_dot_product_attention(*inputs.requires_grad_(), **options)
        return outputs.float(), *torch.autograd.grad(outputs.sin().sum(), inputs)

    expected = attended()
    with torch.autocast("cpu"), CpuKernels(), FlopCounterMode(display=False) as counter:
        found = attended()
    is_plain = not {"is_causal", "attn_mask"} & options.keys()
    assert (torch.ops.aten.bmm in counter.get_flop_counts().get("Global", ())) == is_plain
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@torch.no_grad()
def test_attention_pooling_in_bf16_does_not_repeat_its_weights_for_each_token():
    torch.manual_seed(0)
    pooling = nn.MultiheadAttention(64, 4, batch_first=True)
    query, tokens = torch.randn(3, 1, 64), torch.randn(3, 50, 64)
    expected = pooling(query, tokens, tokens)[0]
    with torch.autocast("cpu"), CpuKernels(), FlopCounterMode(display=False) as counter:
        found = pooling(query, tokens, tokens)[0]
    assert (found - expected).norm() < 0.02 * expected.norm()
    # Only the query's scores and the weighted mean are batches of products.
    assert counter.get_flop_counts()["Global"][torch.ops.aten.bmm] == 2 * 2 * tokens.numel()


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 1), (5, 2), (7, 1)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_depthwise_convolution_under_bf16_works_in_float32(size, stride, bias):
    torch.manual_seed(0)
    layer = nn.Conv2d(8, 8, size, stride, size // 2, groups=8, bias=bias)
    maps = torch.randn(4, 8, 10, 10).bfloat16()
    with torch.autocast("cpu"), CpuKernels():
        found = layer(maps)
    expected = layer(maps.float())
    assert found.dtype == torch.bfloat16 and torch.equal(found, expected.bfloat16())
    ours, theirs = (torch.autograd.grad(x.sum(), layer.weight) for x in (found, expected))
    torch.testing.assert_close(ours, theirs)
