#include "server_side/memory/h2d_copier.h"

#include "sync/gpu/memory.h"

namespace weightsync::server_side {
namespace {

constexpr size_t kBuffersInFlight = 8;

}  // namespace

void H2DCopier::begin(std::shared_ptr<const void> destinations) {
  const std::lock_guard lock(mutex_);
  borrowed_.clear();  // a failed update may have left some borrowed
  stream_.hold(std::move(destinations));
}

std::byte* H2DCopier::borrow() {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Memory>& mine = borrowed_[std::this_thread::get_id()];
  if (buffers_.size() < kBuffersInFlight) {
    mine = gpu::pinned(stream_.device(), kLargestReservation);
  } else {
    buffers_.front().emptied->wait(gpu::soon());
    mine = std::move(buffers_.front().memory);
    buffers_.pop_front();
  }
  return mine->data();
}

void H2DCopier::upload(std::byte* to, int64_t size) {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Memory> mine = borrowed_.extract(std::this_thread::get_id()).mapped();
  stream_.hold(mine);
  stream_.copy(to, mine->data(), size);
  buffers_.push_back({mine, stream_.mark()});
}

gpu::SharedEvent H2DCopier::copy(const cuda::Batches& batches, const std::shared_ptr<Memory>& from,
                                 const gpu::Event* ready) {
  const std::lock_guard lock(mutex_);
  if (ready != nullptr) stream_.wait_for(*ready);
  stream_.hold(from);
  stream_.launch(batches);
  return stream_.mark();
}

void H2DCopier::settle(Deadline deadline) {
  std::unique_lock lock(mutex_);
  const gpu::SharedEvent queued = stream_.mark();
  lock.unlock();
  queued->wait(deadline);
}

void H2DCopier::end(Deadline deadline) {
  const std::lock_guard lock(mutex_);
  stream_.drain(deadline);
}

}  // namespace weightsync::server_side
