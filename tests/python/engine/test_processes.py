"""Forks, exits and signals, each in a program of its own."""

import signal
import subprocess
import sys
import textwrap

import pytest
import torch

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


def test_a_dataloaders_forked_workers_come_and_go_while_versions_do():
    script = """
        from torch.utils.data import DataLoader
        loader = DataLoader(range(3), num_workers=2, multiprocessing_context="fork")
        receiver = weightsync.Receiver(engine, listen="127.0.0.1:0")
        publisher = weightsync.Publisher(model, engines=lambda: [receiver.url], timeout=5)
        for _ in range(3):
            for batch in loader:
                update = publisher.publish(int(batch))
        print(update.wait().step)
        publisher.publish(3)  # and nothing is closed
    """
    assert output_of(script) == "2\n"


def test_ctrl_c_ends_every_wait():
    script = """
        def interrupted(call):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                call()
            except KeyboardInterrupt:
                print("interrupted")

        def stalled(**options):
            return weightsync.Publisher(model, engines=[receiver.url], timeout=1000, **options)

        def in_a_block(call, **options):
            with stalled(**options) as publisher:
                call(publisher)

        for url in sys.argv[1:]:
            interrupted(lambda: weightsync.Publisher(model, engines=[url], connect_timeout=1000))
        for rank in (0, 1):
            alone = weightsync.Workers(rank, 2, name=str(os.getpid()), timeout=1000)
            interrupted(lambda: weightsync.Receiver(engine, listen=None, workers=alone))
        for call, options in [
            (lambda p: (p.publish(1), p.publish(2)), {}),
            (lambda p: p.publish(1).wait(), {}),
            (lambda p: (p.publish(1), p.release()), {}),
            (lambda p: (p.publish(1), p.close()), {}),
            (lambda p: p.publish(1), {"snapshot": False}),
        ]:
            receiver = weightsync.Receiver(engine, listen="127.0.0.1:0", swap_timeout=1000)
            with receiver, receiver.pin():
                interrupted(lambda: in_a_block(call, **options))

        receiver = weightsync.Receiver(engine, listen="127.0.0.1:0")
        with stalled() as publisher:
            with receiver.pin():
                publisher.publish(1)
                interrupted(lambda: publisher.publish(2))
            print(publisher.publish(3).wait().step)
    """
    with outside.dead_engine(accepts=False) as closed, outside.dead_engine(accepts=True) as silent:
        assert output_of(script, closed, silent) == "interrupted\n" * 10 + "3\n"


def test_after_ctrl_c_a_program_finishes_its_save_and_waits_for_no_engine(receive, tmp_path):
    script = """
        _, url, folder = sys.argv
        publisher = weightsync.Publisher(model, engines=url, checkpoints=folder, timeout=1000)
        publisher.publish(1, save=True)
        raise KeyboardInterrupt
    """
    receiver = receive({"w": torch.zeros(9)}, swap_timeout=1000)
    with receiver.pin():
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), receiver.url, tmp_path]
        assert subprocess.run(command, capture_output=True, timeout=60).returncode == -signal.SIGINT
    assert outside.run("verify", tmp_path / "step-1").returncode == 0


def test_ctrl_c_ends_the_wait_for_another_rank(tmp_path):
    script = """
        rank = 1 if os.fork() == 0 else 0
        store = f"file://{sys.argv[1]}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        if rank == 0:
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                weightsync.Publisher(model, timeout=1000)
            except KeyboardInterrupt:
                print("interrupted", flush=True)
        else:
            parent = os.getppid()
            while os.getppid() == parent:
                time.sleep(0.05)
        os._exit(0)
    """
    assert output_of(script, tmp_path / "store") == "interrupted\n"
