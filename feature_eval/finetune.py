"""Train the whole network, with a new head, on labelled images."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from feature_eval.core.call import RUN_DATA_HELP, Call, Location
from simclr.io.command import CKPT_HELP, RESUME_HELP, new_parser, run_command

if TYPE_CHECKING:
    import torch


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m feature_eval.finetune", __doc__)
    parser.add_argument("--ckpt", required=True, help=CKPT_HELP)
    parser.add_argument("--data", metavar="SOURCE", help=RUN_DATA_HELP)
    parser.add_argument("--out", metavar="DIR", help="default: eval/finetune in the run folder")
    parser.add_argument("--resume", action="store_true", help=RESUME_HELP)
    words = (*parser.prog.split(), *(sys.argv[1:] if argv is None else argv))
    return run_command(parser, partial(_run, words=words), argv)


def fine_tune(
    ckpt: Location | None = None,
    data: Any = None,
    *,
    model: "torch.nn.Module | None" = None,
    loss: "Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None" = None,
    optimizer: "torch.optim.Optimizer | str | None" = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains a whole network on labels, and returns what results.json holds.

    In place of `ckpt`, `model` may be any module that gives a score for each class, or one
    value. It takes tensors as they are, is trained in place and ends with its best weights.
    `loss` takes (outputs, targets) and gives their mean loss.
    """
    from feature_eval.commands.finetune import finetune
    from feature_eval.train.finetune.plan import CustomParts

    if isinstance(optimizer, str):
        settings["optimizer"], optimizer = optimizer, None
    call = Call.from_python(ckpt, data, out, settings)
    return finetune(call, resume, CustomParts(model, loss, optimizer))


def _run(given: argparse.Namespace, words: tuple[str, ...]) -> None:
    from feature_eval.commands.finetune import finetune
    from feature_eval.train.finetune.plan import CustomParts

    finetune(Call.from_command_line(given), given.resume, CustomParts(), words)


if __name__ == "__main__":
    sys.exit(main())
