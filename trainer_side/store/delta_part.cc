#include "trainer_side/store/delta_part.h"

#include <cstring>

#include "kernels/delta.h"

namespace weightsync::trainer_side {
namespace {

// The changes of so many blocks are held decoded at once. That takes 10 MB if 1% has changed.
constexpr int64_t kBlocksAtOnce = 512;

}  // namespace

DeltaPartBuilder::DeltaPartBuilder(ShardExchange& exchange, const BlockGrid& grid, int rank,
                                   int ranks)
    : exchange_(exchange), grid_(grid), first_(grid.count() * rank / ranks) {
  const int64_t end = grid.count() * (rank + 1) / ranks;
  blocks_.resize(end - first_);
  for (int64_t begin = first_; begin < end; begin += kBlocksAtOnce)
    add_changes(begin, std::min(begin + kBlocksAtOnce, end));
}

void DeltaPartBuilder::add_changes(int64_t begin, int64_t end) {
  std::vector<TensorByteRange> wanted;
  for (int64_t block = begin; block < end; ++block) {
    const TensorByteRange bytes = grid_.bytes_of(block);
    if (wanted.empty() || wanted.back().tensor != bytes.tensor) {
      wanted.push_back(bytes);
    } else {
      wanted.back().size += bytes.size;
    }
  }
  std::vector<std::vector<Change>> changes(end - begin);
  exchange_.fetch_changes(
      wanted, [&](const TensorByteRange& range, std::span<const std::byte> coded) {
        const int64_t last = grid_.block_at(range.tensor, range.offset + range.size - 1);
        for (int64_t block = grid_.block_at(range.tensor, range.offset);
             coded.empty() && block <= last; ++block) {
          blocks_[block - first_].needs_values = true;
        }
        DeltaReader reader(coded, range.size / 2);
        for (auto group = reader.next(); !group.empty(); group = reader.next()) {
          for (const Change& change : group) {
            const int64_t offset = range.offset + int64_t{2} * change.word;
            changes[grid_.block_at(range.tensor, offset) - begin].push_back(
                {static_cast<uint32_t>(offset % kStoreBlockBytes / 2), change.difference});
          }
        }
        if (reader.is_damaged()) throw Error("its changes cannot be decoded");
      });
  for (int64_t number = begin; number < end; ++number) {
    Block& block = blocks_[number - first_];
    std::vector<Change>& own = changes[number - begin];
    if (block.needs_values) continue;
    if (!std::ranges::is_sorted(own, {}, &Change::word)) std::ranges::sort(own, {}, &Change::word);
    DeltaWriter writer;
    for (const Change& change : own) writer.add(change);
    block.coded = writer.finish();
    block.needs_values = std::ssize(block.coded) >= grid_.bytes_of(number).size;
  }
}

int64_t DeltaPartBuilder::stored_size_of(size_t i) const {
  return blocks_[i].needs_values ? grid_.bytes_of(first_ + static_cast<int64_t>(i)).size
                                 : std::ssize(blocks_[i].coded);
}

DeltaPart DeltaPartBuilder::size() const {
  DeltaPart part{std::ssize(blocks_), std::ssize(blocks_) * kBlockEntryBytes};
  for (size_t i = 0; i < blocks_.size(); ++i) part.bytes += stored_size_of(i);
  return part;
}

std::vector<std::byte> DeltaPartBuilder::finish() {
  std::vector<std::byte> object(size().bytes);
  std::vector<std::span<std::byte>> stored;
  std::vector<TensorByteRange> wanted;
  std::vector<std::byte*> places;
  std::span rest = std::span(object).subspan(blocks_.size() * kBlockEntryBytes);
  for (size_t i = 0; i < blocks_.size(); ++i) {
    rest = rest.subspan(stored.emplace_back(rest.first(stored_size_of(i))).size());
    if (blocks_[i].needs_values) {
      wanted.push_back(grid_.bytes_of(first_ + static_cast<int64_t>(i)));
      places.push_back(stored[i].data());
    } else {
      std::ranges::copy(blocks_[i].coded, stored[i].begin());
    }
  }
  exchange_.fetch_values(wanted, places);
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const BlockEntry entry{static_cast<uint32_t>(stored[i].size()), block_checksum(stored[i])};
    std::memcpy(&object[i * kBlockEntryBytes], &entry, sizeof entry);
  }
  return object;
}

}  // namespace weightsync::trainer_side
