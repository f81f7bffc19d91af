// Combines all workers' slots into the engine's tensors and their layout. Pure functions.
#pragma once

#include "sync/tensor/layout.h"

namespace weightsync::server_side {

/// One worker's slots: the whole tensor and the region of each. A name may appear several times.
struct SlotRegions {
  Manifest tensors;
  std::vector<Region> regions;
};

/// Throws, naming the tensor, if a slot falls outside it.
void require_inside(const SlotRegions& slot_regions);

/// Throws, naming the tensor, if slots overlap, leave a gap, or disagree about their tensor.
/// Several workers may hold exactly the same region.
std::pair<Manifest, Layout> lay_out(const std::vector<SlotRegions>& workers);

}  // namespace weightsync::server_side
