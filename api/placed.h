// Converts the public API's slots to the core's types.
#pragma once

#include "server_side/memory/shard_layout.h"
#include "weightsync/receiver.h"

namespace weightsync {

/// A user's slots in the core's types. Slots that differ only in name are tied tensors, and become
/// one slot with several names.
struct Placed {
  explicit Placed(const std::vector<Slot>& slots);

  server_side::SlotRegions slot_regions;
  std::vector<TensorView> views;
  std::vector<size_t> positions;  // for each given slot, its index in the two members above
};

}  // namespace weightsync
