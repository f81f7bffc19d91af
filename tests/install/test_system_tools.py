"""Builds the checkout as a user does: with the system's CMake and compiler, and none of ./run's."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SYSTEM = "/usr/bin:/bin"
NVCC = shutil.which("nvcc")

pytestmark = pytest.mark.skipif(not shutil.which("cmake", path=SYSTEM), reason="no system CMake")
needs_toolkit = pytest.mark.skipif(NVCC is None, reason="no nvcc on the PATH")


def run(*command, with_toolkit):
    """Returns all that the command prints."""
    hidden = ("CUDA", "CMAKE", "LIBRARY_PATH", "PYTHON", "VIRTUAL_ENV")
    settings = {key: value for key, value in os.environ.items() if not key.startswith(hidden)}
    settings["PATH"] = f"{SYSTEM}:{Path(NVCC).resolve().parent}" if with_toolkit else SYSTEM
    settings["CUDAARCHS"] = os.environ.get("CUDAARCHS", "80")
    settings["CMAKE_BUILD_PARALLEL_LEVEL"] = str(os.cpu_count())
    done = subprocess.run(
        command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:]
    return done.stdout


def assert_serves_a_gpu(command, *libraries):
    """As far as a machine with no GPU can tell."""
    for program in (command, *libraries):
        assert b".nv_fatbin" in program.read_bytes()
    assert "built without CUDA" not in run(command, "doctor", with_toolkit=False)


def pip_install(folder, *options, with_toolkit):
    run(sys.executable, "-m", "venv", folder, with_toolkit=False)
    command = folder / "bin/pip", "install", "--verbose", "--no-deps", *options, ROOT
    printed = run(*command, with_toolkit=with_toolkit)
    version = run("cmake", "--version", with_toolkit=False).split()[2]
    assert f"using CMake {version}" in printed
    (module,) = folder.glob("lib/*/site-packages/weightsync/_native*.so")
    assert_serves_a_gpu(folder / "bin/weightsync", module)
    return printed


@needs_toolkit
def test_pip_builds_the_kernels_with_the_toolkit(tmp_path):
    printed = pip_install(tmp_path, with_toolkit=True)
    assert f"CUDA compiler: {Path(NVCC).resolve().parent}/nvcc" in printed


def test_pip_builds_the_kernels_with_nvidias_wheels_where_there_is_no_toolkit(tmp_path):
    # CMake would find a toolkit in /usr/local that is not on the PATH.
    hide = "--config-settings=cmake.define.CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON"
    assert "site-packages/nvidia/cu13/bin/nvcc" in pip_install(tmp_path, hide, with_toolkit=False)


@needs_toolkit
def test_plain_cmake_builds_and_installs_the_command_and_the_library(tmp_path):
    with tempfile.TemporaryDirectory() as folder:  # at the depth of pip's, so that ccache hits
        build = Path(folder, "build")
        run("cmake", "-S", ROOT, "-B", build, with_toolkit=True)
        run("cmake", "--build", build, with_toolkit=True)
        run("cmake", "--install", build, "--prefix", tmp_path, with_toolkit=True)
    (library,) = tmp_path.glob("lib*/libweightsync.so")
    assert_serves_a_gpu(tmp_path / "bin/weightsync", library)
