// Collectives among the trainer's ranks over weightsync's own sockets.
#pragma once

#include <atomic>

#include "sync/collective/rank_tree.h"

namespace weightsync {

/// A group of the trainer's ranks in which a background thread can run collectives without touching
/// the trainer's process group. It is also faster than Gloo. A collective goes up a binary tree of
/// the ranks and down again, so a rank has at most three sockets, however many ranks there are.
///
/// One thread at a time may use the group, except for `broken` and `abort`. A failed send or
/// receive breaks the group permanently: the rank tells its neighbours why and shuts down its
/// sockets, so the other ranks fail too.
class SocketGroup final : public Group {
 public:
  /// Collective on `trainer`.
  SocketGroup(Group& trainer, Deadline deadline);

  /// Sets one deadline for all the collectives that follow.
  void set_deadline(Deadline deadline) {
    deadline_ = std::move(deadline);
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
  void max(std::span<int32_t> values) override;
  void max(std::span<int64_t> values);
  /// Replaces `value` with the combination of all ranks' values, which may differ in size.
  /// `combine` adds the value of higher ranks to that of lower ranks, and must be associative.
  using Combine = std::function<void(std::string& lower, std::string higher)>;
  void all_reduce(std::string& value, const Combine& combine);
  std::shared_ptr<Mapping> common_memory(int64_t size) override;
  /// Creates a file in memory, and gives every rank its descriptor.
  Fd common_file(int64_t size);

  /// Whether all ranks are on one host, so that they can share a file in memory.
  bool is_local() const { return tree_.is_local; }

  /// Collective. Returns, for each rank, the address at which other hosts reach its host. That is
  /// loopback if there are no other hosts.
  std::vector<std::string> host_addresses();

  /// Not collective: messages towards rank 0. A rank sends to its parent, which must receive from
  /// that child.
  size_t children() const { return tree_.children.size(); }
  void send_to_parent(std::span<const std::byte> head, std::span<const std::byte> body = {});
  std::string receive_from_child(size_t child);

 protected:
  RankResult first_result(RankResult mine) override;
  void combine_bits(std::span<std::byte> bits) override;

 private:
  /// Runs `talk`, and breaks the group if it fails.
  void with_peer(TreeEdge& edge, const std::function<void(Socket&, Deadline)>& talk);
  [[noreturn]] void fail(const TreeEdge& failed, const std::string& cause);
  /// Sends the parts as one message.
  void send(TreeEdge& edge, std::span<const std::byte> head, std::span<const std::byte> body = {});
  std::string receive(TreeEdge& edge);
  /// Receives a message of a known size.
  void receive(TreeEdge& edge, std::span<std::byte> head, std::span<std::byte> body = {});

  RankTree tree_;
  Deadline deadline_;
  std::optional<double> timeout_;
  std::atomic<bool> broken_ = false;
};

}  // namespace weightsync
