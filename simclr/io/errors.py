"""Failures that a command reports in one message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class ReportedError(Exception):
    exit_status = 1
    on_every_rank = False  # every process raises it, so only rank 0 prints it


class UserError(ReportedError, ValueError):
    """Bad input. The message names the cause and the remedy."""

    exit_status = 2


class MissingExtraError(UserError):
    """An optional dependency that is needed and is not installed."""


class TrainingError(ReportedError, RuntimeError):
    """A run that cannot continue, such as one that diverged or filled the disk."""


class StoppedError(ReportedError):
    """A run that saved its state and stopped because a signal asked it to."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, signal_number)
        self.exit_status = 128 + signal_number

    def __str__(self) -> str:
        return str(self.args[0])


def first_line(error: BaseException) -> str:
    """The start of a library's error message, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the import of an optional dependency."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {error.name or 'a package'}, which is not installed. "
            f'In the checkout, run: pip install ".[{extra}]"'
        ) from error
