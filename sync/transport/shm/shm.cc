// The shm transport. The engine gets the snapshot's file descriptor and maps it. The frames only
// say where each chunk lies.
#include <map>

#include "sync/transport/framed.h"
#include "sync/transport/mapped_snapshots.h"

namespace weightsync {
namespace {

std::shared_ptr<Memory> map_sealed(const Fd& file, int64_t /*size*/) {
  if (!cannot_shrink(file)) throw Error("the snapshot is not sealed shared memory");
  return Mapping::copy_on_write(file);
}

class ShmReceiver final : public FramedReceiver {
 public:
  explicit ShmReceiver(const Endpoint& engine)
      : FramedReceiver(Listener::local(), engine.key),
        device_(engine.device),
        has_one_snapshot_(!engine.near_senders) {}

  bool maps_snapshot() const override { return !device_.is_gpu(); }
  void release() override {
    for (auto& [socket, mapped_snapshots] : mapped_snapshots_) mapped_snapshots.clear();
  }

 protected:
  void read_handshakes(Deadline /*deadline*/) override {
    for (const Socket& socket : sockets()) mapped_snapshots_.try_emplace(owner_of(socket));
  }

  std::unique_ptr<ChunkReader> begin_shipment(const IncomingShipment& incoming) override {
    MappedSnapshots& known = mapped_snapshots_.at(owner_of(incoming.socket));
    return std::make_unique<MappedChunkReader>(
        known.receive_snapshot(incoming.socket, map_sealed, incoming.deadline), incoming.sink);
  }

 private:
  const Socket* owner_of(const Socket& socket) const {
    return has_one_snapshot_ ? nullptr : &socket;
  }

  Device device_;
  bool has_one_snapshot_;  // for all ranks. In a mixed transport, each rank may have its own.
  std::map<const Socket*, MappedSnapshots> mapped_snapshots_;
};

std::unique_ptr<TransportReceiver> listen_shm(const Endpoint& engine) {
  return std::make_unique<ShmReceiver>(engine);
}

std::unique_ptr<Sender> dial_shm(const Endpoint& rank, const std::string& address,
                                 Deadline deadline) {
  create_memory_file(1);  // fails early if a sandbox forbids memfd
  Socket socket = Socket::dial_local(address, rank.key, deadline);
  require_same_user(socket);
  return std::make_unique<FramedSender>(std::move(socket), kLargestReservation);
}

}  // namespace

Transport shm_transport() {
  return {.name = "shm",
          .placement = Placement::kSharedHost,
          .maps_snapshot = true,
          .crosses_hosts = false,
          .sends_by_kernel = false,
          .listen = listen_shm,
          .dial = dial_shm};
}

}  // namespace weightsync
