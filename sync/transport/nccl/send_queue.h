// Puts all of a process's NCCL sends on one GPU in one order, whichever engines they go to.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "sync/gpu/stream.h"

namespace weightsync {

/// Kernels of different communicators can deadlock if they run on a GPU at the same time. So a
/// sender launches only while it holds the GPU's turn, and gives the turn up only once its kernels
/// have ended. Turns are given in the order in which they were asked for. Thread-safe.
class NcclSendQueue {
 public:
  /// Returns the GPU's queue, which lasts for as long as anything holds it.
  static std::shared_ptr<NcclSendQueue> of(int device);
  explicit NcclSendQueue(int device) : device_(device) {}

  class Turn {
   public:
    /// Waits for the turn, and meanwhile calls `while_waiting` several times a second, which may
    /// throw. `is_progress` is true until the holder of the turn has stalled for as long as
    /// `deadline` allows. So two stalled engines cannot keep each other from timing out.
    Turn(NcclSendQueue& queue, const std::function<void(bool is_progress)>& while_waiting,
         Deadline deadline);
    ~Turn() { leave(); }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    void note_progress() { queue_.progress_->note(); }

   private:
    void leave();

    NcclSendQueue& queue_;
  };

  /// Returns the buffer in which the holder of the turn packs a message. All engines share it.
  std::shared_ptr<Memory> pack_buffer();

 private:
  const int device_;
  const std::shared_ptr<LastProgress> progress_ = std::make_shared<LastProgress>();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<const Turn*> turns_;  // the first is the holder
  std::weak_ptr<Memory> pack_buffer_;
};

}  // namespace weightsync
