// The order of a window's passes, and of what the ranks exchange between them, on any device.
#pragma once

#include <exception>

#include "trainer_side/capture/region_writer.h"

namespace weightsync::trainer_side {

/// How a device goes about them.
struct PassRunner {
  std::function<void(Pass)> run;
  std::function<void(const std::function<void(Kernels&)>&)> with_kernels;
  /// Collective.
  std::function<void(const ChunkedGather::Parts&)> exchange;
};

/// Collective. Keeps what goes wrong on this rank alone in `failure`.
void run_passes(const Workspace& space, const PassRunner& runner, std::exception_ptr& failure);

}  // namespace weightsync::trainer_side
