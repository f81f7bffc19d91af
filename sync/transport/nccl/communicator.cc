#include "sync/transport/nccl/communicator.h"

#include <condition_variable>
#include <optional>
#include <thread>

#include "sync/gpu/memory.h"

namespace weightsync {

// The handle, which the owner and the watchdog take turns with.
class Communicator::Watched {
 public:
  explicit Watched(std::function<bool()> is_connected) : is_connected_(std::move(is_connected)) {}

  // Runs `call` on the handle, unless the link has ended. The deadline holds until the next.
  void use(Deadline deadline, const std::function<void(gpu::Handle&)>& call) {
    std::unique_lock lock(mutex_);
    if (has_ended()) throw Error(ending_);
    deadline_ = deadline;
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
    if (!ending_.empty()) {
      changed_.notify_all();
      throw Error(ending_);
    }
    if (failure) std::rethrow_exception(failure);
  }

  bool is_ready(Deadline deadline) {
    bool ready = false;
    use(deadline, [&](gpu::Handle handle) { ready = gpu::nccl::is_ready(handle); });
    return ready;
  }

  void end() {
    const std::lock_guard lock(mutex_);
    ending_ = "the connection was closed";
    changed_.notify_all();
  }

  void watch() {
    std::unique_lock lock(mutex_);
    while (!has_ended()) changed_.wait_for(lock, std::chrono::milliseconds(50));
    // NCCL wants no other thread inside it. But one that stays there is blocked behind the very
    // kernel that only the abort can end.
    const Deadline patience = after(5);
    while (is_in_use_ && (handle_ == nullptr || Clock::now() < patience))
      changed_.wait_for(lock, std::chrono::milliseconds(50));
    gpu::Handle handle = handle_;
    lock.unlock();
    if (handle != nullptr) gpu::nccl::abort(handle);
  }

 private:
  bool has_ended() {
    if (ending_.empty() && !is_connected_()) ending_ = "the connection was closed";
    if (ending_.empty() && Clock::now() >= deadline_) ending_ = "timed out waiting for NCCL";
    return !ending_.empty();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::function<bool()> is_connected_;
  Deadline deadline_ = Deadline::max();
  std::string ending_;
  bool is_in_use_ = false;
  gpu::Handle handle_ = nullptr;
};

Communicator::Communicator(int device, std::function<bool()> is_connected)
    : stream_(device), watched_(std::make_shared<Watched>(std::move(is_connected))) {
  std::promise<void> started;
  std::future<void> start = started.get_future();
  std::packaged_task<void()> watchdog(
      [device, watched = watched_, started = std::move(started)]() mutable {
        std::optional<gpu::driver::Current> current;
        try {
          current.emplace(device);
          started.set_value();
        } catch (const std::exception&) {
          return started.set_exception(std::current_exception());
        }
        watched->watch();
      });
  watchdog_ = watchdog.get_future();
  std::thread(std::move(watchdog)).detach();
  start.get();
}

Communicator::~Communicator() {
  watched_->end();
  // An abort waits for its kernels to start, which is never if they are behind a stream that hangs.
  watchdog_.wait_for(std::chrono::seconds(10));
}

void Communicator::join(const gpu::nccl::Id& id, int rank, int size, Deadline deadline) {
  watched_->use(deadline, [&](gpu::Handle& handle) {
    handle = gpu::nccl::begin(stream_.device(), id, rank, size);
  });
  gpu::poll([&] { return watched_->is_ready(deadline); }, deadline);
}

void Communicator::connect(const gpu::nccl::Id& id, int rank, int size, Deadline deadline) {
  join(id, rank, size, deadline);
  // NCCL connects a pair, and loads its kernel, at their first transfer. That takes both ends, and
  // a later send may not wait for the engine.
  const std::shared_ptr<Memory> room = gpu::allocate(stream_.device(), size * kAlignment);
  stream_.hold(room);
  stream_.zero(room->data(), room->size());
  std::vector<Transfer> first;
  if (rank != 0) first.push_back({Transfer::kSend, 0, room->data(), kAlignment});
  for (int peer = 1; rank == 0 && peer < size; ++peer)
    first.push_back({Transfer::kReceive, peer, room->data() + peer * kAlignment, kAlignment});
  queue(first, deadline);
  drain(deadline);
}

void Communicator::queue(std::span<const Transfer> transfers, Deadline deadline) {
  watched_->use(deadline, [&](gpu::Handle handle) {
    gpu::nccl::transfer(stream_.device(), handle, stream_.use(), transfers);
  });
  gpu::poll([&] { return watched_->is_ready(deadline); }, deadline);
}

void Communicator::await(const gpu::Event& event, Deadline deadline) {
  gpu::poll(
      [&] {
        const bool happened = event.has_happened();  // first, as an abort makes it happen too
        return watched_->is_ready(deadline) && happened;
      },
      deadline);
}

void Communicator::drain(Deadline deadline) {
  await(*stream_.mark(), deadline);
  watched_->is_ready(Deadline::max());
  stream_.drain(deadline);
}

}  // namespace weightsync
