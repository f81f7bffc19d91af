#include "kernels/cpu/changes.h"

#include <bit>
#include <cstring>
#include <memory>

#include "kernels/delta.h"

namespace weightsync::cpu {
namespace {

// A run is captured in parts of this many elements, which are compared while they are in cache.
// Merges use larger parts, because they pack their factors again for each part.
constexpr int64_t kCastPart = 32 << 10;
constexpr int64_t kMergePart = 256 << 10;
// The first part is short, so that little is lost on a run in which everything has changed.
constexpr int64_t kFirstCastPart = 4 << 10;
// Changes come in clusters, such as the embedding rows that a batch has used. So density is
// measured over at least 1 / kLeastJudgedPart of the run.
constexpr int64_t kLeastJudgedPart = 16;

int64_t part_length(const LowRank* update) {
  if (update == nullptr) return kCastPart;
  if (update->columns > kMergePart) return kMergePart;
  return kMergePart / update->columns * update->columns;
}

// Writes the indices of the set bits to `places`, which needs two spare entries. Most masks have at
// most two bits set, and a branch on their number would often be mispredicted.
void list_marked(const uint64_t* marks, int64_t words, uint32_t* places) {
  constexpr uint64_t kLast = uint64_t{1} << 63;
  for (uint32_t first = 0; first < words; first += 64) {
    uint64_t bits = marks[first / 64];
    const auto take = [&] {
      *places = first + std::countr_zero(bits | kLast);
      places += bits != 0 ? 1 : 0;
      bits &= bits - 1;
    };
    take();
    take();
    while (bits != 0) take();
  }
}

}  // namespace

DeltaResult capture_changes(const Run& run, const LowRank* update, const std::byte* before,
                            double densest, const InstructionSet& set) {
  const int64_t size = size_of(run.to);
  const int64_t length = part_length(update);
  const int64_t most_words = std::min(length, run.count) * size / 2;
  const auto values = std::make_unique_for_overwrite<uint16_t[]>(most_words);
  const auto marks = std::make_unique_for_overwrite<uint64_t[]>(most_words / 64 + 1);
  const auto places = std::make_unique_for_overwrite<uint32_t[]>(most_words + 2);
  auto* const now = reinterpret_cast<std::byte*>(values.get());

  TensorStats stat;
  DeltaWriter writer;
  int64_t changes = 0;
  const int64_t end = run.first + run.count;
  for (int64_t at = run.first; at < end;) {
    const int64_t step = at == run.first && update == nullptr ? kFirstCastPart : length;
    const int64_t next = std::min(end, (at / step + 1) * step);
    const int64_t seen = (at - run.first) * size / 2;
    const int64_t words = (next - at) * size / 2;
    const std::byte* old = before + 2 * seen;
    std::byte* out = run.out + 2 * seen;
    Run part = run.part(at, next);
    part.out = now;
    part.stays_in_cache = true;
    stat += capture(part, update, set);
    at = next;

    const int64_t found = set.mark_changes(now, old, words, marks.get());
    changes += found;
    const auto judged =
        static_cast<double>(std::max(seen + words, run.count * size / 2 / kLeastJudgedPart));
    if (static_cast<double>(changes) > densest * judged) {
      std::memcpy(out, now, 2 * words);
      stat += capture(run.part(at, end), update, set);
      return {stat, std::nullopt};
    }
    if (found > 0) list_marked(marks.get(), words, places.get());
    for (int64_t i = 0; i < found; ++i) {
      const uint32_t word = places[i];
      writer.add({static_cast<uint32_t>(seen + word),
                  static_cast<uint16_t>(values[word] - scalar::read<uint16_t>(old, word))});
      if (out == old) std::memcpy(out + size_t{2} * word, &values[word], 2);
    }
    if (out != old) std::memcpy(out, now, 2 * words);
  }
  return {stat, writer.finish()};
}

}  // namespace weightsync::cpu
