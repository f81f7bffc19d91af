// Each rank sends its own pieces, and the engine reads them straight into their destination.
#include "sync/transport/stream.h"

namespace weightsync {
namespace {

constexpr int64_t kLargestChunk = 512 << 10;  // still in L2 when it is hashed

class TcpSender final : public StreamSender {
 public:
  using StreamSender::StreamSender;

 protected:
  std::span<const std::byte> payload(const Snapshot& snapshot, const Chunk& chunk) override {
    return {snapshot.memory->data() + chunk.at, static_cast<size_t>(chunk.size)};
  }
};

class TcpInlet final : public StreamInlet {
 public:
  using StreamInlet::StreamInlet;

 protected:
  void take(Socket& socket, const std::shared_ptr<Loan>& /*loan*/, const Chunk& chunk, Sink& sink,
            Deadline deadline) override {
    socket.receive({sink.claim(chunk), static_cast<size_t>(chunk.size)}, deadline);
    sink.landed(chunk);
  }
};

std::unique_ptr<Inlet> listen(const std::string& host, const std::string& key) {
  return std::make_unique<TcpInlet>(Listener::tcp(host), key);
}

std::unique_ptr<Sender> dial(const std::string& host, const std::string& address,
                             const std::string& key, Deadline deadline) {
  return std::make_unique<TcpSender>(Socket::dial_tcp(host, address, key, deadline), kLargestChunk);
}

}  // namespace

Transport tcp_transport() {
  return {"tcp", false, listen, dial};
}

}  // namespace weightsync
