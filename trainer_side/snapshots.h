// Captures whole versions into a small pool of snapshots.
#pragma once

#include "sync/snapshot.h"
#include "trainer_side/capture.h"
#include "trainer_side/crew.h"
#include "trainer_side/roll_call.h"

namespace weightsync {

/// This rank's part of one version. Holding it is a lease on its snapshot.
struct Captured {
  struct Piece {
    int64_t offset = 0;  // bytes into the tensor
    int64_t size = 0;
    int64_t at = 0;  // bytes into the snapshot
  };
  Manifest manifest;
  std::vector<std::string> digests;  // of the whole tensors
  std::vector<Piece> pieces;
  std::shared_ptr<const Snapshot> snapshot;
};

/// All ranks' pools hold the same snapshots, because all change them on the same information.
class Snapshots {
 public:
  using Digests = std::map<std::pair<std::string, DType>, std::string>;

  Snapshots(Crew& crew, Capturer& capturer) : crew_(crew), capturer_(capturer) {}

  /// A bit for each snapshot that is leased on this rank.
  uint64_t leased() const;
  std::vector<uint64_t> ids() const;

  /// Never uses the snapshot again: an engine that we have lost may still be serving it.
  void retire(uint64_t id);
  void clear() { pool_.clear(); }
  /// Takes the union of all ranks' `leased`, before any other change to the pool.
  void note_leases(uint64_t leased);

  /// Collective. Captures each tensor in its dtype in `encodings`, and refuses NaN and infinity.
  /// If `shared`, all ranks write one snapshot that engines can map; if not, each has a private
  /// one with only its own pieces.
  std::shared_ptr<const Captured> capture(const Roll& roll, Manifest encodings, bool shared);

 private:
  struct Pooled {
    std::shared_ptr<Snapshot> snapshot;
    bool leased = false;
    int passed_over = 0;
  };
  std::shared_ptr<Snapshot> take(const std::string& layout, int64_t size, bool shared);

  Crew& crew_;
  Capturer& capturer_;
  std::string layout_;
  std::vector<Pooled> pool_;
  uint64_t last_id_ = 0;
  Digests first_digests_;  // of each buffer
};

}  // namespace weightsync
