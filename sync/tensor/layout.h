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
/// Returns `layout` for the first `declared` tensors, with each later tensor whole on every worker.
Layout with_whole_tensors(Layout layout, const Manifest& tensors, size_t declared);

/// Returns a flat list of numbers for each worker, as nested lists take many times the memory. A
/// slot is twice its tensor's index. For a slice it is one more, followed by the offset and the
/// extent of each dimension.
nlohmann::json layout_json(const Layout& layout, const Manifest& tensors);
/// Parses a layout. Throws if a slice does not fit its tensor.
Layout layout_from(const nlohmann::json& json, const Manifest& tensors);

/// For each of a worker's slots, returns its leader: the first slot that holds the same bytes. Only
/// leaders receive data. `leaders` is the same mapping for the engine's whole tensors.
std::vector<size_t> leaders_among(const std::vector<Slice>& slots,
                                  const std::vector<size_t>& leaders);

/// Combines the digest sums of a layout's slots into those of whole tensors.
class SliceSums {
 public:
  explicit SliceSums(const Layout& layout);

  /// `sums` has each worker's sum for each slot. A tensor whose replicas differ gets a random sum,
  /// which matches no other.
  std::vector<DigestSum> combine(size_t tensors,
                                 const std::vector<std::vector<DigestSum>>& sums) const;

 private:
  /// A slot's tensor, and the first slot that holds the same slice.
  struct FirstReplica {
    uint32_t tensor = 0;
    uint32_t worker = 0;
    uint32_t slot = 0;
  };
  std::vector<std::vector<FirstReplica>> first_replicas_;  // as the layout is indexed
};

}  // namespace weightsync
