#include "server_side/fan_out/chunk_queue.h"

namespace weightsync::server_side {
namespace {

// A connection takes about this much at a time, and leaves the rest to the other connections.
constexpr int64_t kBytesPerTake = 1 << 20;

}  // namespace

void ChunkQueue::push(const Chunk& chunk) {
  const std::lock_guard lock(mutex_);
  raw_.push_back(chunk);
  changed_.notify_one();
}

void ChunkQueue::push(CodedChunk chunk) {
  const std::lock_guard lock(mutex_);
  coded_.push_back(std::move(chunk));
  changed_.notify_one();
}

void ChunkQueue::close(bool is_whole) {
  const std::scoped_lock lock(mutex_, sink_mutex_);
  is_closed_ = true;
  unsettled_ = nullptr;
  if (!is_whole) {
    raw_.clear();
    coded_.clear();
  }
  changed_.notify_all();
}

bool ChunkQueue::take(Shipment& to, const std::function<void()>& before_waiting) {
  const auto is_ready = [&] { return is_closed_ || !raw_.empty() || !coded_.empty(); };
  std::unique_lock lock(mutex_);
  if (!is_ready()) {
    lock.unlock();
    before_waiting();
    lock.lock();
    changed_.wait(lock, is_ready);
  }
  int64_t bytes = 0;
  for (; bytes < kBytesPerTake && !coded_.empty(); coded_.pop_front())
    bytes += std::ssize(to.coded_chunks.emplace_back(std::move(coded_.front())).bytes());
  for (; bytes < kBytesPerTake && !raw_.empty(); raw_.pop_front())
    bytes += to.chunks.emplace_back(raw_.front()).size;
  lock.unlock();
  if (to.chunks.empty()) return !to.coded_chunks.empty();
  const std::shared_lock sink_lock(sink_mutex_);
  if (unsettled_ != nullptr) unsettled_->settle(gpu::soon());
  return true;
}

}  // namespace weightsync::server_side
