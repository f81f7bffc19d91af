// Reads one worker's slices of a version from a store, whatever the trainer's sharding was.
#pragma once

#include "sync/store/store.h"
#include "sync/tensor/region_map.h"
#include "sync/transport/transport.h"

namespace weightsync {

/// What the coordinator tells a worker to read.
struct StoreReadRequest {
  static constexpr int64_t kNoSource = -1;

  std::string anchor;
  /// If false, only the deltas are read, and they apply to what the slots hold.
  bool reads_anchor = true;
  std::vector<StoredDelta> deltas;
  /// For each slot, the anchor's tensor that it is a slice of, if it receives data.
  std::vector<int64_t> sources;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StoreReadRequest, anchor, reads_anchor, deltas, sources)

/// Gives the sink every byte of the slots once, as values or as one delta. It reads and checks all
/// deltas before it begins with the anchor, whose bytes only the caller's digests can check.
void read_slices(const Store& store, const StoreReadRequest& read, std::span<const RegionMap> slots,
                 ChunkSink& sink);

/// Describes a session that reads from a store. No sender can name or dial it.
Transport store_transport();
/// Returns a receiver that calls `read_slices`. `slots` must outlive it, and is read only then.
std::unique_ptr<TransportReceiver> store_receiver(std::shared_ptr<const Store> store,
                                                  StoreReadRequest read,
                                                  const std::vector<RegionMap>& slots);

}  // namespace weightsync
