"""Runs the subcommands that need PyTorch, as `python -m weightsync._commands`."""

import sys

from weightsync._commands import main

if __name__ == "__main__":
    sys.exit(main())
