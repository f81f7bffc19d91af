#include "server_side/staging/received_ranges.h"

#include "sync/base/error.h"

namespace weightsync::server_side {

int64_t ReceivedRanges::expected_bytes() const {
  int64_t bytes = 0;
  for (size_t i = 0; i < slots_.size(); ++i) bytes += leaders_[i] == i ? slots_[i].bytes() : 0;
  return bytes;
}

void ReceivedRanges::record(const Chunk& chunk) {
  if (chunk.slot >= slots_.size() || leaders_[chunk.slot] != chunk.slot) {
    throw Error(cat("a chunk came for slot ", chunk.slot, ", which expects none"));
  }
  const TensorInfo& slot = slots_[chunk.slot];
  const int64_t size = size_of(slot.dtype);
  if (chunk.offset < 0 || chunk.size <= 0 || chunk.size > slot.bytes() - chunk.offset ||
      chunk.offset % size != 0 || chunk.size % size != 0) {
    throw Error(cat("a chunk does not fit ", slot.name()));
  }
  const std::lock_guard lock(mutex_);
  if (chunk.offset == covered_[chunk.slot]) {
    covered_[chunk.slot] += chunk.size;
  } else {
    out_of_order_.emplace_back(chunk.slot, chunk.offset, chunk.offset + chunk.size);
  }
}

void ReceivedRanges::require_coverage() {
  const std::lock_guard lock(mutex_);
  const auto require_reached = [&](size_t slot, int64_t begin) {
    const int64_t covered = covered_[slot];
    if (begin < covered)
      throw Error(cat("part of ", slots_[slot].name(), " arrived twice, from byte ", begin));
    if (begin > covered)
      throw Error(
          cat("bytes ", covered, " to ", begin, " of ", slots_[slot].name(), " never arrived"));
  };
  std::ranges::sort(out_of_order_);
  for (const auto& [slot, begin, end] : std::exchange(out_of_order_, {})) {
    require_reached(slot, begin);
    covered_[slot] = end;
  }
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (leaders_[i] == i) require_reached(i, slots_[i].bytes());
  }
}

}  // namespace weightsync::server_side
