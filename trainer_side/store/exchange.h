// Lets each rank fetch bytes of a version from the ranks that have captured them.
//
// A file in a store has one writer, and holds whole tensors, or whole blocks of them. So each rank
// writes an equal share of the version, and fetches that share straight from the other ranks.
#pragma once

#include "sync/base/interrupt.h"
#include "sync/collective/socket_group.h"
#include "sync/delivery/delta_split.h"
#include "sync/net/listener.h"
#include "sync/store/blocks.h"
#include "sync/transport/snapshot_reader.h"

namespace weightsync::trainer_side {

/// A version, and how each of its tensors relates to the version that was stored before it.
struct ExchangedVersion {
  std::shared_ptr<const HeldVersion> held;
  std::vector<SlotContents> basis;
};

/// Every rank has one, with a thread that answers the other ranks one at a time. All ranks must
/// `offer` a version before any fetches from it, and keep offering it until all have fetched.
class ShardExchange {
 public:
  /// Collective.
  ShardExchange(SocketGroup& socket_group, double timeout);
  ~ShardExchange() { ended_.raise(); }
  ShardExchange(const ShardExchange&) = delete;
  ShardExchange& operator=(const ShardExchange&) = delete;

  /// Null ends the lease on the last version.
  void offer(std::shared_ptr<const ExchangedVersion> version);

  /// Writes the values of each of `wanted`, which must not overlap, to its place.
  void fetch_values(std::span<const TensorByteRange> wanted, std::span<std::byte* const> places);

  /// Gets a range in which something may have changed, with its encoded changes. If those are
  /// empty, they are unknown, and the range's values are needed.
  using TakeChanges = std::function<void(const TensorByteRange& range, std::span<const std::byte>)>;
  void fetch_changes(std::span<const TensorByteRange> wanted, const TakeChanges& take);

 private:
  struct Request;
  struct PieceHeader;
  using TakeBatch = std::function<void(std::span<const std::byte>)>;
  using TakePiece = std::function<void(const PieceHeader&, std::span<const std::byte>)>;

  void fetch(bool are_changes, std::span<const TensorByteRange> wanted, const TakePiece& take);
  void answer(bool are_changes, std::span<const TensorByteRange> wanted, const TakeBatch& take);
  void answer_ranks();

  const int rank_;
  const double timeout_;
  std::vector<Json> peers_;  // where each rank listens
  SnapshotReaderPool readers_;
  std::mutex mutex_;
  std::shared_ptr<const ExchangedVersion> offered_;  // guarded by `mutex_`
  std::optional<KeyedAcceptor> acceptor_;            // empty if there is only one rank
  Interrupt ended_;
  std::jthread thread_;
};

}  // namespace weightsync::trainer_side
