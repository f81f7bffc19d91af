"""Forks, exits and signals, each in a program of its own."""

import subprocess
import sys
import textwrap

import pytest

import outside

PRELUDE = """
import os, signal, sys, threading, time, torch, weightsync
model, engine = {"w": torch.ones(9)}, {"w": torch.zeros(9)}
"""


def output_of(script, *arguments):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_forked_child_can_neither_use_nor_harm_its_parent_s_objects():
    script = """
        with (
            weightsync.Receiver(engine, listen="127.0.0.1:0") as receiver,
            weightsync.Publisher(model, engines=[receiver.url]) as publisher,
        ):
            with receiver.pin():
                publisher.publish(1)  # still on its way at the fork
                if os.fork() == 0:
                    signal.alarm(30)
                    for use in (receiver.pin, lambda: publisher.publish(9)):
                        try:
                            use()
                        except weightsync.Error as error:
                            print("forked from" in str(error))
                    sys.exit(0)
                print(os.wait()[1])
            print(publisher.publish(2).wait().step, receiver.version)
    """
    assert output_of(script) == "True\nTrue\n0\n2 2\n"


# Not full_tensors: torch itself aborts if a daemon thread is making a tensor at the exit.
@pytest.mark.parametrize("call", ["update.wait()", "publisher.save(1)"])
def test_a_program_may_end_while_daemon_threads_are_in_calls(call, tmp_path):
    script = f"""
        publisher = weightsync.Publisher(model, checkpoints=sys.argv[1])
        update, begun = publisher.save(1), threading.Event()
        def repeat():
            while True:
                {call}
                begun.set()
        threading.Thread(target=repeat, daemon=True).start()
        print(begun.wait(30))
    """
    assert output_of(script, tmp_path) == "True\n"


def test_ctrl_c_ends_the_wait_for_an_engine():
    script = """
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            weightsync.Publisher(model, engines=[sys.argv[1]], connect_timeout=1000)
        except KeyboardInterrupt:
            print("interrupted")
    """
    with outside.dead_engine(accepts=False) as url:
        assert output_of(script, url) == "interrupted\n"
