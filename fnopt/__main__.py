"""`python -m fnopt` is the `fnopt` command."""

import sys

from fnopt.cli import main

if __name__ == "__main__":
    sys.exit(main())
