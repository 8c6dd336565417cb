"""The whole linear probe beside scikit-learn over one grid, and at ten times the size."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch

from benchmarks.measuring import in_new_process, memory, scratch, show, timed
from feature_eval import linear_probe

WIDTH, CLASSES, TEST = 512, 10, 10_000
DECAYS = [1.0, 0.1, 0.01, 1e-3, 1e-4, 1e-5]


def write_features(path: Path, count: int, seed: int) -> None:
    """Like an encoder's: overlapping classes, a decaying spectrum, and no negative values."""
    torch.manual_seed(0)
    centres = 0.1 * torch.randn(CLASSES, WIDTH)
    mixing = torch.randn(WIDTH, WIDTH) / torch.arange(1, WIDTH + 1)[:, None] ** 0.75
    torch.manual_seed(seed)
    targets = torch.randint(CLASSES, (count,))
    features = torch.nn.functional.softplus(
        torch.randn(count, WIDTH).add_(centres[targets]) @ mixing
    )
    torch.save({"features": features, "targets": targets}, path)


def ours(train: Path, test: Path) -> tuple[float, float, float]:
    import feature_eval.probing.job  # noqa: F401 (imports are left out on both sides)

    out = train.with_suffix("")
    with redirect_stdout(sys.stderr):
        seconds, results = timed(
            lambda: linear_probe(
                train_features=train,
                test_features=test,
                out=out,
                weight_decays=DECAYS,
                device="cpu",
            )
        )
    return seconds, memory("VmHWM"), results["top1"]


def scikit_learn(train: Path, test: Path) -> tuple[float, float, float]:
    """The same protocol, with warm starts along the path."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    def probe() -> float:
        (x, y), (test_x, test_y) = (
            [t.numpy() for t in torch.load(p).values()] for p in (train, test)
        )
        scaler = StandardScaler().fit(x)
        x, cut = scaler.transform(x), len(x) * 4 // 5
        model, scores = LogisticRegression(max_iter=1000, warm_start=True), {}
        for decay in DECAYS:
            model.set_params(C=1 / (decay * cut)).fit(x[:cut], y[:cut])
            scores[decay] = model.score(x[cut:], y[cut:])
        model.set_params(C=1 / (max(DECAYS, key=scores.__getitem__) * len(x))).fit(x, y)
        return 100 * float(model.score(scaler.transform(test_x), test_y))

    seconds, top1 = timed(probe)
    return seconds, memory("VmHWM"), top1


def main() -> None:
    rows = []
    with scratch() as folder:
        write_features(test := folder / "test.pt", TEST, seed=1)
        for count, probes in ((50_000, (scikit_learn, ours)), (500_000, (ours,))):
            in_new_process(write_features, train := folder / f"{count}.pt", count, 2)
            for probe in probes:
                seconds, peak, top1 = in_new_process(probe, train, test)
                name = probe.__name__.replace("_", "-")
                rows.append(
                    [name, f"{count:,} x {WIDTH}", f"{seconds:.1f}", f"{peak:.2f}", f"{top1:.2f}"]
                )
    show(["", "features", "seconds", "peak GB", "top-1"], rows)


if __name__ == "__main__":
    main()
