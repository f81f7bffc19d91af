#include "sync/transport/nccl/communicator.h"

#include <condition_variable>
#include <optional>
#include <thread>

namespace weightsync {

// The NCCL handle, shared by the owner's thread and the watchdog. `mutex_` guards all members.
// - Open: `close_reason_` is empty. The owner calls NCCL without the lock, with `is_in_use_` set.
// - Closed: `close_reason_` says why, and is never cleared. `use` throws, and the watchdog aborts
//   the handle, exactly once.
class Communicator::SharedState {
 public:
  explicit SharedState(std::function<bool()> is_connected)
      : is_connected_(std::move(is_connected)) {}

  // Runs `call` on the handle, or throws if the link has closed. The watchdog enforces `deadline`
  // until the next call replaces it.
  void use(Deadline deadline, const std::function<void(gpu::Handle&)>& call) {
    std::unique_lock lock(mutex_);
    if (has_ended()) throw Error(close_reason_);
    deadline_ = std::move(deadline);
    gpu::Handle handle = handle_;
    is_in_use_ = true;
    lock.unlock();
    std::exception_ptr failure;
    try {
      call(handle);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    lock.lock();
    handle_ = handle;
    is_in_use_ = false;
    if (!close_reason_.empty()) {
      changed_.notify_all();
      throw Error(close_reason_);
    }
    if (failure) std::rethrow_exception(failure);
  }

  bool is_ready(Deadline deadline) {
    bool ready = false;
    use(deadline, [&](gpu::Handle handle) { ready = gpu::nccl::is_ready(handle); });
    return ready;
  }

  void complete(Deadline deadline) {
    gpu::poll([&] { return is_ready(deadline); }, deadline);
    use(deadline, gpu::nccl::complete);
  }

  void end() {
    const std::lock_guard lock(mutex_);
    close_reason_ = "the connection was closed";
    changed_.notify_all();
  }

  void watch() {
    std::unique_lock lock(mutex_);
    while (!has_ended()) changed_.wait_for(lock, std::chrono::milliseconds(50));
    // NCCL requires that no other thread is inside it during an abort. But a thread that stays
    // inside is blocked behind the kernel that only the abort can end, so this wait is limited.
    const Deadline abort_at = after(5);
    while (is_in_use_ && (handle_ == nullptr || Clock::now() < abort_at))
      changed_.wait_for(lock, std::chrono::milliseconds(50));
    gpu::Handle handle = handle_;
    lock.unlock();
    if (handle != nullptr) gpu::nccl::abort(handle);
  }

 private:
  bool has_ended() {
    if (close_reason_.empty() && !is_connected_()) close_reason_ = "the connection was closed";
    if (close_reason_.empty() && Clock::now() >= deadline_)
      close_reason_ = "timed out waiting for NCCL";
    return !close_reason_.empty();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::function<bool()> is_connected_;
  Deadline deadline_ = Deadline::max();
  std::string close_reason_;
  bool is_in_use_ = false;
  gpu::Handle handle_ = nullptr;
};

Communicator::Communicator(int device, std::function<bool()> is_connected)
    : stream_(device), state_(std::make_shared<SharedState>(std::move(is_connected))) {
  std::promise<void> started;
  std::future<void> start = started.get_future();
  std::packaged_task<void()> watchdog(
      [device, state = state_, started = std::move(started)]() mutable {
        std::optional<gpu::driver::Current> current;
        try {
          current.emplace(device);
          started.set_value();
        } catch (const std::exception&) {
          return started.set_exception(std::current_exception());
        }
        state->watch();
      });
  watchdog_ = watchdog.get_future();
  std::thread(std::move(watchdog)).detach();
  start.get();
}

Communicator::~Communicator() {
  state_->end();
  // An abort waits for its kernels to start, which is never if they are behind a stream that hangs.
  watchdog_.wait_for(std::chrono::seconds(10));
}

void Communicator::join(const gpu::nccl::Id& id, int rank, int size, Deadline deadline) {
  state_->use(deadline, [&](gpu::Handle& handle) {
    handle = gpu::nccl::begin(stream_.device(), id, rank, size);
  });
  state_->complete(deadline);
}

void Communicator::queue(std::span<const Transfer> transfers, Deadline deadline) {
  state_->use(deadline, [&](gpu::Handle handle) {
    gpu::nccl::transfer(stream_.device(), handle, stream_.use(), transfers);
  });
  state_->complete(deadline);
}

void Communicator::await(const gpu::Event& event, Deadline deadline) {
  gpu::poll(
      [&] {
        // Query the event first, because an abort also completes it.
        const bool happened = event.is_complete();
        return state_->is_ready(deadline) && happened;
      },
      deadline);
}

void Communicator::drain(Deadline deadline) {
  await(*stream_.mark(), deadline);
  state_->is_ready(Deadline::max());
  stream_.drain(deadline);
}

}  // namespace weightsync
