#pragma once

#include <atomic>

#include "sync/socket.h"
#include "trainer_side/group.h"

namespace weightsync::trainer_side {

/// The trainer's ranks again, over sockets of our own, so that a background thread can run
/// collectives without touching the trainer's process group. It is also faster than Gloo. One
/// thread at a time may use it.
class Crew final : public Group {
 public:
  /// Collective on `trainer`. The ranks must be on one host.
  Crew(Group& trainer, Deadline deadline);

  /// Of the collectives that follow.
  void set_deadline(Deadline deadline) { deadline_ = deadline; }
  /// Instead of a deadline: each exchange with the other ranks may take this long.
  void set_patience(double seconds) { patience_ = seconds; }
  /// After a GroupError, for good. Any thread may ask.
  bool broken() const { return broken_; }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override;
  void sum(std::span<int64_t> values) override;
  std::shared_ptr<Mapping> common_memory(int64_t size) override;
  /// Creates a file in memory, and gives every rank its descriptor.
  Fd common_file(int64_t size);

 private:
  /// Runs `talk` with each peer: rank 0 on the other ranks, and all of them on rank 0.
  void with_peers(const std::function<void(Socket&, size_t peer)>& talk);

  std::vector<Socket> peers_;
  Deadline deadline_;
  std::optional<double> patience_;
  std::atomic<bool> broken_ = false;
};

}  // namespace weightsync::trainer_side
