// Runs the passes of a LoraBatch, and the collectives between them, on any device.
#pragma once

#include <exception>

#include "trainer_side/capture/region_writer.h"

namespace weightsync::trainer_side {

/// The device-specific operations that run_passes calls.
struct PassRunner {
  std::function<void(Pass)> run;
  std::function<void(const std::function<void(Kernels&)>&)> with_kernels;
  /// Collective.
  std::function<void(const ChunkedGather::Parts&)> exchange;
};

/// Collective. Stores this rank's local error in `failure` instead of throwing it.
void run_passes(const Workspace& space, const PassRunner& runner, std::exception_ptr& failure);

}  // namespace weightsync::trainer_side
