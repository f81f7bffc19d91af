// The two-phase commit that delivers one version to the engines that have receivers.
#pragma once

#include "sync/delivery/fan_out.h"
#include "sync/delivery/link_deadlines.h"
#include "sync/delivery/payload.h"
#include "sync/delivery/quorum.h"
#include "sync/protocol/messages.h"
#include "weightsync/report.h"

namespace weightsync {

/// One captured version that is to be delivered.
struct Delivery {
  std::shared_ptr<const HeldVersion> held;
  /// The fields that the control calls share. The transaction adds the session, and the version's
  /// digest once that is known.
  UpdateRequest request;
  std::shared_future<Version> version;  // ready once the digests are known
  Json adapter;                         // as StageRequest::adapter
  /// For a version with no snapshot: becomes ready when `UpdateTransaction::stream` has ended.
  std::shared_future<void> streamed;
  VersionOrder order;          // the version's place in the order; only for a catch-up
  bool was_committed = false;  // whether any engine has committed it; only for a catch-up
};

/// Stages a version on all engines, and then commits it on all. Every rank has its own transaction,
/// and makes the same calls on it, in this order:
///   1. `drop_lost_engines`, if the version has waited behind another one.
///   2. `start`. For a version with no snapshot, `stream` runs at the same time as `stage` instead.
///   3. `stage`, which returns when the engines hold the version.
///   4. `commit` or `abort`.
/// `deliver` does steps 3 and 4. Within a step, the engines are called in parallel.
///
/// A failure closes only the link on which it happened. All ranks agree on which links have failed,
/// and the transaction goes on as long as `required` engines remain.
class UpdateTransaction {
 public:
  /// The engines that take part, and how many of them must succeed.
  struct Participants {
    std::vector<EngineLink*> links;  // must outlive the transaction, which changes their leases
    /// Engines that miss this version, and why.
    std::vector<EngineFailure> absent;
    size_t listed = 0;  // includes engines with no link, which get whole tensors later
    size_t required = 0;
    std::optional<bool> delta = false;  // if unset, deltas are used where they are faster
    /// Runs in `deliver`, between stage and commit. If it throws, no engine commits.
    std::function<void()> before_commit;
    FanOutPolicy fan_out;
    ServingPeers serving;  // only for a catch-up
  };
  /// An engine times out once it has made no progress for `timeout` seconds.
  UpdateTransaction(Participants participants, Delivery delivery, double timeout,
                    LinkDeadlines::MayRenew may_renew = nullptr);

  const Delivery& delivery() const { return delivery_; }
  /// The engines that have neither failed nor committed.
  const std::vector<EngineLink*>& links() const { return participants_.links; }
  const std::vector<EngineFailure>& absent() const { return participants_.absent; }

  /// Collective. For a version that has waited behind another one: drops the engines whose
  /// connections were lost meanwhile.
  void drop_lost_engines(SocketGroup& socket_group);
  /// Starts sending the snapshot, and never waits for an engine. `pooled` is as in Shipment.
  void start(const std::vector<uint64_t>& pooled);
  /// Returns a future for each link that sends by kernel. It becomes ready once this rank's kernels
  /// for that link have ended, or the transaction is destroyed. Call it once, before `stage`.
  std::vector<std::future<void>> kernel_sends();
  /// Collective. Replaces `start` for a version with no snapshot: captures and sends it bucket by
  /// bucket, while another thread is in `stage`.
  void stream();

  /// Collective. Both `stage` and `commit` throw unless enough engines succeed.
  void stage(SocketGroup& socket_group);
  std::vector<EngineReport> commit(SocketGroup& socket_group);
  /// Collective. Stages and commits, and reports how long each phase took.
  Report deliver(SocketGroup& socket_group);
  /// Discards the staged version. If an engine misses this call, the next version replaces what the
  /// engine has staged.
  void abort();

 private:
  using Failures = std::vector<std::exception_ptr>;
  using Results = LinkDeadlines::Results;

  bool can_spare_one() const {
    return participants_.listed - participants_.absent.size() > participants_.required;
  }
  void require_enough() const;
  UpdateRequest request_for(const EngineLink& link, const Version& version) const;
  void ship(EngineLink& link);
  /// Collective. Agrees for each link on whether deltas are sent, and starts sending. `start`
  /// leaves the links that may get deltas to this function.
  void agree_and_send(SocketGroup& socket_group, const std::vector<EngineLink*>& links);
  /// Stages the version on one engine. On the rank that controls the engine, returns the tensors
  /// that the engine wants again in full.
  std::vector<size_t> stage_on(EngineLink& link, const PeerRoute& route);
  /// Returns what the workers have done with this rank's last shipments.
  FanOut::OfferAnswers answers_of(const EngineLink& link) const;
  /// Collective. Stages on every engine, and resends the tensors that an engine could not rebuild
  /// from a delta, or has got wrong from a peer.
  Results stage_on_all(SocketGroup& socket_group);
  /// After a commit, records whether the engine's next version may be a delta against this one. If
  /// delta=True was asked for and is not possible, returns the reason.
  std::optional<std::string> update_delta_base(EngineLink& link, bool wants_full) const;
  void end_lease(EngineLink& link) const;
  /// Collective. Drops each link that has failed on any rank, and returns the dropped links.
  std::vector<EngineLink*> drop_failed_links(SocketGroup& socket_group, const Results& results);
  Failures on_each_link(const std::function<void(EngineLink&, size_t)>& step) const;

  Participants participants_;
  Delivery delivery_;
  double timeout_;
  LinkDeadlines deadlines_;
  FanOut fan_out_;
  std::vector<uint64_t> pooled_;
  std::shared_ptr<const Fd> check_table_;                // as in Shipment
  std::map<const EngineLink*, EnginePayload> payloads_;  // filled by `start`
  /// Each promise is destroyed to make its future ready.
  std::map<const EngineLink*, std::optional<std::promise<void>>> kernel_sends_;
};

}  // namespace weightsync
