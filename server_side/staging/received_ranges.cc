#include "server_side/staging/received_ranges.h"

#include "sync/base/error.h"

namespace weightsync::server_side {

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
  ranges_[chunk.slot].emplace_back(chunk.offset, chunk.offset + chunk.size);
}

void ReceivedRanges::require_coverage() {
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (leaders_[i] != i) continue;
    std::ranges::sort(ranges_[i]);
    ranges_[i].emplace_back(slots_[i].bytes(), slots_[i].bytes());
    int64_t covered = 0;
    for (const auto& [begin, end] : ranges_[i]) {
      if (begin < covered)
        throw Error(cat("part of ", slots_[i].name(), " arrived twice, from byte ", begin));
      if (begin > covered)
        throw Error(
            cat("bytes ", covered, " to ", begin, " of ", slots_[i].name(), " never arrived"));
      covered = end;
    }
  }
}

}  // namespace weightsync::server_side
