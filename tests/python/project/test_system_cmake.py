"""./run brings its own CMake, and users have the system's. tests/install has the whole builds."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

CMAKE = shutil.which("cmake", path=os.defpath)


@pytest.mark.skipif(not (CMAKE and shutil.which("nvcc")), reason="no system CMake, or no nvcc")
def test_the_systems_cmake_compiles_the_kernels_as_cpp20(tmp_path):
    command = [CMAKE, "-S", Path(__file__).parents[3], "-B", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    steps = json.loads((tmp_path / "compile_commands.json").read_text())
    (kernels,) = (step["command"] for step in steps if step["file"].endswith("launch.cu"))
    assert "-std=c++20" in kernels.split()
