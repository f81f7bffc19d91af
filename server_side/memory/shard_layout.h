// From each worker's slots to the engine's tensors. Pure functions.
#pragma once

#include "sync/tensor/layout.h"

namespace weightsync::server_side {

/// One worker's slots: for each, its whole tensor and its region. A name may come several times.
struct SlotRegions {
  Manifest tensors;
  std::vector<Region> regions;
};

/// Refuses, by name, a slot that falls outside its tensor.
void require_inside(const SlotRegions& holdings);

/// Refuses, by name, slots that overlap, leave a gap, or disagree on their tensor. Several workers
/// may hold the very same region.
std::pair<Manifest, Layout> lay_out(const std::vector<SlotRegions>& workers);

}  // namespace weightsync::server_side
