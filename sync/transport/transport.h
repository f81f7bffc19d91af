// The interface by which a snapshot's bytes reach an engine. Each engine worker has a
// TransportReceiver, and each trainer rank has a Sender for each worker. Together they form a link.
// With fan-out, a worker also has Senders to a worker of another engine.
//
// A link connects in these steps: `listen` on the worker, `dial` on each rank, `accept` on the
// worker, then `join` on all. For each version, the ranks call `start` and `finish` while the
// worker calls `receive`. After a failure neither end can be used again, and the peers make a new
// link.
//
// Any thread may call `connected` and `abort`. Only one thread at a time may call the other
// methods.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sync/base/deadline.h"
#include "sync/base/json.h"
#include "sync/net/listener.h"
#include "sync/transport/chunk.h"
#include "sync/transport/snapshot.h"

namespace weightsync {

/// One rank's part of one version.
struct Shipment {
  uint64_t sequence = 0;
  std::shared_ptr<const Snapshot> snapshot;
  std::vector<Chunk> chunks;
  /// The ids of the snapshots that the trainer may reuse. The engine can unmap all others.
  std::vector<uint64_t> pooled;
  std::vector<CodedChunk> coded_chunks;  // only for a transport that carries deltas
  /// Set by one rank if several engines map the snapshot. See check_table.h.
  std::shared_ptr<const Fd> check_table;
  /// Set by a worker that passes chunks on as they arrive, if the transport fans out. It appends
  /// the next chunks to a shipment, or returns false if there are no more. It calls
  /// `before_waiting` if none are ready yet. Several senders may call it at once.
  using More = std::function<bool(Shipment& to, const std::function<void()>& before_waiting)>;
  More more;
};

class Sender {
 public:
  virtual ~Sender() = default;
  /// Completes the handshake. All ranks call it while the engine is in TransportReceiver::join.
  virtual void join(Deadline /*deadline*/) {}
  /// Begins a send, and never waits for the engine.
  virtual void start(Shipment shipment, Deadline deadline) = 0;
  /// Runs on a background thread until the engine has consumed every chunk. It must be called after
  /// every `start`, even one that failed.
  virtual void finish(Deadline deadline) = 0;
  /// Returns how long the last shipment took once the engine was ready for it, or 0 if unknown.
  virtual double seconds_taken() const { return 0; }
  /// Returns whether the engine has declined the last shipment, so that none of it was sent.
  virtual bool was_declined() const { return false; }
  virtual bool connected() const = 0;
  virtual void abort() = 0;
};

/// A trainer's snapshot, mapped in the engine: copy-on-write, if it is on the host.
struct MappedSnapshot {
  std::shared_ptr<Memory> pages;
  /// Any object that the sink has built on these pages. It is kept for as long as the trainer may
  /// reuse the snapshot.
  std::shared_ptr<void> attachment;
  std::shared_ptr<const Fd> file;  // set if the pages are in host memory
  /// Set once the engine has made its own copy of the pages. If the trainer reuses the snapshot, it
  /// must then be mapped again.
  std::shared_ptr<std::atomic<bool>> is_detached = std::make_shared<std::atomic<bool>>(false);
  uint64_t sequence = 0;  // of the last shipment
  Fd check_table;         // of that shipment, if it has one
};

constexpr int64_t kLargestReservation = 2 << 20;

/// The engine's destination for a version's chunks. Several threads may call it at once. It throws
/// for a chunk that it cannot place.
class ChunkSink {
 public:
  virtual ~ChunkSink() = default;
  /// Offers a chunk for use in place, without a copy. If this returns false, the caller copies it.
  virtual bool adopt(const Chunk& chunk, const std::shared_ptr<MappedSnapshot>& mapped) = 0;
  /// Returns the host address to which to write a chunk of up to kLargestReservation bytes.
  virtual std::byte* reserve(const Chunk& chunk) = 0;
  /// Reports that a reserved chunk has been written.
  virtual void mark_written(const Chunk& chunk) = 0;
  /// Fills a buffer with the next bytes from the sender.
  using Read = std::function<void(std::span<std::byte>)>;
  /// Calls `read` for the encoded delta of a chunk, which is shorter than the chunk.
  virtual void take_delta(const Chunk& chunk, int64_t coded_size, const Read& read) = 0;
  /// Does a little deferred work while no data is arriving. Returns false if none is left.
  virtual bool work_ahead() { return false; }
  /// Returns whether `copy` may be called.
  virtual bool copies_on_gpu() const { return false; }
  /// Queues a copy of chunks that lie in GPU memory, each `at` bytes into `from`. The copy waits
  /// for the event `ready`, unless that is null.
  virtual gpu::SharedEvent copy(std::span<const Chunk> chunks, const std::shared_ptr<Memory>& from,
                                const gpu::Event* ready) = 0;
  /// Waits for the copies queued so far.
  virtual void settle(Deadline deadline) = 0;
};

class TransportReceiver {
 public:
  virtual ~TransportReceiver() = default;
  /// Returns the address that senders dial.
  virtual std::string address() const = 0;
  /// Returns what Transport::plan needs to know of this end, or null.
  virtual Json description() const { return nullptr; }
  /// Accepts the connections of senders that have dialled. It fails at once if the transport cannot
  /// work between the two sides.
  virtual void accept(int senders, Deadline deadline) = 0;
  /// Runs the slow part of the handshake, if there is one. `abort` cancels it.
  virtual void join(Deadline /*deadline*/) {}
  /// Returns whether chunks are offered in place, on the engine's own device. Valid after `accept`.
  virtual bool maps_snapshot() const { return false; }
  /// Receives one shipment from every sender. Once it returns or throws, nothing touches the sink.
  virtual void receive(uint64_t sequence, ChunkSink& sink, Deadline deadline) = 0;
  /// Replaces `receive` for a version that has come from a peer. Only for a transport that fans
  /// out.
  virtual void decline(uint64_t /*sequence*/, Deadline /*deadline*/) {
    throw Error("this transport does not fan out");
  }
  /// Frees the memory that is cached from one version to the next.
  virtual void release() {}
  virtual bool connected() const = 0;
  virtual void abort() = 0;
  /// Returns whether any data has arrived since the last call. Any thread may call it.
  virtual bool has_received() { return has_received_.exchange(false); }

 protected:
  void note_received() {
    if (!has_received_) has_received_ = true;  // most calls only read the shared cache line
  }

 private:
  std::atomic<bool> has_received_ = false;
};

/// What one rank's senders to the workers of one engine have in common.
class EngineSenderState {
 public:
  explicit EngineSenderState(Json plan = nullptr) : plan_(std::move(plan)) {}

  /// The result of Transport::plan.
  const Json& plan() const { return plan_; }
  /// Returns the transport's own state. The first call constructs it from the arguments.
  template <typename State, typename... Arguments>
  std::shared_ptr<State> state(Arguments&&... arguments) {
    if (!state_) state_ = std::make_shared<State>(std::forward<Arguments>(arguments)...);
    return std::static_pointer_cast<State>(state_);
  }

 private:
  Json plan_;
  std::shared_ptr<void> state_;
};

/// The settings for one end of a link.
struct Endpoint {
  std::string host;  // the engine's host, at both ends
  std::string key;
  Device device;
  /// For a sender: its rank in the trainer, and the worker that it dials.
  int rank = 0;
  size_t worker = 0;
  /// For a worker: how many ranks the trainer has.
  int senders = 1;
  /// The shared listener of an engine whose data port is fixed, or null.
  std::shared_ptr<Listener> fixed_port;
  /// Set for a sender whose chunks may have gaps, or may leave out much of the snapshot.
  bool is_sparse = false;
  /// Set for an engine that encrypts its TCP connections.
  std::shared_ptr<const Certificate> certificate;
  /// Set for a sender that was given the engine as an object. Such an engine has no URL, so its
  /// certificate cannot be checked against a host name, and the sender dials loopback.
  bool is_given_as_object = false;
  /// Set for a sender whose user has asked for this transport by name.
  bool is_named = false;
  /// Set for a sender whose worker has an address of its own. Its certificate still names `host`.
  std::string worker_host;
  /// Set for a worker with a mixed transport: how many of the senders share its host.
  std::optional<int> near_senders;
  /// For a sender with a mixed transport: whether it shares the worker's host.
  bool is_near = false;
  std::shared_ptr<EngineSenderState> shared = std::make_shared<EngineSenderState>();

  std::shared_ptr<Listener> tcp_listener() const {
    return fixed_port ? fixed_port : Listener::tcp(host, 0, certificate);
  }
  Socket dial_tcp(const std::string& port, Deadline deadline) const {
    if (worker_host.empty())
      return Socket::dial_tcp(host, port, key, deadline,
                              is_given_as_object && is_loopback(host) ? "" : host);
    if (is_given_as_object && port.ends_with(kEncryptedPort))
      throw Error("its certificate can be checked only against a URL. Give the engine's URL");
    return Socket::dial_tcp(worker_host, port, key, deadline, host);
  }
};

/// Where a transport needs the snapshot. kSharedHost also serves a transport that needs kMappable.
enum class Placement : uint8_t {
  kAnywhere,
  kMappable,    // each rank's own snapshot in host memory, which an engine on its host can map
  kSharedHost,  // one snapshot in host memory for all ranks, which the engine can map
  kGpu
};

/// A transport's capabilities, and the functions that create its two ends.
struct Transport {
  std::string_view name;
  Placement placement;
  /// Whether the engine may go on reading a snapshot after the send.
  bool maps_snapshot;
  bool crosses_hosts;
  /// Whether `finish` runs GPU kernels that wait for the engine. The trainer must launch no
  /// collective meanwhile, and a rank must send to one worker at a time.
  bool sends_by_kernel;
  /// Whether workers can pass a version on to each other over it. Such a link needs no `plan`.
  bool fans_out = false;
  /// `listen` and `dial` also serve as probes: they fail at once if the transport cannot work.
  std::unique_ptr<TransportReceiver> (*listen)(const Endpoint& engine);
  std::unique_ptr<Sender> (*dial)(const Endpoint& rank, const std::string& address,
                                  Deadline deadline);
  /// Both are set if all links to an engine must agree on something. `describe` runs on each
  /// rank. `plan` then runs on one rank, with the description of each rank and each worker, or null
  /// for one that has no such link. It throws if they cannot work together. Its result may name a
  /// "backend" for the report.
  Json (*describe)(const Endpoint& rank) = nullptr;
  Json (*plan)(const std::vector<Json>& ranks, const std::vector<Json>& workers) = nullptr;
  /// Set if the transport uses RDMA. Returns whether this host has an RDMA card.
  /// "auto" tries such a transport only between hosts, and only if some rank has the card.
  bool (*has_rdma_card)() = nullptr;
  /// For a mixed transport: the names of its two transports, for pairs on one host and for others.
  std::string_view near;
  std::string_view far;

  bool is_mixed() const { return !near.empty(); }
  bool uses_rdma() const { return has_rdma_card != nullptr; }
  /// Deltas are encoded on the host, which the GPU-to-GPU transports bypass.
  bool carries_deltas() const { return placement != Placement::kGpu; }
};

/// Returns the reason why "auto" skips that transport for an engine that has a certificate.
inline std::string cannot_encrypt(std::string_view transport) {
  return cat("the engine has a certificate, and ", transport,
             " cannot encrypt. To send the weights in the clear all the same, give transport=\"",
             transport, "\"");
}

Transport rdma_transport();
Transport nccl_transport();
Transport cuda_ipc_transport();
Transport shm_transport();
Transport tcp_transport();
/// Returns the transports that "auto" adds if only some pairs of rank and worker share a host.
std::vector<Transport> mixed_transports();
/// Returns the transport, which may be a mixed one, that a sender has named in `open`.
Transport transport_to_open(std::string_view name);

/// Returns the transport with that name, or all transports for "auto".
std::vector<Transport> transports_named(std::string_view name);
/// Returns the transports to try, in order, for a trainer on `device`. Throws if a named transport
/// cannot work on that device. `mixes` says that only some pairs of rank and worker share a host.
std::vector<Transport> transports_from(Device device, std::string_view name, bool mixes = false);

void require_gpu(const Endpoint& engine);

}  // namespace weightsync
