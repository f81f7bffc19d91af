"""`weightsync push BASE URL --adapter FOLDER`. Without --adapter, the command runs in C++."""

import contextlib
import json
import os
import re
import tempfile
from pathlib import Path

from weightsync import _native
from weightsync._commands import convert
from weightsync._commands.convert.spill import Spill
from weightsync._errors import Mismatch


def _step_of(adapter: Path) -> int:
    if not (adapter / "weightsync.json").exists():
        return 0
    return int(json.loads(_native.list_checkpoints(os.fsencode(adapter))[0][1])["step"])


def run(
    folder: str,
    urls: list[str],
    adapter: str,
    transport: str,
    ignore_config: list[str],
    force: bool,
    as_json: bool,
    token: str | None,
    timeout: float,
    drain_timeout: float | None = None,
    fan_out: bool | None = None,
) -> None:
    with contextlib.closing(Spill(Path(tempfile.gettempdir()), "sending")) as spill:
        with convert.errors_of(f"push {folder} with {adapter}"):
            base, added = (convert.located(each, with_weights=True) for each in (folder, adapter))
            model = convert.load(base, convert.tensors_in(base), base, added, None, spill)
            step = _step_of(added)
        options = {"engines": urls, "transport": transport, "token": token, "timeout": timeout}
        options["drain_timeout"] = drain_timeout
        options["fan_out"] = "auto" if fan_out is None else fan_out
        try:
            with convert.make_publisher(
                spill, model, force, ignore_config=ignore_config, **options
            ) as publisher:
                report = publisher.publish(step).wait()
        except Mismatch as error:  # the message speaks of a trainer, which is a folder here
            raise Mismatch(re.sub("(in|what) the trainer", r"\1 the folder", str(error))) from None
    if as_json:
        served = [
            {
                "url": engine.name,
                "version": step,
                "transport": engine.transport,
                "bytes_sent": engine.bytes_sent,
                "source": engine.source,
                "seconds": report.seconds,
            }
            for engine in report.engines
        ]
        print(json.dumps(served, indent=2))
        return
    for engine in report.engines:
        what = f"from {engine.source}" if engine.source else f"{engine.bytes_sent / 1e6:.1f} MB"
        sent = f"{what} over {engine.transport}"
        print(f"{engine.name} serves step {step} ({sent} in {report.seconds:.2f} s)")
