// A trainer rank in a child process that runs this same test program. NCCL needs separate processes
// when ranks share a GPU.
#pragma once

#include "sync/base/json.h"
#include "sync/net/socket.h"
#include "sync/transport/transport.h"

namespace weightsync {

/// Allocates a snapshot in the kind of memory that `transport` needs.
std::shared_ptr<Snapshot> make_snapshot(const Transport& transport, Device device, int64_t size);
/// Returns test bytes that vary with the seed and with the position.
std::vector<std::byte> pattern(uint64_t seed, int64_t size);

/// Forwards each call to the child's senders, and rethrows its errors.
class RemoteRank {
 public:
  /// `settings` are added to the child's environment, as "NAME=value".
  explicit RemoteRank(int rank, std::vector<std::string> settings = {});
  /// Kills the child.
  ~RemoteRank();
  RemoteRank(const RemoteRank&) = delete;
  RemoteRank& operator=(const RemoteRank&) = delete;

  /// Returns the result of Transport::describe, or null if the transport has no such function.
  Json describe(const Transport& transport, Device device);
  /// Dials each of an engine's workers.
  void dial(const Transport& transport, const Endpoint& end,
            const std::vector<std::string>& addresses);
  void join();
  /// The snapshot has `size` bytes of the sequence number's pattern. Each worker gets the chunks.
  void start(uint64_t sequence, int64_t size, const std::vector<Chunk>& chunks);
  /// Returns how many leases on the snapshot are left.
  int finish(double seconds);
  void hang_up();
  pid_t pid() const { return pid_; }
  /// Returns how many bytes of its GPU are in use.
  int64_t gpu_bytes();

  /// Runs the child's `main`, if `arguments` are those of a child.
  static bool serve(std::span<char*> arguments);

 private:
  Json call(const Json& request);

  pid_t pid_ = 0;
  std::optional<Socket> socket_;
};

}  // namespace weightsync
