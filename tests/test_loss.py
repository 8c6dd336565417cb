import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from simclr import NTXentLoss
from simclr import loss as _loss


def naive(views, temperature, cosine, labels=None):
    """Equation 1 of the paper, one ordered pair of views at a time."""
    owners = [f"class {x}" if x >= 0 else at for at, x in enumerate(labels or [-1] * len(views[0]))]
    points = [(owner, z) for batch in views for owner, z in zip(owners, batch, strict=True)]

    def logit(a, b):
        return a @ b / (a.norm() * b.norm() if cosine else 1) / temperature

    terms = []
    for i, (image, anchor) in enumerate(points):
        others = [(owner, logit(anchor, z)) for j, (owner, z) in enumerate(points) if j != i]
        total = torch.stack([value for _, value in others]).logsumexp(0)
        terms.append(total - torch.stack([x for owner, x in others if owner == image]).mean())
    return torch.stack(terms).mean()


@given(
    st.integers(1, 5),
    st.integers(2, 4),
    st.floats(0.05, 2),
    st.booleans(),
    st.booleans(),
    st.integers(0, 99),
)
def test_value_and_gradient_match_the_formula(images, views, temperature, cosine, tiled, seed):
    generator = torch.Generator().manual_seed(seed)
    z = torch.randn(views, images, 6, generator=generator, dtype=torch.float64).requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        if tiled:
            patch.setattr(_loss, "_CPU_TILE", 3 * images * views - 1)
        ours = NTXentLoss(temperature, cosine)(*z)
    expected = naive(z, temperature, cosine)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, z) for loss in (ours, expected)))


@pytest.mark.parametrize("tile", [40, 2**22])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_is_float32_and_finite_at_a_low_temperature(dtype, tile, monkeypatch):
    monkeypatch.setattr(_loss, "_CPU_TILE", tile)
    z = torch.randn(2, 8, 4, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        loss = NTXentLoss(0.01)(*z)
    loss.backward()
    assert loss.dtype == torch.float32 and z.grad.isfinite().all()
    assert loss.item() == pytest.approx(naive(z.double(), 0.01, True).item(), rel=1e-5)


@pytest.mark.parametrize("tile", [30, 2**22])
def test_shares_of_the_batch_add_up_to_the_whole(tile, monkeypatch):
    monkeypatch.setattr(_loss, "_CPU_TILE", tile)
    z = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))
    first, second = (_loss.nt_xent(z, 0.3, True, own) for own in (slice(0, 2), slice(2, 5)))
    torch.testing.assert_close((2 * first + 3 * second) / 5, naive(z.transpose(0, 1), 0.3, True))


@given(
    st.lists(st.sampled_from([-1, 0, 1, 900]), min_size=2, max_size=6),
    st.integers(2, 3),
    st.booleans(),
    st.booleans(),
)
def test_with_labels_it_is_supcon_in_any_shares(labels, views, cosine, tiled):
    count, generator = len(labels), torch.Generator().manual_seed(0)
    z = torch.randn(count, views, 5, generator=generator, dtype=torch.float64).requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_loss, "_CPU_TILE", 7 if tiled else 2**22)
        first, rest = (
            _loss.nt_xent(z, 0.2, cosine, own, torch.tensor(labels))
            for own in (slice(0, 1), slice(1, count))
        )
    ours, expected = (first + (count - 1) * rest) / count, naive(z.unbind(1), 0.2, cosine, labels)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, z) for loss in (ours, expected)))


def test_identical_projections_give_the_chance_level():
    z = torch.ones(7, 3)
    assert NTXentLoss(0.2)(z, z).item() == pytest.approx(math.log(13))
    assert _loss.chance_level(7, 2) == math.log(13)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="temperature"):
        NTXentLoss(0)
    with pytest.raises(ValueError, match=r"\[3, 2\] and \[4, 2\]"):
        NTXentLoss(0.5)(torch.ones(3, 2), torch.ones(4, 2))
