#include "sync/gpu/stream.h"

#include <thread>

#include "sync/base/interrupt.h"

namespace weightsync::gpu {
namespace {

// Frees `memory` on a background thread once `mark` has completed. Freeing memory that a kernel
// still uses would break all of the process's GPU work, so the memory is leaked unless the event is
// seen to complete.
void release_later(const SharedEvent& mark, std::set<std::shared_ptr<const void>> memory) noexcept {
  try {
    auto* kept = new auto(std::move(memory));
    if (!mark) return;
    std::thread([mark, kept] {
      try {
        mark->wait(after(3600));
        delete kept;
      } catch (const std::exception&) {
        return;
      }
    }).detach();
  } catch (const std::exception&) {
    return;
  }
}

}  // namespace

void poll(const std::function<bool()>& is_done, Deadline deadline, std::string_view what) {
  const Clock::time_point start = Clock::now();
  for (Deadline check_at = next_check(); !is_done();) {
    const Clock::time_point now = Clock::now();
    if (now >= check_at) {
      check_interrupt();
      check_at = next_check();
    }
    if (now >= deadline) throw Error(cat("timed out waiting for ", what));
    // The interval grows with the wait, so polling adds at most 1% to it.
    std::this_thread::sleep_for(std::clamp<Clock::duration>(
        (now - start) / 100, std::chrono::microseconds(5), std::chrono::milliseconds(1)));
  }
}

void Event::wait(Deadline deadline) const {
  poll([this] { return is_complete(); }, deadline);
}

Stream::Stream(int device)
    : device_(device), handle_(driver::create_stream(device)), is_own_(true) {}

Stream::~Stream() {
  try {
    drain(after(0.5));
  } catch (const std::exception&) {
    release_later(last_, std::move(held_));
  }
  if (is_own_) driver::destroy_stream(device_, handle_);
}

Handle Stream::use() {
  last_.reset();
  is_drained_ = false;
  return handle_;
}

void Stream::copy(std::byte* to, const std::byte* from, int64_t size) {
  if (size > 0) driver::copy(device_, use(), to, from, size);
}

void Stream::launch(const cuda::Batches& batches) {
  for (const cuda::Batch& batch : batches.all()) driver::launch(device_, use(), batch);
}

SharedEvent Stream::mark() {
  if (!last_) last_ = std::make_shared<Event>(device_, driver::record(device_, handle_));
  return last_;
}

void Stream::drain(Deadline deadline) {
  if (!is_drained_) mark()->wait(deadline);
  is_drained_ = true;
  held_.clear();
}

}  // namespace weightsync::gpu
