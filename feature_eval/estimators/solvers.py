"""The solvers of a linear head: L-BFGS, SGD, discriminant analysis and attention pooling."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.head import Bags, Examples, Head, attention_pool
from feature_eval.core.tasks.calibration import Calibration, prior_scaling
from feature_eval.estimators.estimator import Linear, LinearEstimator, Params, Standardization
from simclr.config.fields import if_auto
from simclr.data import in_batches
from simclr.io.console import Progress
from simclr.io.errors import UserError
from simclr.pca import principal_axes

_Chunks = Iterable[tuple[Tensor, Tensor]]  # standardised features and targets
_DECAYS = [10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6]
_MOST_PASSES = 300
_ROWS_FOR_AXES = 8192  # the principal axes are estimated from a sample
_KEPT_VALUES = 2**28  # standardised features up to this many stay in memory between passes
_SGD_DECAYS = [1e-1, 1e-2, 1e-3, 1e-4, 0.0]
_MOMENTUM = 0.9
_SGD_EPOCHS, _SGD_STEPS = 30, 300  # `epochs=auto` reaches both
_SHRINKAGES = [1.0, 0.3, 0.1, 0.03]  # relative to the mean squared norm of the features
_MARGIN = 4.0  # the logit by which a class wins at its own mean, before calibration
_ATTENTION_DECAYS = [1.0, 0.1, 0.01]
_QUERY_DECAY = 0.1  # as a fraction of the head's weight decay
_RATE, _BIAS_RATE = 2.0, 0.1  # Adam's learning rates; the first is divided by the feature count
_BAGS_PER_BATCH, _ATTENTION_EPOCHS, _ATTENTION_STEPS = 32, 15, 100
_VALUES_AT_ONCE = 2**22  # the number of feature values in a micro-batch of bags


class Lbfgs(LinearEstimator):
    """The default: logistic or ridge regression, along a path from strong to weak weight decay.

    Preconditioning by the principal axes saves most of the passes of L-BFGS.
    """

    def prepare(self) -> None:
        decays = sorted(if_auto(self.settings.weight_decays, _DECAYS), reverse=True)
        self.grid = [{"weight_decay": decay} for decay in decays]
        self.patience = 2 if self.settings.weight_decays == "auto" else None
        count = min(len(self.train), max(_ROWS_FOR_AXES, 2 * self.train.width))
        sample = self.train.subset(np.linspace(0, len(self.train) - 1, count).astype(int))
        self._axes, self._variances = principal_axes(self.standard.features(sample))
        self._solved: dict[float, Linear] = {}

    def fit(self, examples: Examples, params: Params) -> Head:
        start = self._solved.get(params["weight_decay"], self.start)
        linear = self._minimize(self._chunks(examples), params["weight_decay"], start)
        return self.standard.to_head(linear)

    def solve(self, examples: Examples, grid: list[Params]) -> Iterator[Linear]:
        """Warm-starts each weight decay from the solution for the previous one."""
        linear, chunks = self.start, self._chunks(examples)
        for decay in (params["weight_decay"] for params in grid):
            linear = self._solved[decay] = self._minimize(chunks, decay, linear)
            yield linear

    def _chunks(self, examples: Examples) -> Callable[[], _Chunks]:
        """Returns a function that starts a pass over the examples."""
        standard = self.standard

        def read() -> _Chunks:
            for chunk in examples.chunks(standard.device):
                yield standard.features(chunk), standard.targets(chunk)

        fits_in_memory = len(examples) * examples.width <= _KEPT_VALUES
        return cache(lambda: list(read())) if fits_in_memory else read

    def _minimize(self, chunks: Callable[[], _Chunks], decay: float, start: Linear) -> Linear:
        curvature, most = self.task.curvature, if_auto(self.settings.epochs, _MOST_PASSES)
        scale = (curvature * self._variances + max(decay, 1e-7)).rsqrt()[:, None]
        bias_scale = curvature**-0.5
        rotated = _times(self._axes.T, start.weight)
        point = torch.cat([rotated / scale, start.bias[None] / bias_scale])
        self.curves = []

        def linear_at() -> Linear:
            return Linear(_times(self._axes, point[:-1] * scale), point[-1] * bias_scale)

        def objective() -> float:
            linear = linear_at()
            loss, gradient = self._mean_loss_and_gradient(linear, chunks())
            axes_grad = _times(self._axes.T, gradient.weight.add(linear.weight, alpha=decay))
            point.grad = torch.cat([axes_grad * scale, gradient.bias[None] * bias_scale])
            self.curves.append(("fit/loss", len(self.curves) + 1, loss))
            return loss + decay / 2 * float(linear.weight.square().sum())

        torch.optim.LBFGS(
            [point],
            max_iter=most,
            max_eval=most,
            tolerance_change=self.task.tolerance,
            history_size=20,
            line_search_fn="strong_wolfe",
        ).step(objective)
        return linear_at()

    def _mean_loss_and_gradient(self, linear: Linear, chunks: _Chunks) -> tuple[float, Linear]:
        weight, losses, count = linear.weight.T.contiguous(), [], 0
        weight_grad, bias_grad = torch.zeros_like(weight), torch.zeros_like(linear.bias)
        for features, targets in chunks:
            outputs = torch.addmm(linear.bias[:, None], weight, features.T)  # [C, n]
            loss, residuals = self.task.loss_and_gradient(outputs, targets)
            losses.append(loss)
            weight_grad.addmm_(residuals, features)
            bias_grad += residuals.sum(dim=1)
            count += len(features)
        total = float(torch.stack(losses).cpu().double().sum())
        return total / count, Linear(weight_grad.T / count, bias_grad / count)


def _times(large: Tensor, narrow: Tensor) -> Tensor:
    """`large @ narrow`. With the narrow matrix first, a CPU can be many times as fast."""
    return (narrow.T.contiguous() @ large.T).T


class Sgd(LinearEstimator):
    """SGD with momentum, which trains a head for each learning rate and weight decay at once."""

    def prepare(self) -> None:
        self.grid = [
            {"learning_rate": rate, "weight_decay": decay}
            for rate in self.settings.learning_rates
            for decay in if_auto(self.settings.weight_decays, _SGD_DECAYS)
        ]
        per_epoch = math.ceil(len(self.train) / self.settings.batch_size)
        enough = max(_SGD_EPOCHS, math.ceil(_SGD_STEPS / per_epoch))
        self._epochs = if_auto(self.settings.epochs, enough)

    def fit(self, examples: Examples, params: Params) -> Head:
        head = super().fit(examples, params)
        if not head.weight.isfinite().all():
            raise UserError("SGD diverged. Lower learning_rates, or use solver=lbfgs.")
        return head

    def solve(self, examples: Examples, grid: list[Params]) -> Iterator[Linear]:
        standard, size = self.standard, self.settings.batch_size
        rates, decays = (
            torch.tensor([params[key] for params in grid], device=standard.device)[:, None, None]
            for key in ("learning_rate", "weight_decay")
        )
        weights = self.start.weight.T.repeat(len(grid), 1, 1)  # [heads, C, D]
        biases = self.start.bias[:, None].repeat(len(grid), 1, 1)
        weight_velocity, bias_velocity = torch.zeros_like(weights), torch.zeros_like(biases)
        generator = np.random.default_rng(self.settings.seed)
        step, steps = 0, self._epochs * math.ceil(len(examples) / size)
        self.curves = []
        for _ in range(self._epochs):
            total = torch.zeros(len(grid), device=standard.device)
            for chosen in in_batches(generator.permutation(len(examples)), size):
                batch = examples.subset(np.sort(chosen))
                features = standard.features(batch)
                outputs = (weights.flatten(0, 1) @ features.T).view(len(grid), -1, len(batch))
                targets = standard.targets(batch)
                loss, residuals = standard.task.loss_and_gradient(outputs + biases, targets)
                residuals /= min(size, len(examples))  # a short last batch takes a short step
                weight_velocity.mul_(_MOMENTUM).add_(residuals @ features).addcmul_(decays, weights)
                bias_velocity.mul_(_MOMENTUM).add_(residuals.sum(dim=2, keepdim=True))
                factor = (1 + math.cos(math.pi * step / steps)) / 2
                weights.addcmul_(rates, weight_velocity, value=-factor)
                biases.addcmul_(rates, bias_velocity, value=-factor)
                step, total = step + 1, total + loss
            self.curves.append(("fit/loss", step, float(total.min()) / len(examples)))
        return map(Linear, weights.mT, biases[:, :, 0])


class Lda(LinearEstimator):
    """Linear discriminant analysis with shrinkage. It suits few labels and wide features."""

    softness = 1.0

    def prepare(self) -> None:
        if self.task.name != "classification":
            raise UserError(f"solver=lda is for classes, and task is {self.task.name}. Drop it.")
        shrinkages = sorted(if_auto(self.settings.weight_decays, _SHRINKAGES), reverse=True)
        self.grid = [{"weight_decay": shrinkage} for shrinkage in shrinkages]

    def calibration(self, outputs: Tensor, targets: np.ndarray) -> Calibration:
        """Also adds the priors of the classes, which the discriminant ignores."""
        counts = np.bincount(self.train.targets, minlength=self.task.width)
        return prior_scaling(outputs, targets, counts)

    def solve(self, examples: Examples, grid: list[Params]) -> list[Linear]:
        """Solves all at once, so that only one fold's scatter matrix is in memory at a time."""
        standard, is_wide = self.standard, len(examples) < examples.width
        sums = torch.zeros(self.task.width, examples.width, device=standard.device)
        for part in examples.chunks(standard.device):
            sums.index_add_(0, standard.targets(part), standard.features(part))
        counts = np.bincount(examples.targets, minlength=len(sums)).clip(min=1)
        means = sums / torch.from_numpy(counts).to(sums)[:, None]
        residuals = (
            standard.features(part) - means[standard.targets(part)]
            for part in examples.chunks(standard.device)
        )
        if is_wide:  # Woodbury's identity then needs only the Gram matrix
            rows = torch.cat(list(residuals))
            products, wanted = rows @ rows.T, rows @ means.T
        else:
            products, wanted = means.new_zeros(examples.width, examples.width), means.T
            for chunk in residuals:
                products.addmm_(chunk.T, chunk)
        total = float(products.trace()) / len(examples) + float(means.square().sum(dim=1).mean())
        solutions = []
        for params in grid:
            scatter = products.cpu().double()
            scatter.diagonal().add_(max(params["weight_decay"], 1e-3) * total or 1.0)
            weight = wanted.cpu().double().cholesky_solve(torch.linalg.cholesky(scatter))
            weight = weight.float().to(means.device)
            weight = means.T - rows.T @ weight if is_wide else weight
            scores = means @ weight
            bias = -scores.diagonal() / 2
            # Scaled to a fixed margin, so that one calibration holds for any number of labels.
            margin = F.relu(-bias - (scores + bias).mean(dim=1)).mean().clamp(min=1e-20)
            solutions.append(Linear(weight * (_MARGIN / margin), bias * (_MARGIN / margin)))
        return solutions


class Attention(LinearEstimator):
    """A head on the weighted mean of a group's tiles, where a linear query sets the weights.

    Adam trains one for each weight decay at once. Only a few groups are in memory at a time.
    """

    def standardization(self, device: torch.device) -> Standardization:
        assert isinstance(self.train, Bags)
        return Standardization(self.train.tiles(), self.task, device)

    def prepare(self) -> None:
        decays = if_auto(self.settings.weight_decays, _ATTENTION_DECAYS)
        self.grid = [{"weight_decay": decay} for decay in decays]
        per_epoch = math.ceil(len(self.train) / _BAGS_PER_BATCH)
        enough = max(_ATTENTION_EPOCHS, math.ceil(_ATTENTION_STEPS / per_epoch))
        self._steps = if_auto(self.settings.epochs, enough) * per_epoch

    def fit(self, examples: Examples, params: Params) -> Head:
        return self._to_head(*self.solve(examples, [params]))

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        return (self._to_head(x).outputs(held_out) for x in self.solve(fitting, self.grid))

    def solve(self, examples: Examples, grid: list[Params]) -> list[Linear]:
        assert isinstance(examples, Bags)
        bags, standard, start = examples, self.standard, self.start
        # [D, models, width + 1]. The last column is the query, and at zero it gives the mean.
        weights = torch.nn.functional.pad(start.weight, (0, 1))[:, None].repeat(1, len(grid), 1)
        biases = start.bias.repeat(len(grid), 1)
        shares = weights.new_tensor([1.0] * len(start.bias) + [_QUERY_DECAY])
        decays = weights.new_tensor([[params["weight_decay"]] for params in grid]) * shares
        optimizer = torch.optim.Adam([weights.requires_grad_()], _RATE / bags.width)
        optimizer.add_param_group({"params": [biases.requires_grad_()], "lr": _BIAS_RATE})
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self._steps)
        self.curves = []
        with torch.enable_grad(), Progress("attention", self._steps) as progress:
            for step, batch in enumerate(islice(self._batches(bags), self._steps), 1):
                weights.grad, biases.grad, total = decays * weights.detach(), None, 0.0
                for part in batch.in_parts(_VALUES_AT_ONCE):
                    scores = torch.tensordot(standard.features(part.tiles()), weights, dims=1)
                    pooled = attention_pool(scores[..., :-1], scores[..., -1:], part.sizes())
                    outputs = (pooled + biases).permute(1, 2, 0)  # [models, width, groups]
                    detached, targets = outputs.detach().contiguous(), standard.targets(part)
                    loss, residuals = self.task.loss_and_gradient(detached, targets)
                    outputs.backward(residuals / len(batch))
                    total += float(loss.min()) / len(batch)
                optimizer.step()
                schedule.step()
                self.curves.append(("fit/loss", step, total))
                progress.advance(1)
        return list(map(Linear, weights.detach().unbind(1), biases.detach()))

    def _batches(self, bags: Bags) -> Iterator[Bags]:
        """Batches of even sizes, since Adam would give a short one a full step."""
        for epoch in count():
            order = np.random.default_rng((self.settings.seed, epoch)).permutation(len(bags))
            size = math.ceil(len(bags) / math.ceil(len(bags) / _BAGS_PER_BATCH))
            yield from map(bags.subset, in_batches(order, size))

    def _to_head(self, linear: Linear) -> Head:
        weight, bias = linear
        head = self.standard.to_head(Linear(weight[:, :-1], bias))
        # A softmax ignores the shift that the features' mean would add.
        query = (weight[:, -1:] / self.standard.scale[:, None]).T.cpu()
        return replace(head, query=query.contiguous())


SOLVERS: dict[str, type[LinearEstimator]] = {"lbfgs": Lbfgs, "sgd": Sgd, "lda": Lda}
