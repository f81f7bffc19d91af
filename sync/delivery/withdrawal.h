// Lets a capture reuse the snapshot that is being offered for catch-up.
#pragma once

#include "sync/delivery/catch_up.h"
#include "sync/delivery/snapshot_pool.h"

namespace weightsync {

/// Withdraws the offered version for the duration of a call's captures, so that they can reuse its
/// snapshot. If the snapshot was not overwritten, the destructor offers the version again.
class Withdrawal {
 public:
  /// Collective.
  Withdrawal(CatchUp& from, SnapshotPool& pool);
  ~Withdrawal();
  Withdrawal(const Withdrawal&) = delete;
  Withdrawal& operator=(const Withdrawal&) = delete;

 private:
  CatchUp& from_;
  const SnapshotPool& pool_;
  uint64_t captures_ = pool_.captures();
  std::optional<Delivery> delivery_;
  std::shared_ptr<HeldVersion> version_ = std::make_shared<HeldVersion>();
  std::weak_ptr<const Snapshot> snapshot_;
};

inline Withdrawal::Withdrawal(CatchUp& from, SnapshotPool& pool)
    : from_(from), pool_(pool), delivery_(from.withdraw()) {
  if (delivery_) {
    *version_ = *std::exchange(delivery_->held, version_);
    snapshot_ = std::exchange(version_->snapshot, nullptr);
  }
  pool.count_leases();
}

inline Withdrawal::~Withdrawal() {
  version_->snapshot = snapshot_.lock();
  if (version_->snapshot && !pool_.is_written_after(version_->snapshot->id, captures_))
    from_.offer(*delivery_);
}

}  // namespace weightsync
