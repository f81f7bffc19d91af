#include "sync/delivery/delta_split.h"

#include <utility>

#include "kernels/delta.h"

namespace weightsync {
namespace {

// What a delta costs beyond a plain capture, on both sides together. The values are fitted to the
// times on loopback in `./run bench --only delta`.
constexpr double kSecondsPerWord = 0.55e-9;
constexpr double kSecondsPerChange = 20e-9;
constexpr double kBytesPerChange = 1.2;

// Returns how many of the chunk's bytes lie before offset `place` in the snapshot.
int64_t bytes_before(const Chunk& chunk, int64_t place) {
  int64_t bytes = std::max<int64_t>(place - chunk.at, 0);
  if (chunk.is_spread()) {
    const auto [run, gap] = chunk.gaps;
    const int64_t phase = chunk.offset % run;
    const int64_t reach = bytes + phase;
    bytes = reach / (run + gap) * run + std::min(reach % (run + gap), run) - phase;
  }
  return std::min(bytes, chunk.size);
}

// Re-encodes the changes that fall in the part of a span that a chunk covers.
class DeltaSlicer {
 public:
  Coded slice(const CodedChunk& span, const Chunk& chunk) {
    if (!span.coded || chunk.size == span.size) return span.coded;
    if (std::exchange(decoded_, &span) != &span) {
      changes_.clear();
      DeltaReader reader(*span.coded, span.size / 2);
      for (auto group = reader.next(); !group.empty(); group = reader.next())
        changes_.insert(changes_.end(), group.begin(), group.end());
    }
    const auto place_of = [&](const Change& change) { return span.at + int64_t{2} * change.word; };
    DeltaWriter writer;
    const auto end = std::ranges::lower_bound(changes_, chunk.end(), {}, place_of);
    for (auto at = std::ranges::lower_bound(changes_, chunk.at, {}, place_of); at != end; ++at) {
      const int64_t offset = bytes_before(chunk, place_of(*at));
      if (bytes_before(chunk, place_of(*at) + 2) > offset)
        writer.add({static_cast<uint32_t>(offset / 2), at->difference});
    }
    return share_coded(writer.finish());
  }

 private:
  const CodedChunk* decoded_ = nullptr;
  std::vector<Change> changes_;
};

void add(const Chunk& chunk, Coded coded, DeltaSplit& split) {
  if (coded && std::ssize(*coded) >= chunk.size) return split.raw.push_back(chunk);
  if (!coded && !split.deltas.empty()) {
    CodedChunk& last = split.deltas.back();
    if (!last.coded && last.slot == chunk.slot && last.offset + last.size == chunk.offset) {
      last.size += chunk.size;
      return;
    }
  }
  split.deltas.push_back({{chunk.slot, chunk.offset, chunk.size}, std::move(coded)});
}

void split_by_spans(const Chunk& chunk, std::span<const CodedChunk> spans, DeltaSlicer& slicer,
                    DeltaSplit& split) {
  int64_t done = 0;
  for (auto span = std::ranges::upper_bound(spans, chunk.at, {}, &Chunk::end);
       span != spans.end() && span->at < chunk.end(); ++span) {
    const int64_t from = bytes_before(chunk, span->at);
    const int64_t to = bytes_before(chunk, span->end());
    if (from == to) continue;
    if (from > done) split.raw.push_back(chunk.part(done, from - done));
    const Chunk part = chunk.part(from, to - from);
    add(part, slicer.slice(*span, part), split);
    done = to;
  }
  if (done < chunk.size) split.raw.push_back(chunk.part(done, chunk.size - done));
}

}  // namespace

double break_even(double speed) {
  return std::clamp((2 / speed - kSecondsPerWord) / (kSecondsPerChange + kBytesPerChange / speed),
                    0.0, kDensestDelta);
}

int64_t DeltaSplit::bytes() const {
  int64_t bytes = 0;
  for (const Chunk& chunk : raw) bytes += chunk.size;
  for (const CodedChunk& chunk : deltas) bytes += std::ssize(chunk.bytes());
  return bytes;
}

DeltaSplit split_deltas(std::span<const Chunk> chunks, std::span<const CodedChunk> spans,
                        const std::function<SlotContents(size_t slot)>& basis) {
  DeltaSplit split;
  DeltaSlicer slicer;
  for (const Chunk& chunk : chunks) {
    switch (basis(chunk.slot)) {
      case SlotContents::kOther:
        split.raw.push_back(chunk);
        break;
      case SlotContents::kBase:
        split_by_spans(chunk, spans, slicer, split);
        break;
      case SlotContents::kSame:
        add(chunk, nullptr, split);
    }
  }
  return split;
}

}  // namespace weightsync
