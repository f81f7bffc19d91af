"""Reserves GPU memory for staging, before the engine gives all that is free to its KV cache."""

import os
from collections.abc import Callable

from weightsync import _native
from weightsync._errors import Error
from weightsync._plugin.worker_plan import WorkerPlan

LARGEST_SHARE = 1 / 3  # of the memory that the KV cache would otherwise get


def reserve(
    plan: WorkerPlan, spare_bytes: Callable[[], float], log: Callable[[str], None]
) -> _native.Pages | None:
    """Returns None if versions are to be staged in host memory."""
    chosen, sizes = os.environ.get("WEIGHTSYNC_STAGING", "").strip(), plan.sizes()
    if chosen not in ("", "gpu", "host"):
        raise Error(f"WEIGHTSYNC_STAGING must be gpu or host, not {chosen!r}")
    is_on_gpu = plan.gpu >= 0 and (chosen == "gpu" if chosen else sum(sizes) <= spare_bytes())
    place = "reserved GPU memory" if is_on_gpu else "host memory"
    size = f"{sum(sizes) / 1e6:.1f} MB"
    log(f"weightsync stages this worker's {size} in {place} (see WEIGHTSYNC_STAGING)")
    return _native.reserve_on_gpu(plan.gpu, sizes) if is_on_gpu else None
