#include "sync/tensor/region_map.h"

#include "kernels/cpu/kernels.h"
#include "sync/base/error.h"

namespace weightsync {

bool fits(const Region& region, const Shape& shape) {
  bool fits = region.offsets.size() == shape.size() && region.extents.size() == shape.size();
  const bool is_empty = std::ranges::count(region.extents, 0) > 0;
  for (size_t d = 0; fits && d < shape.size(); ++d) {
    fits = region.offsets[d] >= 0 && region.extents[d] >= 0 &&
           region.extents[d] <= shape[d] - (is_empty ? 0 : region.offsets[d]);
  }
  return fits;
}

std::string to_string(const Region& region) {
  std::string text;
  for (size_t d = 0; d < region.offsets.size(); ++d) {
    const auto end = static_cast<uint64_t>(region.offsets[d]) + region.extents[d];
    text += cat(d == 0 ? "" : ", ", region.offsets[d], ":", static_cast<int64_t>(end));
  }
  return "[" + text + "]";
}

RegionMap::RegionMap(const Shape& shape, const Region& region) : dimensions_(1) {
  if (std::ranges::count(region.extents, 0) > 0) {
    dimensions_.front().extent = 0;
    return;
  }
  for (size_t d = shape.size(); d-- > 0;) {
    Dimension& inner = dimensions_.back();
    if (inner.extent == inner.size || region.extents[d] == 1) {
      inner = {shape[d] * inner.size, region.offsets[d] * inner.size + inner.offset,
               region.extents[d] * inner.extent};
    } else {
      dimensions_.push_back({shape[d], region.offsets[d], region.extents[d]});
    }
  }
}

int64_t RegionMap::before(int64_t index) const {
  int64_t count = 0;
  int64_t volume = 1;  // the region's element count in the dimensions so far
  for (const auto& [size, offset, extent] : dimensions_) {
    if (extent == 0) return 0;
    const int64_t position = index % size - offset;
    count = position < 0 ? 0 : position < extent ? position * volume + count : extent * volume;
    volume *= extent;
    index /= size;
  }
  return index > 0 ? volume : count;
}

std::vector<Stripe> RegionMap::stripes(int64_t first, int64_t count) const {
  const Dimension& inner = dimensions_.front();
  const bool is_spread = dimensions_.size() > 1;
  const int64_t longest = inner.extent * (is_spread ? dimensions_[1].extent : 1);
  const Gaps gaps = is_spread ? Gaps{inner.extent, inner.size - inner.extent} : Gaps{};
  std::vector<Stripe> stripes;
  for (const int64_t end = first + count; first < end; first += stripes.back().count) {
    int64_t index = 0;
    int64_t rest = first;
    int64_t stride = 1;
    for (const auto& [size, offset, extent] : dimensions_) {
      index += (offset + rest % extent) * stride;
      rest /= extent;
      stride *= size;
    }
    stripes.push_back({first, std::min(end - first, longest - first % longest), index, gaps});
  }
  return stripes;
}

DigestSum RegionMap::sum(const std::byte* data, DType dtype, int64_t first, int64_t count) const {
  const int64_t size = size_of(dtype);
  DigestSum sum;
  for (const Stripe& stripe : stripes(first, count)) {
    const std::byte* packed = data + (stripe.first - first) * size;
    stripe.gaps.for_each_run(stripe.first, stripe.count, [&](int64_t done, int64_t at, int64_t n) {
      sum += cpu::digest(packed + done * size, dtype, stripe.index + at, n);
    });
  }
  return sum;
}

}  // namespace weightsync
