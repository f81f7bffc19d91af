"""Starts and controls the trainer and engine processes of peer.cc."""

import contextlib
import os
import queue
import signal
import subprocess
import threading
from pathlib import Path

PROGRAM = Path(__file__).parents[2] / "build/tests/weightsync_chaos_peer"


class Peer:
    def __init__(self, *words, within=(), sparse=False, fans_out=False):
        self.on_hold = None
        self._lines = queue.Queue()
        self._is_killed = False
        theirs, self._go = os.pipe()
        settings = {"GO": str(theirs), "WEIGHTSYNC_LOG": "off", "UCX_NET_DEVICES": "lo"}
        settings |= {"UCX_LOG_FILE": "stderr"}
        settings |= {name: "1" for name, on in (("SPARSE", sparse), ("FAN_OUT", fans_out)) if on}
        self._process = subprocess.Popen(
            [*within, PROGRAM, *map(str, words)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | settings,
            pass_fds=[theirs],
        )
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self._process.stdout:
            if line != "held\n":
                self._lines.put(line.strip())
                continue
            self.on_hold()
            with contextlib.suppress(BrokenPipeError):
                os.write(self._go, b".")
        self._lines.put("gone")

    def tell(self, line):
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())

    def answer(self, seconds):
        try:
            line = self._lines.get(timeout=seconds)
        except queue.Empty:
            raise AssertionError(f"a wait has gone past its deadline of {seconds} s") from None
        assert not line.startswith("WRONG"), line
        assert line != "gone" or self._is_killed, f"it ended with {self._process.wait(5)}"
        return line

    def ask(self, line, seconds):
        self.tell(line)
        return self.answer(seconds)

    @property
    def is_killed(self):
        return self._is_killed

    def kill(self):
        self._is_killed = True
        self._process.kill()
        self._process.wait(10)

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        """Fails if it has read a wrong weight, or ended by itself."""
        self.kill()
        self._reader.join(10)
        for pipe in (self._process.stdin, self._process.stdout):
            pipe.close()
        os.close(self._go)
        status = self._process.returncode
        assert status in (0, -signal.SIGKILL), (self._process.args, status, self._lines.queue)

    def holdings(self):
        own = Path(f"/proc/{self._process.pid}")
        lines = (own / "maps").read_text().splitlines()
        names = []
        for task in (own / "task").iterdir():
            with contextlib.suppress(OSError):
                names.append((task / "comm").read_text().strip())
        kept = names.count("weightsync-task")
        return {
            "descriptors": len(os.listdir(own / "fd")),
            "threads": len(names) - kept,
            "kept threads": kept,
            "segments": len({line.split()[4] for line in lines if "memfd:" in line}),
        }

    def shared_files(self):
        for path in Path(f"/proc/{self._process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if "memfd:" in os.readlink(path):
                    yield path
