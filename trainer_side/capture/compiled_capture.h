// All that a capture works out before it reads a value.
#pragma once

#include "trainer_side/capture/cpu_tasks.h"

namespace weightsync::trainer_side {

/// A capturer makes it, and can run it for any number of versions, as long as only the addresses in
/// the model change. The model, its ShardAssignment and the plan must outlive those runs.
struct CompiledCapture {
  const CapturePlan& plan;
  std::vector<LoraBatch> batches;
  std::vector<CpuTasks> cpu_tasks;  // for each batch; empty on a GPU
};

}  // namespace weightsync::trainer_side
