"""A process that imports torch, transformers and PEFT once, and then forks to run Python scripts.

A script ends through the interpreter's normal exit, so a crash at the exit shows in its status.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys

PRELOADED = (
    "weightsync",
    "peft",
    "torch.distributed.fsdp",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
)


class ForkServer:
    """Runs one script at a time. `select` finds the server readable once the script has ended."""

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        settings = {"OMP_NUM_THREADS": "1"} | dict(os.environ)  # as torchrun sets it
        self._process = subprocess.Popen([sys.executable, __file__], env=settings, **pipes)
        self._pid = None

    def fileno(self):
        return self._process.stdout.fileno()

    def start(self, arguments, environment, paths, log):
        """Puts `paths` first in the script's sys.path, and appends its output to the file `log`."""
        request = json.dumps([arguments, environment, paths, log], default=str)
        self._process.stdin.write(f"{request}\n".encode())
        self._pid = self._read()

    def wait(self):
        """Returns the script's exit status."""
        status, self._pid = self._read(), None
        return status

    def close(self):
        """Kills the server, and the script if one is running."""
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        with self._process:
            self._process.kill()

    def _read(self):
        line = self._process.stdout.readline()
        assert line, "the fork server has died"
        return int(line)


def serve():
    """Returns a request in each forked child. The server itself exits at the end of its input."""
    with open(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)  # an import may print
        gc.disable()
        for name in PRELOADED:
            importlib.import_module(name)
        gc.freeze()
        gc.enable()
        for line in sys.stdin:
            if (pid := os.fork()) == 0:
                return json.loads(line)
            print(pid, file=replies)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=replies)
    os._exit(0)


def run_script(arguments, environment, paths, log):
    with open(os.devnull) as nothing, open(log, "a") as out:
        for descriptor, file in enumerate((nothing, out, out)):
            os.dup2(file.fileno(), descriptor)
    os.environ.update(environment)
    sys.argv, sys.path[:0] = arguments, paths
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    run_script(*serve())
