import sys

from simclr._pretraining.api import main

if __name__ == "__main__":
    sys.exit(main())
