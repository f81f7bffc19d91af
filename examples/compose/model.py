"""Starts a run in the shared folder, with a small random model, so that nothing is downloaded."""

import shutil
import sys
from pathlib import Path

from weightsync._commands.demo.tiny import save_tiny_model

folder = Path(sys.argv[1])
shutil.rmtree(folder / "run", ignore_errors=True)
save_tiny_model(folder / "model")
