#include "sync/transport/nccl/packing.h"

namespace weightsync {

int64_t batch_bytes(int senders) {
  // Batches are large because each takes two launches, and a host that has queued too many launches
  // blocks until the engine receives.
  return kRoundBytes / std::min(senders, 2);
}

Packing packing_of(std::vector<Chunk> chunks, int senders) {
  std::ranges::sort(chunks, {}, &Chunk::at);  // the order of the capture
  Packing packing;
  std::vector<Chunk> numbered;  // `slot` holds the index into `chunks`
  int64_t size = 0;
  for (const Chunk& chunk : chunks) {
    const int64_t at = align_up(size) + chunk.offset % kAlignment;
    packing.chunks.push_back({chunk.slot, chunk.offset, chunk.size, at});
    numbered.push_back({numbered.size(), 0, chunk.size, at});
    size = at + chunk.size;
  }
  int64_t origin = 0;
  for (const NcclMessage& message : messages_of(numbered, senders)) {
    if (packing.batches.empty() || message.at + message.size - origin > batch_bytes(senders)) {
      packing.batches.emplace_back();
      origin = message.at;
    }
    Packing::PackedBatch& batch = packing.batches.back();
    batch.messages.push_back({message.at - origin, message.size});
    for (const Chunk& part : message.chunks) {
      const Chunk source = chunks[part.slot].part(part.offset, part.size);
      batch.copies.emplace_back(source, message.at - origin + part.at);
      batch.end = std::max(batch.end, source.end());
    }
  }
  return packing;
}

}  // namespace weightsync
