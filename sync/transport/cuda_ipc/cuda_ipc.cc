// The cuda_ipc transport. Each rank's snapshot stays on its GPU, and the engine maps it through a
// file descriptor. The snapshot is our own allocation, so torch's allocator makes no difference,
// and the memory outlives a trainer that dies.
#include <thread>

#include "sync/gpu/memory.h"
#include "sync/transport/framed.h"
#include "sync/transport/mapped_snapshots.h"

namespace weightsync {
namespace {

constexpr int64_t kLargestOnGpu = 256 << 20;
using GpuUuid = std::array<char, 32>;

GpuUuid gpu_uuid(int device) {
  GpuUuid id{};
  gpu::driver::gpu_uuid(device).copy(id.data(), id.size());
  return id;
}

// A watcher thread unmaps all snapshots once the first sender's socket closes.
class IpcReceiver final : public FramedReceiver {
 public:
  explicit IpcReceiver(const Endpoint& engine)
      : FramedReceiver(Listener::local(), engine.key, kNoWindow), device_(engine.device.index) {}
  ~IpcReceiver() override { abort(); }  // ends the watcher

  // If the snapshot were on another GPU, a commit would copy it at the interconnect's speed while
  // the engine is paused.
  bool maps_snapshot() const override { return on_one_gpu_; }
  void release() override {
    for (auto& [socket, mapped_snapshots] : mapped_snapshots_) mapped_snapshots.clear();
  }

 protected:
  void read_handshakes(Deadline deadline) override {
    for (Socket& socket : sockets()) {
      on_one_gpu_ &= socket.receive_value<GpuUuid>(deadline) == gpu_uuid(device_);
      gpu::map(device_, 1, socket.receive_descriptor(deadline));
      mapped_snapshots_.try_emplace(&socket);
    }
    // A restarted trainer needs the GPU memory that these mappings would keep allocated.
    watcher_ = std::jthread([this] {
      sockets().front().await_closing();
      release();
    });
  }

  std::unique_ptr<ChunkReader> begin_shipment(const IncomingShipment& incoming) override {
    const auto map = [&](const Fd& file, int64_t size) { return gpu::map(device_, size, file); };
    MappedSnapshots& mapped_snapshots = mapped_snapshots_.at(&incoming.socket);
    std::shared_ptr<MappedSnapshot> mapped =
        mapped_snapshots.receive_snapshot(incoming.socket, map, incoming.deadline);
    if (!connected()) mapped_snapshots.clear();  // the watcher may have ended already
    return std::make_unique<MappedChunkReader>(std::move(mapped), incoming.sink);
  }

 private:
  int device_;
  bool on_one_gpu_ = true;
  std::map<const Socket*, MappedSnapshots> mapped_snapshots_;
  std::jthread watcher_;
};

std::unique_ptr<TransportReceiver> listen_cuda_ipc(const Endpoint& engine) {
  require_gpu(engine);
  return std::make_unique<IpcReceiver>(engine);
}

std::unique_ptr<Sender> dial_cuda_ipc(const Endpoint& rank, const std::string& address,
                                      Deadline deadline) {
  Socket socket = Socket::dial_local(address, rank.key, deadline);
  require_same_user(socket);
  Fd probe;  // the engine maps this small allocation to test that IPC works
  gpu::allocate(rank.device.index, 1, &probe);
  socket.send_value(gpu_uuid(rank.device.index), deadline);
  socket.send_descriptor(probe, deadline);
  return std::make_unique<FramedSender>(std::move(socket), kLargestOnGpu);
}

}  // namespace

Transport cuda_ipc_transport() {
  return {.name = "cuda_ipc",
          .placement = Placement::kGpu,
          .maps_snapshot = true,
          .crosses_hosts = false,
          .sends_by_kernel = false,
          .listen = listen_cuda_ipc,
          .dial = dial_cuda_ipc};
}

}  // namespace weightsync
