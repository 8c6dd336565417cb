"""Pretrain with the settings in config.yaml. `python run.py --help` lists the options."""

import sys

from simclr.training.api import main

if __name__ == "__main__":
    sys.exit(main(script=__file__))
