#pragma once

#include "server_side/staging/edits.h"

namespace weightsync::server_side {

class HostEdits final : public Edits {
 public:
  HostEdits(const Manifest& slots, std::span<const RegionMap> cuts, std::deque<Edit> edits)
      : slots_(slots), cuts_(cuts), edits_(std::move(edits)) {}

  std::vector<DigestSum> preview(const std::vector<TensorView>& base) override {
    return rebuild(base, {});
  }
  void apply(const std::vector<TensorView>& views) override;
  /// As `preview`, and writes the outcome to the destinations, which are contiguous.
  std::vector<DigestSum> rebuild(const std::vector<TensorView>& base,
                                 const std::vector<TensorView>& destinations) const;
  /// Likewise for one edit, which need not be its own.
  DigestSum rebuild(const Edit& edit, const std::vector<TensorView>& base,
                    const std::vector<TensorView>& destinations) const;

 private:
  const Manifest& slots_;
  std::span<const RegionMap> cuts_;
  std::deque<Edit> edits_;
  bool is_reversed_ = false;
};

}  // namespace weightsync::server_side
