#include "server_side/memory/overlap.h"

#include <cstring>
#include <numeric>

#include "sync/base/error.h"

namespace weightsync::server_side {
namespace {

// Maps each stride in bytes, largest first, to the most steps that can be taken with it.
using Steps = std::map<int64_t, int64_t, std::greater<>>;

void add_steps(Steps& steps, const TensorView& view) {
  const int64_t size = size_of(view.dtype);
  for (size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] > 1) steps[view.strides[d] * size] += view.shape[d] - 1;
  }
  steps[1] += size - 1;
}

int64_t reach_of(Steps::const_iterator begin, Steps::const_iterator end) {
  return std::accumulate(begin, end, int64_t{0}, [](int64_t reach, const auto& steps) {
    return reach + steps.first * steps.second;
  });
}

intptr_t first_byte(const TensorView& view) {
  return reinterpret_cast<intptr_t>(view.data);
}

intptr_t last_byte(const TensorView& view) {
  Steps steps;
  add_steps(steps, view);
  return first_byte(view) + reach_of(steps.begin(), steps.end());
}

// Whether some combination of the steps adds up to `distance`. Also true once `tries` runs out.
bool can_walk(int64_t distance, Steps::const_iterator next, Steps::const_iterator end, int& tries) {
  if (next == end || next->first == 0) return distance == 0;
  const auto [stride, most] = *next++;
  const int64_t fewest = (distance - reach_of(next, end) + stride - 1) / stride;
  for (int64_t n = std::max<int64_t>(fewest, 0); n <= std::min(most, distance / stride); ++n) {
    --tries;
    if (tries < 0 || can_walk(distance - n * stride, next, end, tries)) return true;
  }
  return false;
}

// Whether two of the view's own elements may share memory. They cannot if each stride is larger
// than the span of all smaller strides.
bool overlaps_itself(const TensorView& view) {
  std::multimap<int64_t, int64_t> extents;
  for (size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] > 1) extents.emplace(view.strides[d], view.shape[d]);
  }
  int64_t reach = 0;
  for (const auto& [stride, extent] : extents) {
    constexpr int64_t kFurthest = int64_t{1} << 56;
    if (stride <= reach || stride > kFurthest / extent) return true;
    reach += stride * (extent - 1);
  }
  return false;
}

std::string describe(const Manifest& slots, const std::vector<TensorView>& views,
                     std::pair<size_t, size_t> pair) {
  const auto [a, b] = pair;
  if (a != b)
    return cat("the slots of ", slots[a].name(), " and ", slots[b].name(), " overlap in memory");
  return cat("the strides ", to_string(views[a].strides), " of ", slots[a].name(),
             " do not keep its elements ", to_string(views[a].shape), " apart");
}

SlotViews::Overlaps overlaps_among(const std::vector<TensorView>& views) {
  SlotViews::Overlaps pairs;
  std::multimap<intptr_t, size_t> by_start;
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].count() == 0) continue;
    if (overlaps_itself(views[i])) pairs.emplace_back(i, i);
    by_start.emplace(first_byte(views[i]), i);
  }
  for (auto one = by_start.begin(); one != by_start.end(); ++one) {
    const intptr_t last = last_byte(views[one->second]);
    for (auto other = std::next(one); other != by_start.end() && other->first <= last; ++other) {
      if (share_memory(views[one->second], views[other->second]))
        pairs.emplace_back(one->second, other->second);
    }
  }
  return pairs;
}

}  // namespace

std::pair<uintptr_t, size_t> span_of(const TensorView& view) {
  return {first_byte(view), last_byte(view) + 1 - first_byte(view)};
}

// The views share a byte if steps of a's strides and then of b's lead from a's first byte to b's
// last byte.
bool share_memory(const TensorView& a, const TensorView& b) {
  if (a.device != b.device || a.count() == 0 || b.count() == 0) return false;
  Steps steps;
  add_steps(steps, a);
  add_steps(steps, b);
  const int64_t distance = last_byte(b) - first_byte(a);
  int tries = 1 << 20;
  return distance >= 0 && can_walk(distance, steps.begin(), steps.end(), tries);
}

const SlotViews::Overlaps& SlotViews::overlaps() const {
  return overlaps_.get([&] { return overlaps_among(*this); });
}

void require_apart(const Manifest& slots, const SlotViews& views, std::string_view advice) {
  const SlotViews::Overlaps& pairs = views.overlaps();
  if (!pairs.empty())
    throw Error(Error::kMismatch, cat(describe(slots, views, pairs.front()), advice));
}

void require_agreement(const Manifest& slots, const SlotViews& views,
                       const std::function<const std::byte*(size_t)>& bytes_of) {
  for (const auto& [first, second] : views.overlaps()) {
    TensorView a = views[first];
    TensorView b = views[second];
    std::vector<std::byte> scratch(std::max(last_byte(a), last_byte(b)) + 1 - first_byte(a));
    b.data = scratch.data() + (first_byte(b) - first_byte(a));
    a.data = scratch.data();
    a.write(0, a.count(), bytes_of(first));
    b.write(0, b.count(), bytes_of(second));
    std::vector<std::byte> left(a.count() * size_of(a.dtype));
    a.read(0, a.count(), left.data());
    if (std::memcmp(left.data(), bytes_of(first), left.size()) == 0) continue;
    throw Error(Error::kMismatch,
                cat(describe(slots, views, {first, second}),
                    ", but their values differ in the trainer. Give each its own in the engine"));
  }
}

}  // namespace weightsync::server_side
