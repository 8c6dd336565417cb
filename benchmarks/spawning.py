"""The share of a short `fit` that is lost where new processes are spawned, as on Windows."""

import argparse
import multiprocessing
import resource
from pathlib import Path

from benchmarks.measuring import in_new_process, scratch, show, timed
from feature_eval import fit_classifier


def fit_under(method: str, data: Path, ckpt: str, minutes: float) -> tuple[float, float]:
    """The seconds that a fit takes, and the CPU seconds of all the processes that it starts."""
    multiprocessing.set_start_method(method, force=True)
    with scratch() as folder:
        seconds = timed(
            lambda: fit_classifier(data, ckpt=ckpt, out=folder / "fit", max_minutes=minutes)
        )[0]
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, children.ru_utime + children.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of classes")
    parser.add_argument("--ckpt", required=True, help="the encoder to start from")
    parser.add_argument("--minutes", type=float, default=0.5)
    given, figures = parser.parse_args(), {}
    for method in ("fork", "spawn"):
        figures[method] = in_new_process(fit_under, method, given.data, given.ckpt, given.minutes)
    # A fit fills its budget, so the loss shows as the CPU time that the processes take from it.
    rows = [
        [
            method,
            f"{seconds:.1f}",
            f"{cpu:.1f}",
            f"{max(0, cpu - figures['fork'][1]) / seconds:.1%}",
        ]
        for method, (seconds, cpu) in figures.items()
    ]
    show(["start method", "seconds", "CPU seconds of child processes", "lost"], rows)


if __name__ == "__main__":
    main()
