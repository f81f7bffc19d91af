// Runs the steps of a delivery on all engines, and lets each engine take as long as it makes
// progress.
#pragma once

#include "sync/collective/socket_group.h"
#include "sync/delivery/link.h"

namespace weightsync {

/// Each link has a renewable deadline, which is the same on all ranks. During a long step, the rank
/// that controls an engine calls `renew` on it at intervals, and the ranks share the answers. A
/// step that ends within one interval makes no such call.
class LinkDeadlines {
 public:
  /// Optional. It is called whenever some engine has made progress. If it returns false, no
  /// deadline is renewed for that progress.
  using MayRenew = std::function<bool()>;
  /// With `in_lockstep`, no link can go on without the others, so any link's progress renews all
  /// deadlines.
  LinkDeadlines(const std::vector<EngineLink*>& links, double timeout, bool in_lockstep,
                MayRenew may_renew);

  /// Any thread may call this.
  Deadline of(const EngineLink& link) const { return links_.at(&link).deadline; }
  /// Gives every link its whole timeout again.
  void restart();

  struct Results {
    std::vector<std::exception_ptr> failures;  // on this rank
    std::vector<bool> has_failed;              // on any rank
  };
  /// Collective. Runs `step` on all of `links` in parallel, and waits for all ranks. The steps may
  /// set `outcomes`, each of which is then replaced with its maximum over the ranks.
  Results run(SocketGroup& socket_group, const std::vector<EngineLink*>& links,
              const std::function<void(EngineLink&, size_t)>& step,
              std::span<int64_t> outcomes = {});

 private:
  struct Renewable {
    std::shared_ptr<LastProgress> progress;
    Deadline deadline;
  };

  std::map<const EngineLink*, Renewable> links_;
  double timeout_;
  bool in_lockstep_;
  MayRenew may_renew_;
};

}  // namespace weightsync
