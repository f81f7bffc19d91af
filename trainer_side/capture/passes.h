// Runs the passes of a LoraBatch, and the collectives between them, on any device.
#pragma once

#include <exception>

#include "trainer_side/capture/region_writer.h"

namespace weightsync::trainer_side {

/// The device-specific operations that run_passes calls.
struct PassRunner {
  std::function<void(Pass)> run;
  std::function<void(const std::function<void(Kernels&)>&)> with_kernels;
  /// These two are collective. `max` is as Group::max, for memory on the device.
  std::function<void(const ChunkedGather::Parts&)> exchange;
  std::function<void(std::span<int32_t>)> max;
};

/// Collective. Stores this rank's local error in `failure` instead of throwing it.
void run_passes(const Workspace& space, const PassRunner& runner, std::exception_ptr& failure);

}  // namespace weightsync::trainer_side
