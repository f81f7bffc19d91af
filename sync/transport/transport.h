// How a snapshot's bytes reach an engine. Each trainer rank has a Sender, and the engine one Inlet
// for all of them. `connected` and `abort` may be called from any thread; the other methods from
// one at a time. After a failure both ends are spent, and the peers shake hands again.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "sync/deadline.h"
#include "sync/snapshot.h"

namespace weightsync {

/// Bytes [offset, offset + size) of a slot, which lie `at` bytes into the sender's snapshot.
struct Chunk {
  uint64_t slot = 0;
  int64_t offset = 0;
  int64_t size = 0;
  int64_t at = 0;
};

/// One rank's part of one version.
struct Shipment {
  uint64_t sequence = 0;
  std::shared_ptr<const Snapshot> snapshot;
  std::vector<Chunk> chunks;
  /// The snapshots that the trainer may use again. The engine can forget all others.
  std::vector<uint64_t> pooled;
};

class Sender {
 public:
  virtual ~Sender() = default;
  /// Runs on the trainer's own thread, in one order on all ranks. It never waits for the engine.
  virtual void start(Shipment shipment, Deadline deadline) = 0;
  /// Runs on a background thread, until the engine has taken every chunk.
  virtual void finish(Deadline deadline) = 0;
  virtual bool connected() const = 0;
  virtual void abort() = 0;
};

/// A trainer's snapshot, mapped copy-on-write in the engine.
struct Loan {
  std::shared_ptr<Mapping> pages;
  /// Whatever the sink has built on these pages, kept for as long as they may come again.
  std::shared_ptr<void> attachment;
};

/// Takes a version's chunks, from several threads at once. It throws on one that it cannot place.
class Sink {
 public:
  virtual ~Sink() = default;
  /// Offers a chunk where it lies. If this is declined, the chunk is claimed and written instead.
  virtual bool adopt(const Chunk& chunk, const std::shared_ptr<Loan>& loan) = 0;
  /// Where to write the chunk.
  virtual std::byte* claim(const Chunk& chunk) = 0;
  virtual void landed(const Chunk& chunk) = 0;
};

class Inlet {
 public:
  virtual ~Inlet() = default;
  /// What senders dial.
  virtual std::string address() const = 0;
  /// Completes the connections of senders that have dialled.
  virtual void accept(int senders, Deadline deadline) = 0;
  /// Takes one shipment from every sender. Once it returns or throws, nothing touches the sink.
  virtual void receive(uint64_t sequence, Sink& sink, Deadline deadline) = 0;
  virtual bool connected() const = 0;
  virtual void abort() = 0;
};

struct Transport {
  std::string_view name;
  /// Whether it needs all ranks to capture into one snapshot that the engine can map.
  bool shares_snapshot;
  std::unique_ptr<Inlet> (*listen)(const std::string& host, const std::string& key);
  /// Also the probe: it fails, at once, where the transport cannot work between the two.
  std::unique_ptr<Sender> (*dial)(const std::string& host, const std::string& address,
                                  const std::string& key, Deadline deadline);
};

Transport shm_transport();
Transport tcp_transport();

/// The transport of that name, or for "auto" all of them, fastest first.
std::vector<Transport> transports_named(std::string_view name);

}  // namespace weightsync
