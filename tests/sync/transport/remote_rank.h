// A trainer's rank in a process of its own, which is this program again. NCCL needs that on one
// card.
#pragma once

#include "sync/base/json.h"
#include "sync/net/socket.h"
#include "sync/transport/transport.h"

namespace weightsync {

/// A snapshot where `transport` needs it.
std::shared_ptr<Snapshot> make_snapshot(const Transport& transport, Device device, int64_t size);
/// Differs from seed to seed, and from place to place.
std::vector<std::byte> pattern(uint64_t seed, int64_t size);

/// Each call is made on its Sender, and throws what that threw.
class RemoteRank {
 public:
  /// `settings` are added to its environment, as "NAME=value".
  explicit RemoteRank(int rank, std::vector<std::string> settings = {});
  /// Kills it.
  ~RemoteRank();
  RemoteRank(const RemoteRank&) = delete;
  RemoteRank& operator=(const RemoteRank&) = delete;

  void dial(const Transport& transport, const Endpoint& end, const std::string& address);
  void join();
  /// The snapshot has `size` bytes of the sequence number's pattern.
  void start(uint64_t sequence, int64_t size, const std::vector<Chunk>& chunks);
  /// Returns how many leases on the snapshot are left.
  int finish(double seconds);
  void hang_up();

  /// The other process's `main`, if these are its arguments.
  static bool serve(std::span<char*> arguments);

 private:
  Json call(const Json& request);

  pid_t pid_ = 0;
  std::optional<Socket> socket_;
};

}  // namespace weightsync
