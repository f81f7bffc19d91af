// Each rank's snapshot stays on its card, and the engine maps it by descriptor. The snapshot is our
// own allocation, so how torch allocates makes no difference, and it outlives a trainer that dies.
#include <thread>

#include "sync/gpu/memory.h"
#include "sync/transport/framed.h"
#include "sync/transport/mapped_snapshots.h"

namespace weightsync {
namespace {

constexpr int64_t kLargestOnCard = 256 << 20;
constexpr int64_t kNoWindow = int64_t{1} << 60;  // nothing is buffered
using CardId = std::array<char, 32>;

CardId card_id(int device) {
  CardId id{};
  gpu::driver::card_id(device).copy(id.data(), id.size());
  return id;
}

class IpcInlet final : public StreamInlet {
 public:
  explicit IpcInlet(const End& engine)
      : StreamInlet(Listener::local(), engine.key, kNoWindow), device_(engine.device.index) {}
  ~IpcInlet() override { abort(); }  // ends the watcher

  // From another card, a commit would copy at the speed of the link, with the engine paused.
  bool lends() const override { return on_one_card_; }
  void release() override {
    for (auto& [socket, loans] : loans_) loans.clear();
  }

 protected:
  void greet(Deadline deadline) override {
    for (Socket& socket : sockets()) {
      on_one_card_ &= socket.receive_value<CardId>(deadline) == card_id(device_);
      gpu::map(device_, 1, socket.receive_descriptor(deadline));
      loans_.try_emplace(&socket);
    }
    // A trainer that starts again needs the memory that the mappings would keep.
    watcher_ = std::jthread([this] {
      sockets().front().await_closing();
      release();
    });
  }

  std::shared_ptr<Loan> borrow(Socket& socket, Deadline deadline) override {
    const auto map = [&](const Fd& file, int64_t size) { return gpu::map(device_, size, file); };
    Loans& loans = loans_.at(&socket);
    std::shared_ptr<Loan> loan = loans.borrow(socket, map, deadline);
    if (!connected()) loans.clear();  // the watcher may have ended already
    return loan;
  }

  void take(Socket& /*socket*/, const std::shared_ptr<Loan>& loan, const Chunk& chunk, Sink& sink,
            Deadline /*deadline*/) override {
    if (!sink.adopt(chunk, loan)) sink.copy({&chunk, 1}, loan->pages, nullptr);
  }

 private:
  int device_;
  bool on_one_card_ = true;
  std::map<const Socket*, Loans> loans_;
  std::jthread watcher_;
};

std::unique_ptr<Inlet> listen_cuda_ipc(const End& engine) {
  require_gpu(engine);
  return std::make_unique<IpcInlet>(engine);
}

std::unique_ptr<Sender> dial_cuda_ipc(const End& rank, const std::string& address,
                                      Deadline deadline) {
  Socket socket = Socket::dial_local(address, rank.key, deadline);
  require_same_user(socket);
  Fd probe;  // which the engine tries to map
  gpu::allocate(rank.device.index, 1, &probe);
  socket.send_value(card_id(rank.device.index), deadline);
  socket.send_descriptor(probe, deadline);
  return std::make_unique<StreamSender>(std::move(socket), kLargestOnCard, true);
}

}  // namespace

Transport cuda_ipc_transport() {
  return {"cuda_ipc", Placement::kCard, true, false, listen_cuda_ipc, dial_cuda_ipc};
}

}  // namespace weightsync
