"""The CSV file that a command is to write."""

from pathlib import Path

from feature_eval._shared.call import Call
from simclr._errors import UserError
from simclr._files import refuse_existing


def new_csv(call: Call) -> Path:
    if call.out is None or call.out.suffix.lower() != ".csv":
        raise UserError(f"--out is {call.out or 'empty'}. Give it a file that ends with .csv.")
    refuse_existing(call.out)
    return call.out
