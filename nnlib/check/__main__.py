import sys

from nnlib.check.command import main

if __name__ == "__main__":
    sys.exit(main())
