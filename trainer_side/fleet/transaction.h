// Takes one version to the engines: it stages it on all, and then commits it on all. Every rank has
// one, and makes the same calls on it. A failure ends only the links that it was on.
#pragma once

#include "sync/protocol/version.h"
#include "trainer_side/fleet/payload.h"
#include "trainer_side/fleet/quorum.h"
#include "trainer_side/report/update.h"

namespace weightsync::trainer_side {

/// How much longer ranks wait for each other than for an engine, so that its failure reaches all.
constexpr double kGraceSeconds = 5;

struct Delivery {
  std::shared_ptr<const Captured> captured;
  uint64_t sequence = 0;
  std::shared_future<Version> version;  // follows the capture's verdict
  Json notes;                           // for the engines, in every call
  /// With no snapshot: ready once `stream` has ended.
  std::shared_future<void> streamed;
  VersionOrder order;          // these two are for a catch-up
  bool was_committed = false;  // by any engine
};

class UpdateTransaction {
 public:
  struct Participants {
    std::vector<Link*> links;  // which must stay, and whose leases it changes
    std::vector<EngineFailure> absent;
    size_t listed = 0;  // with engines that have no links, and take their turns later
    size_t required = 0;
    std::string incarnation;
    std::optional<bool> delta = false;  // as the publisher's
    /// Runs between the two steps of `deliver`. If it throws, no engine commits.
    std::function<void()> before_commit;
  };
  UpdateTransaction(Participants participants, Delivery delivery, double timeout)
      : participants_(std::move(participants)), delivery_(std::move(delivery)), timeout_(timeout) {}

  const Delivery& delivery() const { return delivery_; }
  const std::vector<EngineFailure>& absent() const { return participants_.absent; }

  /// Collective. For a version that has waited behind another: leaves out what that one has lost.
  void drop_lost_engines(SocketGroup& socket_group);
  /// It never waits for an engine. If a transport sends by kernel, it is for the trainer's thread.
  void start(const std::vector<uint64_t>& pooled);
  /// Collective. In place of `start`, for a version with no snapshot, while `stage` runs.
  void stream();

  /// These two are collective, and throw unless enough engines have done their part.
  void stage(SocketGroup& socket_group);
  std::vector<EngineReport> commit(SocketGroup& socket_group, Deadline deadline);
  /// Both, with their times.
  Report deliver(SocketGroup& socket_group);
  /// In place of `commit`. If an engine misses it, the next version replaces what it has staged.
  void abort();

 private:
  using Failures = std::vector<std::exception_ptr>;

  bool can_spare_one() const {
    return participants_.listed - participants_.absent.size() > participants_.required;
  }
  void require_enough() const;
  /// Only the rank that makes the engine's control calls gets an answer.
  Json call(const Link& link, const std::string& name, Json body, Deadline deadline) const;
  void ship(Link& link);
  /// Collective. Ships what `start` has left.
  void settle_and_ship(SocketGroup& socket_group, const std::vector<Link*>& links);
  /// Returns the engine's answer, as `call` does.
  Json stage_on(Link& link) const;
  /// Collective. Sends again what an engine could not make of a delta.
  Failures stage_on_all(SocketGroup& socket_group);
  /// Of an engine that has committed. Returns why it takes no delta, if one was asked for.
  std::optional<std::string> note_base(Link& link, bool wants_full) const;
  void end_lease(Link& link) const;
  /// Collective. Leaves behind each link that has failed on any rank, and returns those.
  std::vector<Link*> leave_behind(SocketGroup& socket_group, const Failures& failures);
  Failures on_each_link(const std::function<void(Link&, size_t)>& step) const;

  Participants participants_;
  Delivery delivery_;
  double timeout_;
  Deadline deadline_ = after(timeout_);
  std::vector<uint64_t> pooled_;
  std::map<const Link*, EnginePayload> payloads_;  // from `start` on
};

}  // namespace weightsync::trainer_side
