"""What people expect of any command."""

import contextlib
import importlib.metadata
import json
import os
import pty
import re
import shlex
import socket
import subprocess

import pytest

import outside
import plain
import weightsync
from weightsync import _commands

COMMANDS = re.findall(r"^  ([a-z]+)  ", outside.run("--help").stdout, re.MULTILINE)


def test_the_version_is_the_packages():
    assert outside.run("--version").stdout.strip() == importlib.metadata.version("weightsync")


def test_each_command_has_examples_that_it_takes(capsys):
    assert len(COMMANDS) == 11
    for command in COMMANDS:
        if command in _commands._EXAMPLES:  # in this process, as torch is slow to start
            with pytest.raises(SystemExit, match="0"):
                _commands._parser().parse_args([command, "--help"])
            shown = capsys.readouterr().out
        else:
            shown = outside.run(command, "--help").stdout
        examples = re.findall(rf"^  weightsync ({command} .*)", shown, re.MULTILINE)
        assert examples, command
        for example in examples:
            outside.assert_parses(shlex.split(example))


@pytest.mark.parametrize("arguments", [[], ["stauts"], ["status"], ["doctor", "--jsno"]])
def test_misuse_exits_with_2(arguments):
    done = outside.run(*arguments)
    assert (done.returncode, done.stdout) == (2, "")


def test_push_and_rollback_print_json(receive, publish_to, tmp_path):
    trainer, url = plain.model(), receive(plain.model()).url
    saver = publish_to(trainer, checkpoints=tmp_path)
    for step in (1, 2):
        folder = plain.send(saver, trainer, step, save=True).wait().checkpoint
        (served,) = json.loads(outside.run("push", folder, url, "--json").stdout)
        size = sum(p.nbytes for p in trainer.parameters())
        assert (served["url"], served["version"], served["bytes_sent"]) == (url, step, size)
    (served,) = json.loads(outside.run("rollback", url, "--json").stdout)
    assert served == {"url": url, "version": 1, "transport": None, "bytes_sent": 0, "source": None}


def test_only_a_terminal_shows_progress_and_it_is_wiped():
    ours, theirs = pty.openpty()
    with outside.dead_engine(accepts=True) as url:
        arguments = "verify", url, "--timeout=1.5"
        subprocess.run([outside.COMMAND, *arguments], stderr=theirs, timeout=60)
        piped = outside.run(*arguments).stderr
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while more := terminal.read(4096):
            shown += more
    *drawn, left = shown.decode().split("\r\x1b[K")
    assert f"Hashing in {url}: 1 s" in drawn
    assert left.strip() == piped.strip()


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.parametrize(
    ("listen", "typed"),
    [
        ("127.0.0.1", "localhost:{}"),
        ("127.0.0.1", "HTTP://127.0.0.1:{}/"),
        ("127.0.0.1", "127.0.0.1:{}/v1/"),
        pytest.param(
            "[::1]", "[::1]:{}/v1", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6")
        ),
    ],
)
def test_an_address_is_taken_as_typed_and_no_proxy_is_asked(
    receive, stack, monkeypatch, listen, typed
):
    proxy = stack.enter_context(outside.dead_engine(accepts=False))
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    engine, trainer = plain.model(), plain.model()
    address = typed.format(receive(engine, listen=f"{listen}:0").url.rpartition(":")[2])
    with weightsync.Publisher(trainer, engines=[address], transport="tcp") as publisher:
        plain.send(publisher, trainer, 4)
    assert plain.value_of(engine) == 4
    for command in ("status", "verify", "doctor"):
        assert outside.run(command, address).returncode == 0
