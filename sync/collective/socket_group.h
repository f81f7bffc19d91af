// Collectives among the trainer's ranks over weightsync's own sockets.
#pragma once

#include <atomic>

#include "sync/collective/group.h"
#include "sync/net/socket.h"

namespace weightsync {

/// A group of the trainer's ranks in which a background thread can run collectives without touching
/// the trainer's process group. It is also faster than Gloo. Every rank has one socket to rank 0.
///
/// One thread at a time may use the group, except for `broken` and `abort`. A failed send or
/// receive breaks the group permanently: the rank shuts down its sockets, so the other ranks fail
/// too.
class SocketGroup final : public Group {
 public:
  /// Collective on `trainer`. Ranks on other hosts dial rank 0 over TCP.
  SocketGroup(Group& trainer, Deadline deadline);

  /// Sets one deadline for all the collectives that follow.
  void set_deadline(Deadline deadline) {
    deadline_ = deadline;
    timeout_.reset();
  }
  /// Replaces the deadline with a timeout for each exchange with a peer.
  void set_timeout(double seconds) { timeout_ = seconds; }
  /// Whether a GroupError has been thrown. The group never recovers. Any thread may call this.
  bool broken() const { return broken_; }

  /// Fails the collective in progress and all later ones, on all ranks. Any thread may call it.
  void abort();

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override;
  void sum(std::span<int64_t> values) override;
  std::shared_ptr<Mapping> common_memory(int64_t size) override;
  /// Creates a file in memory, and gives every rank its descriptor.
  Fd common_file(int64_t size);

  /// Whether all ranks are on one host, so that they can share a file in memory.
  bool is_local() const { return is_local_; }

  /// Not collective: sends a message to rank 0, which must call `receive_from` to read it.
  void send_to_first(std::span<const std::byte> head, std::span<const std::byte> body = {});
  void receive_from(int rank, std::span<std::byte> into);

 private:
  void connect_over_tcp(Group& trainer);
  void with_peer(size_t index, const std::function<void(Socket&, size_t peer)>& talk);
  /// Runs `talk` with each peer. Rank 0's peers are all other ranks, and their only peer is rank 0.
  void with_peers(const std::function<void(Socket&, size_t peer)>& talk);

  std::vector<Socket> peers_;
  bool is_local_ = true;
  Deadline deadline_;
  std::optional<double> timeout_;
  std::atomic<bool> broken_ = false;
};

}  // namespace weightsync
