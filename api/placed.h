#pragma once

#include "server_side/memory/shard_layout.h"
#include "weightsync/receiver.h"

namespace weightsync {

/// A user's slots as the core takes them. Those that differ only in name are tied, and become one.
struct Placed {
  explicit Placed(const std::vector<Slot>& slots);

  server_side::SlotRegions holdings;
  std::vector<TensorView> views;
  std::vector<size_t> positions;  // in the two above, of each slot that was given
};

}  // namespace weightsync
