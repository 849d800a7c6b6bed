"""`python -m tedsl` is the `tedsl` command."""

import sys

from tedsl.cli import main

if __name__ == "__main__":
    sys.exit(main())
