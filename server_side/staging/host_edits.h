// Edits of slots in host memory.
#pragma once

#include "server_side/staging/edits.h"

namespace weightsync::server_side {

class HostEdits final : public Edits {
 public:
  HostEdits(const Manifest& slots, std::span<const RegionMap> region_maps, std::deque<Edit> edits)
      : slots_(slots), region_maps_(region_maps), edits_(std::move(edits)) {}

  std::vector<DigestSum> preview(const std::vector<TensorView>& base) override {
    return rebuild(base, {});
  }
  void apply(const std::vector<TensorView>& views) override;
  /// Like `preview`, but also writes the edited values to `destinations`, which must be contiguous.
  std::vector<DigestSum> rebuild(const std::vector<TensorView>& base,
                                 const std::vector<TensorView>& destinations) const;
  /// The same for a single edit, which need not be one of this object's.
  DigestSum rebuild(const Edit& edit, const std::vector<TensorView>& base,
                    const std::vector<TensorView>& destinations) const;

 private:
  const Manifest& slots_;
  std::span<const RegionMap> region_maps_;
  std::deque<Edit> edits_;
  bool is_reversed_ = false;
};

}  // namespace weightsync::server_side
