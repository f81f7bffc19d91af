// Work on a GPU, in order. The host waits for it only by polling, so every wait has a deadline.
#pragma once

#include <functional>
#include <memory>
#include <set>

#include "sync/base/deadline.h"
#include "sync/gpu/driver.h"

namespace weightsync::gpu {

/// For work of our own that waits for nothing else, such as a copy.
inline Deadline soon() {
  return after(60);
}

/// Returns once `is_done` does, which may also throw. At the deadline it throws.
void poll(const std::function<bool()>& is_done, Deadline deadline);

/// Thread-safe.
class Event {
 public:
  Event(int device, Handle handle) : device_(device), handle_(handle) {}
  ~Event() { driver::destroy_event(device_, handle_); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  Handle handle() const { return handle_; }
  bool has_happened() const { return driver::has_happened(device_, handle_); }
  void wait(Deadline deadline) const;

 private:
  int device_;
  Handle handle_;
};
using Mark = std::shared_ptr<const Event>;

/// One thread at a time may use it.
class Stream {
 public:
  explicit Stream(int device);
  /// Queues behind, and ahead of, the work of the framework that owns `borrowed`.
  Stream(int device, Handle borrowed) : device_(device), handle_(borrowed) {}
  /// Waits a moment for the work queued through this. What it holds outlives that work in any case.
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  int device() const { return device_; }
  /// For queueing work by other means.
  Handle use();

  void wait_for(const Event& event) { driver::wait_for(device_, use(), event.handle()); }
  void copy(std::byte* to, const std::byte* from, int64_t size);
  void zero(std::byte* data, int64_t size) { driver::zero(device_, use(), data, size); }
  void launch(const cuda::Batches& batches);
  void launch(const cuda::StridedCopy& copy) { driver::launch(device_, use(), copy); }
  void launch(const Step& step) { driver::launch(device_, use(), step); }
  void launch(const cuda::DeltaStep& step) { driver::launch(device_, use(), step); }

  /// Keeps memory that queued work uses, until the stream has been drained.
  void hold(std::shared_ptr<const void> memory) { held_.insert(std::move(memory)); }
  /// Happens when all that has been queued through this is done.
  Mark mark();
  void drain(Deadline deadline);

 private:
  int device_;
  Handle handle_;
  bool is_own_ = false;
  bool is_drained_ = true;
  Mark last_;  // if nothing was queued after it
  std::set<std::shared_ptr<const void>> held_;
};

}  // namespace weightsync::gpu
