import sys

from simclr.training.api import main

if __name__ == "__main__":
    sys.exit(main())
