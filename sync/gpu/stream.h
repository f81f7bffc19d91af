// CUDA streams and events. The host waits for the GPU only by polling, so every wait has a
// deadline.
#pragma once

#include <functional>
#include <memory>
#include <set>

#include "sync/base/deadline.h"
#include "sync/gpu/driver.h"

namespace weightsync::gpu {

/// Returns the deadline for GPU work of our own that depends on nothing else, such as a copy.
inline Deadline soon() {
  return after(60);
}

/// Calls `is_done`, which may throw, until it returns true. Throws at the deadline.
void poll(const std::function<bool()>& is_done, Deadline deadline,
          std::string_view what = "the GPU");

/// Owns a recorded CUDA event. Thread-safe.
class Event {
 public:
  Event(int device, Handle handle) : device_(device), handle_(handle) {}
  ~Event() { driver::destroy_event(device_, handle_); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  Handle handle() const { return handle_; }
  bool is_complete() const { return driver::is_complete(device_, handle_); }
  void wait(Deadline deadline) const;

 private:
  int device_;
  Handle handle_;
};
using SharedEvent = std::shared_ptr<const Event>;

/// A CUDA stream that keeps alive the memory that its queued work uses. Only one thread at a time
/// may use it.
class Stream {
 public:
  explicit Stream(int device);
  /// Wraps a stream that a framework owns, so that our work is ordered with the framework's work.
  Stream(int device, Handle borrowed) : device_(device), handle_(borrowed) {}
  /// Waits briefly for the work queued through this object. Memory passed to `hold` outlives that
  /// work even if the wait times out.
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  int device() const { return device_; }
  /// Returns the raw stream, for a caller that queues work on it directly.
  Handle use();

  void wait_for(const Event& event) { driver::wait_for(device_, use(), event.handle()); }
  void copy(std::byte* to, const std::byte* from, int64_t size);
  void zero(std::byte* data, int64_t size) { driver::zero(device_, use(), data, size); }
  void launch(const cuda::Batches& batches);
  void launch(const cuda::StridedCopy& copy) { driver::launch(device_, use(), copy); }
  void launch(const Step& step) { driver::launch(device_, use(), step); }
  void launch(const cuda::DeltaStep& step) { driver::launch(device_, use(), step); }

  /// Keeps memory that queued work uses alive until the stream has been drained.
  void hold(std::shared_ptr<const void> memory) { held_.insert(std::move(memory)); }
  /// Returns an event that completes when all work queued through this object is done.
  SharedEvent mark();
  void drain(Deadline deadline);

 private:
  int device_;
  Handle handle_;
  bool is_own_ = false;
  bool is_drained_ = true;
  SharedEvent last_;  // the last recorded event; null if work was queued after it
  std::set<std::shared_ptr<const void>> held_;
};

}  // namespace weightsync::gpu
