#include "sync/store/delta_blocks.h"

#include <cstring>

#include "kernels/delta.h"

namespace weightsync {

DeltaBlocks::DeltaBlocks(ObjectStorage& objects, const BlockGrid& grid,
                         std::span<const StoredDelta> deltas, std::span<const int64_t> blocks)
    : grid_(grid), blocks_(blocks), stored_(deltas.size()) {
  struct PartToRead {
    size_t delta = 0;
    size_t part = 0;
    int64_t first = 0;  // block
  };
  std::vector<PartToRead> parts;
  for (size_t i = 0; i < deltas.size(); ++i) {
    stored_[i].resize(blocks.size());
    int64_t first = 0;
    for (size_t part = 0; part < deltas[i].parts.size(); ++part)
      parts.push_back({i, part, std::exchange(first, first + deltas[i].parts[part].blocks)});
    if (first != grid.count())
      throw Error(Error::kStore, cat("the delta ", deltas[i].key, " does not fit its anchor"));
  }
  in_parallel_requests(parts.size(), [&](size_t i) {
    const auto [delta, part, first] = parts[i];
    read_part(objects, deltas[delta].path_of(part), first, deltas[delta].parts[part],
              stored_[delta]);
  });
}

std::span<const std::byte> DeltaBlocks::keep(ObjectStorage& objects, const std::string& path,
                                             int64_t offset, int64_t size) {
  std::vector<std::byte> bytes(size);
  objects.read(path, offset, bytes);
  const std::lock_guard lock(mutex_);
  return buffers_.emplace_back(std::move(bytes));
}

void DeltaBlocks::read_part(ObjectStorage& objects, const std::string& path, int64_t first,
                            const DeltaPart& part, std::vector<std::span<const std::byte>>& found) {
  const size_t begin = std::ranges::lower_bound(blocks_, first) - blocks_.begin();
  const size_t end = std::ranges::lower_bound(blocks_, first + part.blocks) - blocks_.begin();
  if (begin == end) return;
  const auto require = [&](bool holds) {
    if (!holds) throw Error(Error::kStore, cat(objects.shown(), "/", path, " is damaged"));
  };
  const int64_t index_bytes = part.blocks * kBlockEntryBytes;
  int64_t largest = index_bytes;
  for (int64_t i = 0; i < part.blocks; ++i) largest += grid_.bytes_of(first + i).size;
  require(part.bytes >= index_bytes && part.bytes <= largest);

  const bool reads_all =
      std::cmp_equal(end - begin, part.blocks) || part.bytes - index_bytes <= kLargestSkippedGap;
  std::span<const std::byte> held = keep(objects, path, 0, reads_all ? part.bytes : index_bytes);
  int64_t held_from = 0;
  std::vector<BlockEntry> entries(part.blocks);
  std::memcpy(entries.data(), held.data(), index_bytes);
  std::vector<int64_t> offsets{index_bytes};
  for (int64_t i = 0; i < part.blocks; ++i) {
    require(entries[i].size <= grid_.bytes_of(first + i).size);
    offsets.push_back(offsets.back() + entries[i].size);
  }
  require(offsets.back() == part.bytes);

  const auto start_of = [&](size_t i) { return offsets[blocks_[i] - first]; };
  const auto end_of = [&](size_t i) { return offsets[blocks_[i] - first + 1]; };
  for (size_t i = begin; i < end; ++i) {
    const BlockEntry& entry = entries[blocks_[i] - first];
    if (entry.size > 0 && end_of(i) > held_from + std::ssize(held)) {
      size_t last = i;
      while (last + 1 < end && start_of(last + 1) - end_of(last) <= kLargestSkippedGap) ++last;
      held_from = start_of(i);
      held = keep(objects, path, held_from, end_of(last) - held_from);
    }
    if (entry.size > 0) found[i] = held.subspan(start_of(i) - held_from, entry.size);
    require(block_checksum(found[i]) == entry.checksum);
  }
}

std::optional<std::span<const std::byte>> DeltaBlocks::only_changes_of(size_t i) const {
  std::span<const std::byte> only;
  for (const auto& delta : stored_) {
    if (delta[i].empty()) continue;
    if (!only.empty() || std::ssize(delta[i]) == grid_.bytes_of(blocks_[i]).size)
      return std::nullopt;
    only = delta[i];
  }
  return only;
}

bool DeltaBlocks::apply(size_t i, int64_t offset, std::span<std::byte> bytes) const {
  const int64_t size = grid_.bytes_of(blocks_[i]).size;
  bool is_replaced = false;
  for (const auto& delta : stored_) {
    if (std::ssize(delta[i]) == size) {
      std::memcpy(bytes.data(), delta[i].data() + offset, bytes.size());
      is_replaced = true;
      continue;
    }
    DeltaReader reader(delta[i], size / 2);
    for (auto group = reader.next(); !group.empty(); group = reader.next()) {
      for (const Change& change : group) {
        const int64_t at = int64_t{2} * change.word - offset;
        if (at < 0 || at + 2 > std::ssize(bytes)) continue;
        uint16_t word = 0;
        std::memcpy(&word, &bytes[at], sizeof word);
        word += change.difference;
        std::memcpy(&bytes[at], &word, sizeof word);
      }
    }
    if (reader.is_damaged()) throw Error(Error::kStore, "a delta's changes cannot be decoded");
  }
  return is_replaced;
}

}  // namespace weightsync
