// The part of NIXL that the rdma transport uses: agents, registered memory, and prepared reads.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sync/base/memory.h"
#include "sync/transport/rdma/devices.h"
#include "sync/transport/rdma/read_plan.h"

namespace weightsync::nixl {

/// Throws an error that says what is missing, unless NIXL is installed and has a device to use.
RdmaDevices require();

/// Where registered memory lies in its own process.
struct MemoryRegion {
  uint64_t start = 0;
  int64_t size = 0;
  int64_t gpu = -1;  // -1 for host memory

  static MemoryRegion of(const Memory& memory);
  bool operator==(const MemoryRegion&) const = default;
};

/// A NIXL agent with the UCX backend. Only peers that were given its metadata can connect to it.
/// Destroying it closes its connections, after which no peer can reach its memory, and no read that
/// it has posted writes any more. Thread-safe.
class Agent {
 public:
  /// The source of reads has a thread, which answers its peers while they connect.
  enum Role : uint8_t { kSource, kReader };
  explicit Agent(Role role);
  ~Agent();
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;

  /// Keeps the memory alive and registered for as long as the agent lives.
  void register_memory(std::shared_ptr<Memory> memory);
  /// Returns what a peer needs to connect, and to reach all registered memory.
  std::string metadata() const;

  /// Loads a peer's metadata, and returns the peer's name.
  std::string add_peer(const std::string& metadata);
  /// Undoes one `add_peer`. The last such call closes the connection.
  void remove_peer(const std::string& name);

 private:
  friend class Read;
  struct State;
  std::unique_ptr<State> state_;
};

/// A read that is prepared once, and posted any number of times. It must not outlive its agent.
class Read {
 public:
  Read(Agent& agent, const std::string& peer, const MemoryRegion& from, const MemoryRegion& to,
       std::span<const ReadRange> ranges);
  ~Read();
  Read(const Read&) = delete;
  Read& operator=(const Read&) = delete;

  void post();
  /// Makes progress, and throws if the read has failed.
  bool is_done();

 private:
  Agent::State& agent_;
  void* request_ = nullptr;
};

}  // namespace weightsync::nixl
