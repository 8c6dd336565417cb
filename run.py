"""Pretrain with the settings in config.yaml. `python run.py --help` lists the options.

The method is in simclr/method.py, its views in simclr/augment/views.py, its network in
simclr/model.py, and its loss in simclr/loss.py. simclr/training/loop.py sets a run up and monitors
it, simclr/engine/run.py loops over the batches, and simclr/engine/step.py takes one step.
"""

import sys
from pathlib import Path

from simclr.cli import main

if __name__ == "__main__":
    sys.exit(main(default_config=Path(__file__).with_name("config.yaml")))
