"""examples/cpp, built as a user would build it: against the installed library, with no torch."""

import subprocess
import sys
from pathlib import Path

import torch

import outside
import weightsync

ROOT = Path(__file__).parents[3]
CMAKE = Path(sys.executable).with_name("cmake")


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_three_workers_swap_between_the_same_batches(tmp_path, stack):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    output_of(CMAKE, "--install", ROOT / "build", "--component", "cpp", "--prefix", prefix)
    output_of(CMAKE, "-S", ROOT / "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of(CMAKE, "--build", build)
    libraries = [line.split()[0] for line in output_of("ldd", build / "engine").splitlines()]
    assert not [name for name in libraries if "torch" in name or "python" in name]

    with outside.dead_engine(accepts=False) as url:
        pass
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = []
    for rank in "012":
        command = [build / "engine", url, rank, "3"]
        workers.append(stack.enter_context(subprocess.Popen(command, **pipes)))
        stack.callback(workers[-1].kill)
    assert {worker.stdout.readline().strip() for worker in workers} == {url}

    trainer = {f"{name}_proj.weight": torch.zeros(12, 4) for name in ("gate", "up")}
    publisher, x = stack.enter_context(weightsync.Publisher(trainer, engines=url)), torch.randn(4)
    expected = {-1: torch.zeros(2, 12)}

    def run_batch():
        for worker in workers:
            print(*x.tolist(), file=worker.stdin, flush=True)
        rows = torch.tensor([list(map(float, w.stdout.readline().split())) for w in workers])
        version = int(rows[:, 0].unique().item())
        found = torch.cat([row[1:].view(2, 4) for row in rows], 1)
        torch.testing.assert_close(found, expected[version], atol=1e-4, rtol=1e-4)
        return version

    for step in range(10):
        expected[step] = torch.stack([weight.normal_() @ x for weight in trainer.values()])
        update = publisher.publish(step)
        outside.until(lambda step=step: run_batch() == step)
        update.wait()
    for worker in workers:
        worker.stdin.close()
        assert worker.wait(30) == 0
