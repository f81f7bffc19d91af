"""Includes and imports point one way. docs/architecture.md describes the folders."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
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
# A subfolder may use only those before it. "." stands for the files beside the subfolders.
SUBFOLDERS = {
    "sync": "base tensor model gpu net checkpoint protocol engines transport store collective "
    "delivery",
    "trainer_side": "report model plan capture consumer gathered checkpoint store .",
    "server_side": "memory staging fan_out swap http worker coordinator follow .",
}
SUBPACKAGES = "_remote _model _engine _checkpoints _trainer _plugin _vllm _sglang _verl _commands"


def cpp_files_in(folder):
    files = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cc", ".cu")]
    assert files
    return files


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_a_folder_includes_only_what_lies_below_it(folder):
    for path in cpp_files_in(folder):
        for bracket, first in re.findall(r'^#include ([<"])([^/>"]+)', path.read_text(), re.M):
            if bracket == '"' or first in OURS:
                assert first in MAY_INCLUDE[folder], f"{path} includes {first}"
            assert first not in LIBTORCH or "libtorch" in str(path.relative_to(ROOT)), path


@pytest.mark.parametrize("folder", SUBFOLDERS)
def test_a_subfolder_includes_only_the_subfolders_before_it(folder):
    def level_of(path):
        return SUBFOLDERS[folder].split().index(path.parts[0] if path.parent.name else ".")

    for path in cpp_files_in(folder):
        own = level_of(path.relative_to(ROOT / folder))
        for header in re.findall(rf'^#include "{folder}/(.+)"', path.read_text(), re.M):
            assert level_of(Path(header)) <= own, f"{path} includes {header}"


@pytest.mark.parametrize("package", SUBPACKAGES.split())
def test_a_subpackage_imports_only_the_subpackages_before_it(package):
    later = set(SUBPACKAGES.partition(package)[2].split())
    files = list((ROOT / "python/weightsync" / package).rglob("*.py"))
    assert files
    for path in files:
        imported = re.findall(r"^ *(?:from|import) weightsync\.(\w+)", path.read_text(), re.M)
        assert not later.intersection(imported), path


def test_no_test_module_is_imported_by_another_module():
    files = list((ROOT / "tests").rglob("*.py"))
    assert files
    for path in files:
        assert not re.findall(r"^ *(?:from|import) .*\btest_\w+", path.read_text(), re.M), path
