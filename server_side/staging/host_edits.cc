#include "server_side/staging/host_edits.h"

#include <cstring>

#include "kernels/cpu/parallel.h"
#include "kernels/delta.h"

namespace weightsync::server_side {
namespace {

constexpr int64_t kBlockBytes = 16 << 10;  // small enough to stay in cache

void add_to(std::byte* word, uint16_t difference, bool is_reversed) {
  uint16_t value = 0;
  std::memcpy(&value, word, 2);
  value = is_reversed ? value - difference : value + difference;
  std::memcpy(word, &value, 2);
}

// Goes through a delta's changes, a block of words at a time.
class Cursor {
 public:
  Cursor(const Edit& edit, bool is_reversed)
      : reader_(edit.bytes, edit.size / 2), group_(reader_.next()), is_reversed_(is_reversed) {}

  bool has_change_before(int64_t word) const { return !group_.empty() && group_[0].word < word; }
  /// Applies the changes to `block`, which holds the words [first, end).
  void apply(std::byte* block, int64_t first, int64_t end) {
    while (has_change_before(end)) {
      size_t done = 0;
      for (; done < group_.size() && group_[done].word < end; ++done)
        add_to(block + 2 * (group_[done].word - first), group_[done].difference, is_reversed_);
      group_ = done < group_.size() ? group_.subspan(done) : reader_.next();
    }
  }
  bool is_damaged() const { return reader_.is_damaged(); }

 private:
  DeltaReader reader_;
  std::span<const Change> group_;
  bool is_reversed_;
};

// Returns the digest sum of `base` with the delta applied. Also writes the result to `to`, the
// slot's destination, unless that is null.
DigestSum preview_delta(const Edit& edit, Cursor& cursor, const TensorView& base,
                        const RegionMap& region_map, std::byte* to) {
  const int64_t size = size_of(base.dtype);
  const bool is_packed = base.is_contiguous();
  alignas(kAlignment) std::array<std::byte, kBlockBytes> scratch;  // NOLINT(*-member-init)
  DigestSum sum;
  for (int64_t done = 0, length = 0; done < edit.size; done += length) {
    const int64_t offset = edit.offset + done;
    length = std::min(edit.size - done, kBlockBytes - offset % kBlockBytes);
    const int64_t end = (done + length) / 2;
    std::byte* block = to != nullptr ? to + offset : scratch.data();
    if (!is_packed) {
      base.read(offset / size, length / size, block);
    } else if (to == nullptr && !cursor.has_change_before(end)) {
      block = base.data + offset;
    } else if (to != base.data) {
      std::memcpy(block, base.data + offset, length);
    }
    cursor.apply(block, done / 2, end);
    sum += region_map.sum(block, base.dtype, offset / size, length / size);
  }
  return sum;
}

// Each change causes a cache miss, which overlaps with decoding the next group.
void apply_to_packed(const Edit& edit, std::byte* words, bool is_reversed) {
  DeltaReader reader(edit.bytes, edit.size / 2);
  for (auto group = reader.next(); !group.empty(); group = reader.next()) {
    for (const Change& change : group)
      add_to(words + size_t{2} * change.word, change.difference, is_reversed);
  }
}

void apply_to_strided(const Edit& edit, const TensorView& view, bool is_reversed) {
  const int64_t size = size_of(view.dtype);
  DeltaReader reader(edit.bytes, edit.size / 2);
  std::array<std::byte, sizeof(uint64_t)> element{};
  for (auto group = reader.next(); !group.empty(); group = reader.next()) {
    for (const Change& change : group) {
      const int64_t offset = edit.offset + int64_t{2} * change.word;
      view.read(offset / size, 1, element.data());
      add_to(element.data() + offset % size, change.difference, is_reversed);
      view.write(offset / size, 1, element.data());
    }
  }
}

void exchange_values(Edit& edit, const TensorView& view) {
  const int64_t size = size_of(view.dtype);
  std::array<std::byte, kBlockBytes> old;  // NOLINT(*-member-init)
  for (int64_t done = 0; done < edit.size; done += kBlockBytes) {
    const int64_t length = std::min(kBlockBytes, edit.size - done);
    view.read((edit.offset + done) / size, length / size, old.data());
    view.write((edit.offset + done) / size, length / size, edit.bytes.data() + done);
    std::memcpy(edit.bytes.data() + done, old.data(), length);
  }
}

}  // namespace

DigestSum HostEdits::rebuild(const Edit& edit, const std::vector<TensorView>& base,
                             const std::vector<TensorView>& destinations) const {
  const TensorInfo& slot = slots_[edit.slot];
  const RegionMap& region_map = region_maps_[edit.slot];
  const int64_t size = size_of(slot.dtype);
  std::byte* to = destinations.empty() ? nullptr : destinations[edit.slot].data;
  if (!edit.is_delta) {
    if (to != nullptr) std::memcpy(to + edit.offset, edit.bytes.data(), edit.size);
    return region_map.sum(edit.bytes.data(), slot.dtype, edit.offset / size, edit.size / size);
  }
  if (size < 2 && !edit.bytes.empty()) throw damaged_delta(slot);
  Cursor cursor(edit, is_reversed_);
  const DigestSum sum = preview_delta(edit, cursor, base[edit.slot], region_map, to);
  if (cursor.is_damaged()) throw damaged_delta(slot);
  return sum;
}

std::vector<DigestSum> HostEdits::rebuild(const std::vector<TensorView>& base,
                                          const std::vector<TensorView>& destinations) const {
  std::vector<DigestSum> parts(edits_.size());
  cpu::parallel_for(cpu::thread_share(), std::ssize(edits_),
                    [&](int64_t i) { parts[i] = rebuild(edits_[i], base, destinations); });
  std::vector<DigestSum> sums(slots_.size());
  for (size_t i = 0; i < parts.size(); ++i) sums[edits_[i].slot] += parts[i];
  return sums;
}

void HostEdits::apply(const std::vector<TensorView>& views) {
  cpu::parallel_for(cpu::thread_share(), std::ssize(edits_), [&](int64_t i) {
    Edit& edit = edits_[i];
    const TensorView& view = views[edit.slot];
    if (!edit.is_delta) return exchange_values(edit, view);
    if (view.is_contiguous()) return apply_to_packed(edit, view.data + edit.offset, is_reversed_);
    apply_to_strided(edit, view, is_reversed_);
  });
  is_reversed_ = !is_reversed_;
}

}  // namespace weightsync::server_side
