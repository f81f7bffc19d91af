// How a snapshot's bytes reach an engine. Each of its workers has one TransportReceiver, and each
// trainer rank a Sender to that. `connected` and `abort` may be called from any thread; the other
// methods from one at a time. After a failure both ends are spent, and the peers shake hands again.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sync/base/deadline.h"
#include "sync/net/listener.h"
#include "sync/transport/chunk.h"
#include "sync/transport/snapshot.h"

namespace weightsync {

/// One rank's part of one version.
struct Shipment {
  uint64_t sequence = 0;
  std::shared_ptr<const Snapshot> snapshot;
  std::vector<Chunk> chunks;
  /// The snapshots that the trainer may use again. The engine can forget all others.
  std::vector<uint64_t> pooled;
  std::vector<CodedChunk> deltas;  // if the transport carries them
};

class Sender {
 public:
  virtual ~Sender() = default;
  /// Ends the handshake, on all ranks, while the engine is in TransportReceiver::join.
  virtual void join(Deadline /*deadline*/) {}
  /// Runs on the trainer's own thread, in one order on all ranks. It never waits for the engine.
  virtual void start(Shipment shipment, Deadline deadline) = 0;
  /// Runs on a background thread, until the engine has taken every chunk. It follows every `start`,
  /// also one that failed.
  virtual void finish(Deadline deadline) = 0;
  /// How long the last shipment took once the engine was ready for it; 0 if that is not known.
  virtual double seconds_taken() const { return 0; }
  virtual bool connected() const = 0;
  virtual void abort() = 0;
};

/// A trainer's snapshot, mapped in the engine: copy-on-write, if it is on the host.
struct MappedSnapshot {
  std::shared_ptr<Memory> pages;
  /// Whatever the sink has built on these pages, kept for as long as they may come again.
  std::shared_ptr<void> attachment;
  std::shared_ptr<const Fd> file;  // of pages on the host
  /// The engine has made the pages its own, so the snapshot must be mapped anew if it comes again.
  std::shared_ptr<std::atomic<bool>> is_detached = std::make_shared<std::atomic<bool>>(false);
};

constexpr int64_t kLargestClaim = 2 << 20;

/// Takes a version's chunks, from several threads at once. It throws on one that it cannot place.
class Sink {
 public:
  virtual ~Sink() = default;
  /// Offers a chunk where it lies. If this is declined, the chunk is copied instead.
  virtual bool adopt(const Chunk& chunk, const std::shared_ptr<MappedSnapshot>& mapped) = 0;
  /// Where on the host to write a chunk of up to kLargestClaim bytes.
  virtual std::byte* claim(const Chunk& chunk) = 0;
  virtual void landed(const Chunk& chunk) = 0;
  /// Has `read` fill in the delta that stands for a chunk, which is shorter than that.
  using Read = std::function<void(std::span<std::byte>)>;
  virtual void take_delta(const Chunk& chunk, int64_t coded_size, const Read& read) = 0;
  /// For while nothing arrives: does a little of what it has put aside. False if nothing is left.
  virtual bool work_ahead() { return false; }
  /// Queues a copy of chunks that lie on a GPU, `at` bytes into `from`, once `ready` has happened.
  /// That may be null.
  virtual gpu::Mark copy(std::span<const Chunk> chunks, const std::shared_ptr<Memory>& from,
                         const gpu::Event* ready) = 0;
  /// Waits for the copies queued so far.
  virtual void settle(Deadline deadline) = 0;
};

class TransportReceiver {
 public:
  virtual ~TransportReceiver() = default;
  /// What senders dial.
  virtual std::string address() const = 0;
  /// Takes the connections of senders that have dialled. It fails, at once, where the transport
  /// cannot work between them.
  virtual void accept(int senders, Deadline deadline) = 0;
  /// The slow part of the handshake, if there is one. `abort` ends it.
  virtual void join(Deadline /*deadline*/) {}
  /// After `accept`: whether it offers chunks where they lie, on the engine's own device.
  virtual bool lends() const { return false; }
  /// Takes one shipment from every sender. Once it returns or throws, nothing touches the sink.
  virtual void receive(uint64_t sequence, Sink& sink, Deadline deadline) = 0;
  /// Lets go of the memory that it keeps from one version to the next.
  virtual void release() {}
  virtual bool connected() const = 0;
  virtual void abort() = 0;
};

/// One end of a link.
struct Endpoint {
  std::string host;  // the engine's
  std::string key;
  Device device;
  int rank = 0;  // these two are for a sender
  int senders = 1;
  /// For an engine whose data port is fixed.
  std::shared_ptr<Listener> fixed_port;
  /// For a sender whose chunks may be spread out, or leave much of the snapshot out.
  bool is_sparse = false;
  /// For an engine that encrypts its TCP connections.
  std::shared_ptr<const Certificate> certificate;
  /// For a sender that was given the engine as an object. No URL names that engine, so there is no
  /// host name for its certificate to have, and the sender dials loopback.
  bool is_given_as_object = false;
  /// For a sender whose user has asked for this transport by its name.
  bool is_named = false;

  std::shared_ptr<Listener> tcp_listener() const {
    return fixed_port ? fixed_port : Listener::tcp(host, 0, certificate);
  }
  Socket dial_tcp(const std::string& port, Deadline deadline) const {
    return Socket::dial_tcp(host, port, key, deadline, !is_given_as_object || !is_loopback(host));
  }
};

/// Where a transport needs the snapshot.
enum class Placement : uint8_t {
  kAnywhere,
  kSharedHost,  // one for all ranks, which the engine can map
  kGpu
};

struct Transport {
  std::string_view name;
  Placement placement;
  /// Whether the engine may go on reading a snapshot after the send.
  bool lends;
  /// Whether `start` queues GPU work that ends only once the engine receives.
  bool sends_by_kernel;
  /// These two are also probes: they fail, at once, where the transport cannot work.
  std::unique_ptr<TransportReceiver> (*listen)(const Endpoint& engine);
  std::unique_ptr<Sender> (*dial)(const Endpoint& rank, const std::string& address,
                                  Deadline deadline);

  /// Those between cards leave the host out, and it is the host that codes a delta.
  bool carries_deltas() const { return placement != Placement::kGpu; }
};

/// Why "auto" passes NCCL over for an engine that has a certificate.
constexpr const char* kNcclDoesNotEncrypt =
    "the engine has a certificate, and NCCL cannot encrypt. To send the weights in the clear all "
    "the same, give transport=\"nccl\"";

Transport nccl_transport();
Transport cuda_ipc_transport();
Transport shm_transport();
Transport tcp_transport();

/// The transport of that name, or for "auto" all of them.
std::vector<Transport> transports_named(std::string_view name);
/// Those to try, in order, for a trainer on `device`. Throws what a named one lacks there.
std::vector<Transport> transports_from(Device device, std::string_view name);

void require_gpu(const Endpoint& engine);

}  // namespace weightsync
