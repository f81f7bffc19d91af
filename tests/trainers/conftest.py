"""Ranks that torchrun starts need the same modules as the tests."""

import os
from pathlib import Path

os.environ["PYTHONPATH"] = str(Path(__file__).parents[1] / "support")
