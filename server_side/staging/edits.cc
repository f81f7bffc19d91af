#include "server_side/staging/edits.h"

#include <map>

namespace weightsync::server_side {
namespace {

// The most bytes in one edit of an unchanged chunk. Long chunks are split so that threads can share
// the hashing.
constexpr int64_t kLongestUnchanged = 2 << 20;

}  // namespace

EditList::EditList(const Manifest& slots) {
  for (const TensorInfo& slot : slots) bytes_left_ += slot.bytes();
}

void EditList::spend(int64_t size) {
  const std::lock_guard lock(mutex_);
  bytes_left_ -= size;
  if (bytes_left_ < 0) throw Error("more has arrived than the slots hold");
}

std::byte* EditList::add(Edit edit) {
  const std::lock_guard lock(mutex_);
  return edits_.emplace_back(std::move(edit)).bytes.data();
}

void EditList::add_delta(const Chunk& chunk, int64_t coded_size, const ChunkSink::Read& read) {
  spend(chunk.size);
  for (int64_t done = 0; coded_size == 0 && done < chunk.size; done += kLongestUnchanged)
    add({chunk.slot, chunk.offset + done, std::min(kLongestUnchanged, chunk.size - done), true});
  if (coded_size == 0) return;
  std::vector<std::byte> coded(coded_size);
  read(coded);
  add({chunk.slot, chunk.offset, chunk.size, true, std::move(coded)});
}

std::byte* EditList::add_values(const Chunk& chunk) {
  spend(chunk.size);
  return add({chunk.slot, chunk.offset, chunk.size, false, std::vector<std::byte>(chunk.size)});
}

std::optional<Edit> EditList::take_one() {
  const std::lock_guard lock(mutex_);
  if (edits_.empty()) return std::nullopt;
  Edit first = std::move(edits_.front());
  edits_.pop_front();
  return first;
}

void EditList::copy_to_followers(const std::vector<size_t>& leaders) {
  std::multimap<size_t, size_t> followers;
  for (size_t slot = 0; slot < leaders.size(); ++slot) {
    if (leaders[slot] != slot) followers.emplace(leaders[slot], slot);
  }
  for (size_t i = 0, count = edits_.size(); i < count; ++i) {
    for (auto [at, end] = followers.equal_range(edits_[i].slot); at != end; ++at)
      edits_.emplace_back(edits_[i]).slot = at->second;
  }
}

Error damaged_delta(const TensorInfo& slot) {
  return Error(cat("a delta of ", slot.name(), " is damaged"));
}

}  // namespace weightsync::server_side
