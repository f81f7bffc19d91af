#include "sync/transport/nccl/send_queue.h"

#include <map>

#include "sync/base/interrupt.h"
#include "sync/gpu/memory.h"
#include "sync/transport/nccl/messages.h"

namespace weightsync {

std::shared_ptr<NcclSendQueue> NcclSendQueue::of(int device) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<NcclSendQueue>> queues;
  const std::lock_guard lock(mutex);
  std::shared_ptr<NcclSendQueue> queue = queues[device].lock();
  if (!queue) queues[device] = queue = std::make_shared<NcclSendQueue>(device);
  return queue;
}

NcclSendQueue::Turn::Turn(NcclSendQueue& queue, const std::function<void(bool)>& while_waiting,
                          Deadline deadline)
    : queue_(queue) {
  const Deadline holder_stalled_at = deadline.renewed_by(queue_.progress_);
  std::unique_lock lock(queue_.mutex_);
  queue_.turns_.push_back(this);
  const auto is_first = [&] { return queue_.turns_.front() == this; };
  while (!queue_.changed_.wait_for(lock, std::chrono::milliseconds(100), is_first)) {
    lock.unlock();
    try {
      check_interrupt();
      if (Clock::now() >= deadline) throw Error("timed out behind the sends to another engine");
      while_waiting(Clock::now() < holder_stalled_at);
    } catch (...) {
      leave();
      throw;
    }
    lock.lock();
  }
  note_progress();
}

void NcclSendQueue::Turn::leave() {
  const std::lock_guard lock(queue_.mutex_);
  queue_.turns_.remove(this);
  queue_.changed_.notify_all();
}

std::shared_ptr<Memory> NcclSendQueue::pack_buffer() {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Memory> buffer = pack_buffer_.lock();
  if (!buffer) pack_buffer_ = buffer = gpu::allocate(device_, kMessageBytes);
  return buffer;
}

}  // namespace weightsync
