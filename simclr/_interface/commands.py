"""What every command needs: arguments, errors, the console and files. Imports nothing heavy."""

from simclr._command import CKPT_HELP, DATA_HELP, RESUME_HELP, new_parser, run_command
from simclr._console import Progress, command, notice, say, some, table, warn
from simclr._errors import StoppedError, UserError, first_line, needs_extra
from simclr._files import atomic, read_text, refuse_existing, unused_path, write_json, write_text
from simclr._spreadsheet import as_written, write_csv
