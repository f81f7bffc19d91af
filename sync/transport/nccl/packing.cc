#include "sync/transport/nccl/packing.h"

namespace weightsync {

Packing packing_of(const std::vector<Chunk>& chunks) {
  Packing packing;
  std::vector<Chunk> numbered;  // `slot` holds the index into `chunks`
  int64_t size = 0;
  for (const Chunk& chunk : chunks) {
    const int64_t at = align_up(size) + chunk.offset % kAlignment;
    packing.chunks.push_back({chunk.slot, chunk.offset, chunk.size, at});
    numbered.push_back({numbered.size(), 0, chunk.size, at});
    size = at + chunk.size;
  }
  for (const NcclMessage& message : messages_of(numbered)) {
    Packing::PackedMessage& packed = packing.messages.emplace_back();
    packed.size = message.size;
    for (const Chunk& part : message.chunks)
      packed.copies.emplace_back(chunks[part.slot].part(part.offset, part.size), part.at);
  }
  return packing;
}

}  // namespace weightsync
