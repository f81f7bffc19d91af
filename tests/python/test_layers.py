"""Includes point one way. docs/architecture.md has the diagram."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORE = {"weightsync", "kernels", "sync"}  # the first is include/weightsync
SIDES = CORE | {"trainer_side", "server_side"}
MAY_INCLUDE = {
    "include": {"weightsync"},
    "kernels": {"weightsync", "kernels"},
    "sync": CORE,
    "trainer_side": CORE | {"trainer_side"},
    "server_side": CORE | {"server_side"},
    "api": SIDES | {"api"},
    "cli": SIDES | {"cli"},
    "python": SIDES | {"python"},
    "examples": {"weightsync", "model.h"},
}
OURS = {*MAY_INCLUDE, "weightsync", "tests", "bench"}
LIBTORCH = {"torch", "ATen", "c10"}


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_a_folder_includes_only_what_lies_below_it(folder):
    files = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cc", ".cu")]
    assert files
    for path in files:
        for bracket, first in re.findall(r'^#include ([<"])([^/>"]+)', path.read_text(), re.M):
            if bracket == '"' or first in OURS:
                assert first in MAY_INCLUDE[folder], f"{path} includes {first}"
            assert first not in LIBTORCH or "libtorch" in str(path.relative_to(ROOT)), path
