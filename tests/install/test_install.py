"""Installs what `./run wheel` has left in dist/ into clean environments, and uses it there."""

import os
import re
import shutil
import subprocess
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ONE_SIDE = Path(__file__).with_name("one_side.py")
PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
OLDEST = "torch==2.6.*"
# Each Linux with glibc has these.
GIVEN = re.compile(r"ld-linux|linux-vdso|lib(c|m|dl|rt|pthread|z|gcc_s|stdc\+\+)\.so")


@pytest.fixture(scope="session")
def wheel():
    (path,) = ROOT.glob("dist/*.whl")
    return path


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Gives the `bin` of a new environment."""
    folders = []

    def install(*wanted, python="3.12"):
        folders.append(folder := tmp_path_factory.mktemp("environment"))
        found = subprocess.run(["uv", "python", "find", "--system", python], capture_output=True)
        base = found.stdout.decode().strip()
        if found.returncode != 0:
            prefix = ROOT / f".venv/python-{python}"
            base = prefix / "bin/python"
            if not base.exists():
                command = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge"]
                subprocess.run([*command, f"python={python}"], check=True)
        subprocess.run(["uv", "venv", "-q", "--python", base, folder], check=True, cwd=folder)
        command = ["uv", "pip", "install", "-q", "--python", folder, *wanted]
        subprocess.run(command, check=True, cwd=folder)
        return folder / "bin"

    yield install
    for folder in folders:
        shutil.rmtree(folder)


def start(tools, name, *arguments, **options):
    """With no compiler on its PATH, and nothing of the checkout."""
    home = str(tools.parent)
    settings = {"PATH": str(tools), "HOME": home, "TMPDIR": home, "HF_HUB_OFFLINE": "1"}
    options |= {"env": settings, "cwd": home, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([tools / name, *arguments], **options)


def output_of(tools, *command):
    with start(tools, *command) as process:
        try:
            printed = process.communicate(timeout=600)[0]
        finally:
            process.terminate()
    assert process.returncode == 0, printed
    return printed


def assert_the_demo_runs(tools):
    assert output_of(tools, "weightsync", "demo", "--tiny").endswith("\nequal\n")


def test_the_wheel_has_types_and_a_licence_and_asks_for_little(wheel):
    assert "-cp310-abi3-manylinux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        (record,) = (name for name in names if name.endswith(".dist-info/METADATA"))
        wanted = message_from_bytes(archive.read(record)).get_all("Requires-Dist")
    assert {"weightsync/py.typed", "weightsync/_native.pyi"} <= set(names)
    assert record.replace("METADATA", "licenses/LICENSE") in names
    base = {re.match(r"[\w-]+", each).group() for each in wanted if "extra" not in each}
    assert base == {"torch", "nanobind-backend"}


def test_the_wheel_brings_its_libraries(install, wheel):
    folder = install("--no-deps", wheel).parent
    files = [each for each in folder.glob("lib/*/site-packages/**/*") if each.is_file()]
    programs = [f for f in files if ".libs" not in str(f) and f.read_bytes()[:4] == b"\x7fELF"]
    assert len(programs) == 2  # the module and the command
    for program in programs:
        for line in subprocess.check_output(["ldd", program], text=True).splitlines():
            assert GIVEN.search(line) or f"=> {folder}/" in line, line


def test_the_command_runs_from_outside_an_environment(install, wheel, tmp_path):
    install("--no-deps", "--target", tmp_path, wheel)
    command = [tmp_path / "bin/weightsync", "--version"]
    printed = subprocess.check_output(command, env={"PYTHONPATH": str(tmp_path)}, text=True)
    assert printed.strip() == wheel.name.split("-")[1]


@pytest.mark.parametrize("python", PYTHONS)
def test_the_demo_runs_from_the_wheel(install, wheel, python):
    tools = install(f"weightsync[demo] @ {wheel.as_uri()}", python=python)
    assert_the_demo_runs(tools)
    assert re.search(r"works +Python +torch", output_of(tools, "weightsync", "doctor"))


def test_a_trainer_and_an_engine_may_differ_in_torch_and_python(install, wheel):
    both = [install(wheel, OLDEST, python=PYTHONS[0]), install(wheel, python=PYTHONS[-1])]
    for trainer, engine in (both, both[::-1]):
        with start(engine, "python", ONE_SIDE, "engine", stdin=subprocess.PIPE) as process:
            url = process.stdout.readline().strip()
            ranks = "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"
            sent = output_of(trainer, "torchrun", *ranks, ONE_SIDE, "trainer", url).split()
            served = process.communicate(timeout=60)[0].split()
        assert sent[-2] != served[0] and sent[-1] == served[1]


def test_an_engine_may_be_in_torchscript_which_only_older_torch_has(install, wheel):
    script = """if True:
        import torch, weightsync
        for swap in ("flip", "copy", "in_place"):
            model, engine = torch.nn.Linear(3, 3), torch.jit.script(torch.nn.Linear(3, 3))
            with weightsync.Receiver(engine, listen="127.0.0.1:0", swap=swap) as receiver:
                with weightsync.Publisher(model, engines=[receiver.url]) as publisher:
                    publisher.publish(1).wait()
            print(torch.equal(engine(torch.ones(3)), model(torch.ones(3))))
    """
    tools = install(wheel, OLDEST, python=PYTHONS[0])
    assert output_of(tools, "python", "-c", script).split() == ["True"] * 3


@pytest.mark.parametrize("source", ["the source package", "a git URL"])
def test_the_demo_runs_from_source(install, source, monkeypatch):
    (package,) = ROOT.glob("dist/*.tar.gz")
    url = f"git+{ROOT.as_uri()}" if "git" in source else package.as_uri()  # what is committed
    monkeypatch.setenv("CUDAARCHS", os.environ.get("CUDAARCHS", "80"))
    assert_the_demo_runs(install(f"weightsync[demo] @ {url}"))
