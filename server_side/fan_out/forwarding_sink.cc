#include "server_side/fan_out/forwarding_sink.h"

namespace weightsync::server_side {

ForwardingSink::ForwardingSink(Staging& staging, PeerSender* downstream, uint64_t sequence,
                               Deadline deadline, LastProgress* peer_progress)
    : staging_(staging), peer_progress_(peer_progress) {
  if (downstream == nullptr) return;
  WeightBuffer* buffer = staging.buffer();
  if (buffer != nullptr && !buffer->snapshot) {
    buffer->snapshot =
        std::make_shared<Snapshot>(Snapshot{.memory = buffer->memory, .is_staging_buffer = true});
  }
  queue_ = std::make_shared<ChunkQueue>(staging.copies_on_gpu() ? &staging : nullptr);
  downstream->send({.sequence = sequence,
                    .snapshot = buffer != nullptr ? buffer->snapshot : nullptr,
                    .more = std::bind_front(&ChunkQueue::take, queue_)},
                   deadline);
}

ForwardingSink::~ForwardingSink() {
  if (queue_) queue_->close(is_whole());
}

void ForwardingSink::count(const Chunk& chunk) {
  bytes_ += chunk.size;
  if (is_from_peer()) peer_progress_->note();
}

void ForwardingSink::note_landed(const Chunk& chunk) {
  count(chunk);
  if (!queue_) return;
  Chunk landed{chunk.slot, chunk.offset, chunk.size};
  if (const WeightBuffer* buffer = staging_.buffer()) {
    landed.at = buffer->offsets[chunk.slot] + chunk.offset;
    return queue_->push(landed);
  }
  std::unique_lock lock(mutex_);
  const std::byte* values = reserved_.extract({chunk.slot, chunk.offset}).mapped();
  lock.unlock();
  queue_->push(CodedChunk{landed, share_coded({values, values + chunk.size})});
}

std::byte* ForwardingSink::reserve(const Chunk& chunk) {
  std::byte* place = staging_.reserve(chunk);
  if (!queue_ || staging_.buffer() != nullptr) return place;
  const std::lock_guard lock(mutex_);
  if (!reserved_.try_emplace({chunk.slot, chunk.offset}, place).second)
    throw Error("a chunk arrived twice");
  return place;
}

void ForwardingSink::mark_written(const Chunk& chunk) {
  staging_.mark_written(chunk);
  note_landed(chunk);
}

void ForwardingSink::take_delta(const Chunk& chunk, int64_t coded_size, const Read& read) {
  std::vector<std::byte> copied;
  staging_.take_delta(chunk, coded_size, [&](std::span<std::byte> coded) {
    read(coded);
    if (queue_) copied.insert(copied.end(), coded.begin(), coded.end());
  });
  count(chunk);
  if (queue_) queue_->push(CodedChunk{chunk, share_coded(std::move(copied))});
}

gpu::SharedEvent ForwardingSink::copy(std::span<const Chunk> chunks,
                                      const std::shared_ptr<Memory>& from,
                                      const gpu::Event* ready) {
  gpu::SharedEvent copied = staging_.copy(chunks, from, ready);
  for (const Chunk& chunk : chunks) note_landed(chunk);
  return copied;
}

}  // namespace weightsync::server_side
