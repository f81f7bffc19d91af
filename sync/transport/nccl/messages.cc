#include "sync/transport/nccl/messages.h"

#include <map>

#include "sync/base/error.h"

namespace weightsync {

std::vector<NcclMessage> messages_of(const std::vector<Chunk>& chunks) {
  constexpr int64_t kLargestSnapshot = int64_t{1} << 40;
  std::map<int64_t, std::vector<Chunk>> cells;
  int64_t bytes_left = kLargestSnapshot * 2;  // tied slots may take the same bytes
  for (const auto& [slot, offset, size, at, gaps] : chunks) {
    if (at < 0 || offset < 0 || size <= 0 || size > kLargestSnapshot - std::max(at, offset) ||
        size > bytes_left || gaps.gap != 0) {
      throw Error("a chunk lies outside its snapshot");
    }
    bytes_left -= size;
    for (int64_t done = 0; done < size;) {
      const int64_t part = std::min(size - done, kMessageBytes - (at + done) % kMessageBytes);
      cells[(at + done) / kMessageBytes].push_back({slot, offset + done, part, at + done});
      done += part;
    }
  }
  std::vector<NcclMessage> messages;
  for (auto& [cell, within] : cells) {
    NcclMessage& message = messages.emplace_back();
    message.at = std::ranges::min(within, {}, &Chunk::at).at / kAlignment * kAlignment;
    message.chunks = std::move(within);
    for (Chunk& chunk : message.chunks) {
      chunk.at -= message.at;
      message.size = std::max(message.size, chunk.at + chunk.size);
    }
  }
  return messages;
}

}  // namespace weightsync
