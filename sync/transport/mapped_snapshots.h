// How a snapshot is lent over a local socket, by its descriptor.
#pragma once

#include <map>
#include <mutex>

#include "sync/net/socket.h"
#include "sync/transport/transport.h"

namespace weightsync {

void lend(Socket& socket, const Shipment& shipment, Deadline deadline);

/// An engine's mappings of snapshots. They are kept because building their page tables anew costs
/// more than hashing them. Thread-safe.
class MappedSnapshots {
 public:
  using Map = std::function<std::shared_ptr<Memory>(const Fd& file, int64_t size)>;

  /// Reads what `lend` sent, and forgets the snapshots that will not come again.
  std::shared_ptr<MappedSnapshot> borrow(Socket& socket, const Map& map, Deadline deadline);
  void clear();

 private:
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<MappedSnapshot>> mapped_snapshots_;
};

}  // namespace weightsync
