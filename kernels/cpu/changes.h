// A capture that also finds what has changed since an earlier one.
#pragma once

#include <optional>

#include "kernels/cpu/kernels.h"

namespace weightsync::cpu {

struct DeltaResult {
  TensorStats stat;
  /// The output of DeltaWriter, or nothing if too much has changed.
  std::optional<std::vector<std::byte>> delta;
};

/// Like `capture`, for elements of two bytes or more. `before` has the run's earlier output, and
/// may be `run.out`. Comparing stops once the fraction of changed words is clearly above `densest`.
DeltaResult capture_changes(const Run& run, const LowRank* update, const std::byte* before,
                            double densest, const InstructionSet& set = instruction_sets().front());

}  // namespace weightsync::cpu
