// The one interface through which the publisher hands a version to whoever takes it.
#pragma once

#include "sync/protocol/version.h"
#include "trainer_side/capture/snapshot_capture.h"
#include "trainer_side/consumer/preview.h"
#include "trainer_side/report/update.h"

namespace weightsync::trainer_side {

struct SaveArgs;

/// One call of `publish` or `save`. The publisher fills it in from top to bottom.
struct PublishCall {
  CallHeader header;
  const SaveArgs& save_args;
  std::shared_ptr<Update> update;

  /// What the ranks have agreed on.
  const GlobalModel* global = nullptr;
  RankStatus status;         // of all ranks, combined
  bool is_queued = false;    // behind a delivery that is under way
  bool only_checks = false;  // as in CallDecision
  bool saves_model = false;
  bool saves_export = false;  // of other weights than those that are published
  bool saves_state = false;
  bool stores = false;

  /// What connecting to the engines has shown.
  bool sends = false;
  SharedSchema schema;  // the tensors as the engines take them; null if the model is not read
  Placement placement = Placement::kAnywhere;  // where the engines need the snapshot
  Colocation colocation;
  /// An engine serves a snapshot of the main pool. It keeps the snapshot before that for a
  /// rollback, with no lease on it, so only the next version may overwrite it.
  bool main_pool_is_served = false;

  /// Set before a consumer takes the version.
  Version label;                        // the version without its digest
  std::shared_future<Version> version;  // ready once the digest checks have ended
};

/// What a consumer wants to have captured.
struct CaptureRequest {
  const GlobalModel* global = nullptr;  // null if it needs no capture
  SharedSchema schema;
  bool needs_snapshot = false;  // otherwise the digests are enough
  DeltaRequest delta;
  EarlyTaker take_early;  // may be null
  /// A store needs every delta to be against the capture before, and so needs that capture kept.
  bool is_for_store = false;
};

/// The engines with receivers (FleetConsumer), the engines that take whole tensors
/// (GatheredDelivery), the store (StoreConsumer) and the checkpoint folder (Saver) are each a
/// consumer.
///
/// Every rank has the same consumers, and calls them in the same order, on the caller's thread. In
/// each call, the publisher collects every `request`, captures once for all requests that are
/// alike, runs each `check`, and then calls `take`. If any of that fails for one consumer, no
/// consumer of the same `part` takes the version. Only the fleet may take it earlier, as
/// `sends_during_capture` in decisions.h decides.
class Consumer {
 public:
  Consumer() = default;
  virtual ~Consumer() = default;
  Consumer(const Consumer&) = delete;
  Consumer& operator=(const Consumer&) = delete;

  /// The part of the Update that this consumer reports to.
  virtual Update::Part part() const { return Update::kServing; }

  /// `request`, `take` and `preview` are collective.
  virtual CaptureRequest request(const PublishCall& call) = 0;
  /// Throws to refuse a version whose digests are known already.
  virtual void check(const PublishCall& /*call*/, const HeldVersion& /*captured*/) const {}
  /// Takes the version, and finishes its part of the Update, now or from another thread. Without a
  /// snapshot it must be done when it returns. `captured` is null if no capture was requested.
  virtual void take(const PublishCall& call, std::shared_ptr<const HeldVersion> captured) = 0;
  /// Adds what it would do with a version.
  virtual void preview(const GlobalModel& /*global*/, Preview& /*preview*/) {}

  /// Adds what the other ranks must know at the start of a call.
  virtual void add_status(RankStatus& /*status*/) const {}
  /// Waits for the work that `take` has left running. That work has its own deadlines.
  virtual void wait() {}
  /// Frees the memory that is kept for the next version.
  virtual void release() {}
  /// Called as the publisher closes. If `leaves`, it closes cleanly and gives its engines up.
  virtual void disconnect(bool /*leaves*/) {}
};

}  // namespace weightsync::trainer_side
