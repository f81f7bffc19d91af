#include "sync/transport/rdma/read_plan.h"

#include "sync/base/memory.h"

namespace weightsync {
namespace {

// Whether a range from `from` on can be appended to `last`, together with the gap between them.
bool can_join(const ReadRange& last, int64_t from) {
  const int64_t gap = from - (last.from + last.size);
  return gap >= 0 && gap <= kLargestGapToRead && (last.to - last.from) % kAlignment == 0;
}

// Returns how many bytes of the chunk lie in its first run and in the `runs` runs after that.
int64_t bytes_in_runs(const Chunk& chunk, int64_t runs) {
  const int64_t first = chunk.gaps.unbroken(chunk.offset, chunk.size);
  return std::min(chunk.size, first + runs * chunk.gaps.run);
}

}  // namespace

int64_t ReadPlan::add(const Chunk& chunk) {
  const auto [run, gap] = chunk.gaps;
  const bool reads_gaps = gap <= kLargestGapToRead;
  const bool joins = reads_gaps && !ranges.empty() && can_join(ranges.back(), chunk.at);
  const ReadRange last = ranges.empty() ? ReadRange() : ranges.back();
  const int64_t to = joins ? last.to + (chunk.at - last.from)
                           : align_up(last.to + last.size) + chunk.at % kAlignment;
  const int64_t room = kReadBytes - to - chunk.gaps.unbroken(chunk.offset, chunk.size);
  const auto free_ranges = static_cast<int64_t>(kMostReadRanges - ranges.size());
  if (room < 0 || (!joins && free_ranges == 0)) return 0;

  int64_t size = chunk.size;
  if (chunk.is_spread() && (reads_gaps ? chunk.end() - chunk.at : size) > kReadBytes - to)
    size = bytes_in_runs(chunk, room / (reads_gaps ? run + gap : run));
  if (reads_gaps) {
    const int64_t extent = chunk.part(0, size).end() - chunk.at;
    if (!joins) ranges.push_back({chunk.at, to});
    ranges.back().size = to + extent - ranges.back().to;
  } else {
    if (size / run >= free_ranges - 1) size = std::min(size, bytes_in_runs(chunk, free_ranges - 1));
    chunk.gaps.for_each_run(chunk.offset, size, [&](int64_t done, int64_t at, int64_t length) {
      ranges.push_back({chunk.at + at, to + done, length});
    });
  }
  chunks.push_back({chunk.slot, chunk.offset, size, to, reads_gaps ? chunk.gaps : Gaps()});
  return size;
}

}  // namespace weightsync
