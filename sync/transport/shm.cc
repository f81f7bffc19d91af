// The engine gets the snapshot's descriptor and maps it. Frames only say where each chunk lies.
#include <cstring>
#include <map>
#include <mutex>

#include "sync/error.h"
#include "sync/transport/stream.h"

namespace weightsync {
namespace {

constexpr int64_t kLargestChunk = 2 << 20;
constexpr uint64_t kMostPooled = 64;

class ShmSender final : public StreamSender {
 public:
  using StreamSender::StreamSender;

 protected:
  void introduce(Socket& socket, const Shipment& shipment, Deadline deadline) override {
    const std::array<uint64_t, 2> head{shipment.snapshot->id, shipment.pooled.size()};
    socket.send(std::as_bytes(std::span(head)), std::as_bytes(std::span(shipment.pooled)),
                deadline);
    socket.send_descriptor(shipment.snapshot->file, deadline);
  }

  std::span<const std::byte> payload(const Snapshot& /*snapshot*/,
                                     const Chunk& /*chunk*/) override {
    return {};
  }
};

class ShmInlet final : public StreamInlet {
 public:
  using StreamInlet::StreamInlet;

 protected:
  std::shared_ptr<Loan> read_introduction(Socket& socket, Deadline deadline) override {
    const auto [id, count] = socket.receive_value<std::array<uint64_t, 2>>(deadline);
    if (count > kMostPooled) throw Error("a frame was damaged or out of order");
    std::vector<uint64_t> pooled(count);
    socket.receive(std::as_writable_bytes(std::span(pooled)), deadline);
    const Fd file = socket.receive_descriptor(deadline);
    if (!cannot_shrink(file)) throw Error("the snapshot is not sealed shared memory");

    std::vector<std::shared_ptr<Loan>>
        ended;  // released after the lock: attachments may be Python's
    const std::lock_guard lock(mutex_);
    for (auto at = loans_.begin(); at != loans_.end();) {
      const bool stays = at->first == id || std::ranges::find(pooled, at->first) != pooled.end();
      if (!stays) ended.push_back(at->second);
      at = stays ? std::next(at) : loans_.erase(at);
    }
    std::shared_ptr<Loan>& loan = loans_[id];
    if (!loan) loan = std::make_shared<Loan>(Loan{Mapping::copy_on_write(file), nullptr});
    return loan;
  }

  void take(Socket& /*socket*/, const std::shared_ptr<Loan>& loan, const Chunk& chunk, Sink& sink,
            Deadline /*deadline*/) override {
    if (chunk.at < 0 || chunk.size < 0 || chunk.size > loan->pages->size() - chunk.at) {
      throw Error("a chunk lies outside its snapshot");
    }
    if (sink.adopt(chunk, loan)) return;
    std::memcpy(sink.claim(chunk), loan->pages->data() + chunk.at, chunk.size);
    sink.landed(chunk);
  }

 private:
  std::mutex mutex_;
  // Mappings are kept because building their page tables anew costs more than hashing them.
  std::map<uint64_t, std::shared_ptr<Loan>> loans_;
};

std::unique_ptr<Inlet> listen(const std::string& /*host*/, const std::string& key) {
  return std::make_unique<ShmInlet>(Listener::local(), key);
}

std::unique_ptr<Sender> dial(const std::string& /*host*/, const std::string& address,
                             const std::string& key, Deadline deadline) {
  create_memory_file(1);  // a sandbox may forbid it
  return std::make_unique<ShmSender>(Socket::dial_local(address, key, deadline), kLargestChunk);
}

}  // namespace

Transport shm_transport() {
  return {"shm", true, listen, dial};
}

}  // namespace weightsync
