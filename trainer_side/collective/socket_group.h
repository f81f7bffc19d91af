#pragma once

#include <atomic>

#include "sync/net/socket.h"
#include "trainer_side/collective/group.h"

namespace weightsync::trainer_side {

/// The trainer's ranks again, over sockets of our own, so that a background thread can run
/// collectives without touching the trainer's process group. It is also faster than Gloo. One
/// thread at a time may use it.
class SocketGroup final : public Group {
 public:
  /// Collective on `trainer`. Ranks on other hosts dial rank 0 over TCP.
  SocketGroup(Group& trainer, Deadline deadline);

  /// Of the collectives that follow.
  void set_deadline(Deadline deadline) {
    deadline_ = deadline;
    patience_.reset();
  }
  /// Instead of a deadline: each exchange with the other ranks may take this long.
  void set_timeout(double seconds) { patience_ = seconds; }
  /// After a GroupError, for good. Any thread may ask.
  bool broken() const { return broken_; }

  /// Fails the collective in progress and all later ones, on all ranks. Any thread may call it.
  void abort();

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override;
  void sum(std::span<int64_t> values) override;
  std::shared_ptr<Mapping> common_memory(int64_t size) override;
  /// Creates a file in memory, and gives every rank its descriptor.
  Fd common_file(int64_t size);

  /// Whether the ranks are on one host, so that they can have a common file.
  bool is_local() const { return is_local_; }

  /// Not collective: a message from this rank to rank 0, which must come to take it.
  void send_to_first(std::span<const std::byte> head, std::span<const std::byte> body = {});
  void receive_from(int rank, std::span<std::byte> into);

 private:
  void connect_over_tcp(Group& trainer);
  void with_peer(size_t index, const std::function<void(Socket&, size_t peer)>& talk);
  /// Runs `talk` with each peer: rank 0 on the other ranks, and all of them on rank 0.
  void with_peers(const std::function<void(Socket&, size_t peer)>& talk);

  std::vector<Socket> peers_;
  bool is_local_ = true;
  Deadline deadline_;
  std::optional<double> patience_;
  std::atomic<bool> broken_ = false;
};

}  // namespace weightsync::trainer_side
