// Finds slots that overlap in memory, including strided ones.
#pragma once

#include <functional>

#include "sync/base/lazy.h"
#include "sync/tensor/manifest.h"

namespace weightsync::server_side {

/// Returns the address and the size of the range from the view's first byte to its last.
std::pair<uintptr_t, size_t> span_of(const TensorView& view);

/// Whether some byte belongs to an element of both views. Strides must not be negative. If they are
/// so irregular that a short search cannot decide, it returns true.
bool share_memory(const TensorView& a, const TensorView& b);

/// Where a worker's slots are. What has been found out about the views is kept with them, so they
/// must not change once they are shared.
class SlotViews : public std::vector<TensorView> {
 public:
  SlotViews(std::vector<TensorView> views = {})  // NOLINT(*-explicit-*)
      : vector(std::move(views)) {}

  using Overlaps = std::vector<std::pair<size_t, size_t>>;
  /// Returns the pairs of views in which writing one element would change another, the lower
  /// address first. A view whose own elements overlap is paired with itself.
  const Overlaps& overlaps() const;
  /// Runs `check`, unless it has passed on these views before.
  void check_once(const std::function<void()>& check) const {
    is_checked_.get([&] {
      check();
      return true;
    });
  }

 private:
  Lazy<Overlaps> overlaps_;
  Lazy<bool> is_checked_;
};
using SharedViews = std::shared_ptr<const SlotViews>;

inline SharedViews share_views(std::vector<TensorView> views) {
  return std::make_shared<SlotViews>(std::move(views));
}

/// Throws, naming the slots, if any views overlap.
void require_apart(const Manifest& slots, const SlotViews& views, std::string_view advice = "");

/// Throws if two overlapping slots would get different values for their shared memory. `bytes_of`
/// returns a slot's new values, packed. The views' memory is not touched.
void require_agreement(const Manifest& slots, const SlotViews& views,
                       const std::function<const std::byte*(size_t)>& bytes_of);

}  // namespace weightsync::server_side
