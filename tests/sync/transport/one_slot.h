// A ChunkSink with a single slot, in host memory.
#pragma once

#include <mutex>

#include "sync/transport/transport.h"
#include "tests/support/gpus.h"

namespace weightsync {

class OneSlot final : public ChunkSink {
 public:
  OneSlot(Device device, int64_t size)
      : memory_(device.is_gpu() ? gpu::pinned(device.index, size) : Mapping::anonymous(size)) {
    if (device.is_gpu()) stream_.emplace(device.index);
  }

  bool adopt(const Chunk& /*chunk*/, const std::shared_ptr<MappedSnapshot>& /*mapped*/) override {
    return false;
  }
  std::byte* reserve(const Chunk& chunk) override {
    if (chunk.slot != 0) throw Error("no such slot");
    return memory_->data() + chunk.offset;
  }
  void mark_written(const Chunk& chunk) override { count += chunk.size; }
  void take_delta(const Chunk& /*chunk*/, int64_t /*coded_size*/, const Read& /*read*/) override {
    throw Error("no delta was sent");
  }
  bool copies_on_gpu() const override { return stream_.has_value(); }
  gpu::SharedEvent copy(std::span<const Chunk> chunks, const std::shared_ptr<Memory>& from,
                        const gpu::Event* ready) override {
    const std::lock_guard lock(mutex_);
    if (ready != nullptr) stream_->wait_for(*ready);
    stream_->hold(from);
    cuda::Batches copies;
    for (const Chunk& chunk : chunks) {
      copies.pack(reserve(chunk), from->data() + chunk.at, chunk.offset, chunk.size, chunk.gaps);
      mark_written(chunk);
    }
    stream_->launch(copies);
    return stream_->mark();
  }
  void settle(Deadline deadline) override {
    const std::lock_guard lock(mutex_);
    if (stream_) stream_->drain(deadline);
  }

  bool holds(const std::vector<std::byte>& bytes) const {
    return std::memcmp(memory_->data(), bytes.data(), bytes.size()) == 0;
  }

  std::atomic<int64_t> count = 0;

 private:
  std::shared_ptr<Memory> memory_;
  std::mutex mutex_;
  std::optional<gpu::Stream> stream_;
};

}  // namespace weightsync
