"""Reaches weightsync as another program would: by its command, and over HTTP."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from weightsync import _commands

COMMAND = str(Path(sys.executable).with_name("weightsync"))


def run(*arguments, timeout=300):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


def doctor(*arguments):
    """The exit status, and the findings on the last subject, by check."""
    done = run("doctor", "--json", *arguments)
    found = json.loads(done.stdout)
    return done.returncode, {f["check"]: f for f in found if f["subject"] == found[-1]["subject"]}


def verdicts(found, *checks):
    return [found[check]["verdict"] for check in checks]


def assert_parses(arguments):
    """The command has these flags. It is not run, as its arguments name places of others."""
    if arguments[0] in _commands._EXAMPLES:
        _commands._parser().parse_args(arguments)
        return
    shown = run(arguments[0], "--help")
    assert shown.returncode == 0 and f"weightsync {arguments[0]} [OPTIONS]" in shown.stdout
    flags = {each.partition("=")[0] for each in arguments if each.startswith("--")}
    assert flags <= set(re.findall(r"--[\w-]+", shown.stdout.partition("Examples:")[0]))


@contextlib.contextmanager
def serving(model, *options):
    """Gives the URL of `weightsync serve`, and expects it to end in good order."""
    command = [COMMAND, "serve", str(model), "--port=0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def request(url, path, body=None, content_type="application/json", **headers):
    """The status and the JSON of the reply. With a body, it is a POST."""
    if not (body is None or isinstance(body, bytes)):
        body = json.dumps(body).encode()
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    with contextlib.closing(connection):
        method = "GET" if body is None else "POST"
        connection.request(method, path, body, {"Content-Type": content_type, **headers})
        response = connection.getresponse()
        return response.status, json.load(response)


@contextlib.contextmanager
def acting_as(user):
    """For root. A socket belongs to the user who has made it."""
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def free_port(count=1):
    """The first of `count` free ports in a row."""
    for _ in range(100):
        with contextlib.suppress(OSError, OverflowError), contextlib.ExitStack() as stack:
            first = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in range(first + 1, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError("no ports are free")


@contextlib.contextmanager
def dead_engine(accepts):
    """The URL of a port of ours that refuses connections, or takes them and says nothing."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if accepts:
            held.listen()
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@contextlib.contextmanager
def relaying(*arguments, listen="127.0.0.1:0"):
    """Gives the relay's process, with its `url`, and expects it to end in good order."""
    command = [COMMAND, "relay", f"--listen={listen}", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.url = process.stdout.readline().split()[-1]
            yield process
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def status(url):
    return request(url, "/v1/weights")[1]


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
