// How an engine's tensors are sharded over its workers.
#pragma once

#include "sync/tensor/manifest.h"
#include "sync/tensor/region_map.h"

namespace weightsync {

/// The part of a tensor that one slot holds.
struct Slice {
  size_t tensor = 0;
  Region region;
};

/// For each worker, the slices of its slots. The slices cover every tensor, and any two are equal
/// or disjoint.
using Layout = std::vector<std::vector<Slice>>;

/// Returns the layout in which every worker holds every tensor whole.
Layout whole_layout(const Manifest& tensors, size_t workers);

nlohmann::json layout_json(const Layout& layout, const Manifest& tensors);
/// Parses a layout. Throws if a slice does not fit its tensor.
Layout layout_from(const nlohmann::json& json, const Manifest& tensors);

/// For each of a worker's slots, returns its leader: the first slot that holds the same bytes. Only
/// leaders receive data. `leaders` is the same mapping for the engine's whole tensors.
std::vector<size_t> leaders_among(const std::vector<Slice>& slots,
                                  const std::vector<size_t>& leaders);

/// Combines each worker's digest sum for each slot into the digests of whole tensors. A tensor
/// whose replicas differ gets a random digest, which matches no other.
std::vector<std::string> digests_across(const Layout& layout, const Manifest& tensors,
                                        const std::vector<std::vector<DigestSum>>& sums);

}  // namespace weightsync
