// Writes a publisher's versions to a store, one after the other.
#pragma once

#include "sync/store/store.h"
#include "trainer_side/checkpoint/hf_export.h"
#include "trainer_side/store/exchange.h"

namespace weightsync::trainer_side {

struct StoreOptions {
  StoreAccess access;  // its location is empty if there is no store
  int64_t anchor_every = 25;
  std::optional<int64_t> keep_last = 100;
  /// Replaces `access`, if set. Tests use it to add faults.
  std::shared_ptr<ObjectStorage> objects;

  bool is_set() const { return objects || !access.location.empty(); }
};

struct VersionToStore {
  std::shared_ptr<const HeldVersion> held;
  VersionRecord record;  // with the fields that the publisher knows
  /// Only rank 0 has these.
  Sidecars sidecars;
  SharedConfig config;
};

/// Decides what to write of a version. `delta` is the size of its delta, if it has one.
struct StoreDecision {
  bool writes_anchor = true;
  bool writes_delta = false;
};
StoreDecision decide_what_to_store(int64_t full, std::optional<int64_t> delta,
                                   std::span<const StoredDelta> since_anchor, int64_t anchor_every);

/// Every rank has one, and makes the same calls on it from one thread at a time.
///
/// A version is visible once rank 0 has written its record, which it does after all ranks have
/// written their objects. No object's name is used twice, by this writer or by any other.
class VersionWriter {
 public:
  /// Collective. `name` is this writer's, as from `writer_name`.
  VersionWriter(Group& group, std::shared_ptr<const Store> store, std::string name,
                const StoreOptions& options);

  bool has_lost_ranks() const { return socket_group_.broken(); }

  struct Written {
    bool is_anchor = false;
    int64_t bytes = 0;  // of all ranks
  };
  /// Collective. Ends the lease on the version before it returns or throws.
  Written write(VersionToStore version);
  /// Collective. Removes old versions after a `write`. It never throws.
  void prune();

 private:
  /// The last version, which the next one may be a delta against.
  struct LastStored {
    VersionRecord record;
    std::string identity;  // a hash of what its anchor's index says
  };

  Written write_objects(VersionToStore& version, const std::optional<LastStored>& base);
  /// On rank 0. Someone may have emptied the store, and no new engine could then use a delta.
  bool has_anchor(const std::string& key) const;
  /// On rank 0. Throws if a newer trainer or another run has written a version.
  void require_newest(const std::string& run_id);

  const std::shared_ptr<const Store> store_;
  const std::string name_;
  const StoreOptions options_;
  SocketGroup socket_group_;
  ShardExchange exchange_;
  std::optional<LastStored> last_;
  std::vector<StoreEntry> entries_;  // on rank 0, as of the last `write`
  std::optional<Error> fenced_;
};

}  // namespace weightsync::trainer_side
