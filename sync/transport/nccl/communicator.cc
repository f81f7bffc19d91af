#include "sync/transport/nccl/communicator.h"

#include <future>
#include <thread>

#include "sync/gpu/memory.h"

namespace weightsync {

Communicator::~Communicator() {
  if (handle_ == nullptr) return;
  // An abort waits for its kernels to start, which is never if they are behind a stream that hangs.
  std::packaged_task<void()> abort(
      [device = stream_.device(), handle = handle_] { gpu::nccl::abort(device, handle); });
  const std::future<void> aborted = abort.get_future();
  std::thread(std::move(abort)).detach();
  aborted.wait_for(std::chrono::seconds(10));
}

void Communicator::connect(const gpu::nccl::Id& id, int rank, int size, Deadline deadline) {
  handle_ = gpu::nccl::begin(stream_.device(), id, rank, size);
  await([] { return true; }, deadline);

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
  await(*stream_.mark(), deadline);
  stream_.drain(deadline);
}

void Communicator::queue(std::span<const Transfer> transfers, Deadline deadline) {
  gpu::nccl::transfer(stream_.device(), handle_, stream_.use(), transfers);
  await([] { return true; }, deadline);
}

void Communicator::await(const gpu::Event& event, Deadline deadline) {
  await([&] { return event.has_happened(); }, deadline);
}

void Communicator::await(const std::function<bool()>& is_done, Deadline deadline) {
  gpu::poll(
      [&] {
        if (!is_connected_()) throw Error("the connection was closed");
        return gpu::nccl::is_ready(handle_) && is_done();
      },
      deadline);
}

}  // namespace weightsync
