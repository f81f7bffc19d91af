#include "server_side/edits.h"

#include <map>

namespace weightsync::server_side {
namespace {

constexpr int64_t kLongestUnchanged = 2 << 20;  // bytes, so that threads can share them out

}  // namespace

EditList::EditList(const Manifest& slots) {
  for (const TensorInfo& slot : slots) room_ += slot.bytes();
}

std::byte* EditList::add(Edit edit, int64_t bytes) {
  std::unique_lock lock(mutex_);
  room_ -= edit.size;
  if (room_ < 0) throw Error("more has arrived than the slots hold");
  Edit& added = edits_.emplace_back(std::move(edit));
  lock.unlock();
  added.bytes.resize(bytes);
  return added.bytes.data();
}

std::byte* EditList::add_delta(const Chunk& chunk, int64_t coded_size) {
  if (coded_size > 0) return add({chunk.slot, chunk.offset, chunk.size, true}, coded_size);
  for (int64_t done = 0; done < chunk.size; done += kLongestUnchanged)
    add({chunk.slot, chunk.offset + done, std::min(kLongestUnchanged, chunk.size - done), true}, 0);
  return nullptr;
}

std::byte* EditList::add_values(const Chunk& chunk) {
  return add({chunk.slot, chunk.offset, chunk.size, false}, chunk.size);
}

void EditList::follow(const std::vector<size_t>& leaders) {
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
