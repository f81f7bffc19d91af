// Which part of which of an engine's tensors each of its workers holds.
#pragma once

#include "sync/tensor/manifest.h"
#include "sync/tensor/region_map.h"

namespace weightsync {

/// What one slot holds.
struct Slice {
  size_t tensor = 0;
  Region region;
};

/// For each worker, its slots. Together they cover each tensor, and any two are equal or apart.
using Layout = std::vector<std::vector<Slice>>;

/// Every worker holds every tensor whole.
Layout whole_layout(const Manifest& tensors, size_t workers);

nlohmann::json layout_json(const Layout& layout, const Manifest& tensors);
/// Refuses a slice that does not fit its tensor.
Layout layout_from(const nlohmann::json& json, const Manifest& tensors);

/// For each of a worker's slots, the first that takes the same bytes. Only that one receives data.
/// `leaders` says the same of the engine's tensors.
std::vector<size_t> leaders_among(const std::vector<Slice>& slots,
                                  const std::vector<size_t>& leaders);

/// The tensors' digests, from each worker's sum for each slot. That of a tensor whose replicas
/// differ matches no other.
std::vector<std::string> digests_across(const Layout& layout, const Manifest& tensors,
                                        const std::vector<std::vector<DigestSum>>& sums);

}  // namespace weightsync
