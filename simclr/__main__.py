"""`python -m simclr` pretrains as run.py does, but reads no config.yaml."""

import sys

from simclr.cli import main

if __name__ == "__main__":
    sys.exit(main())
