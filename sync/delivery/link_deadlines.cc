#include "sync/delivery/link_deadlines.h"

#include <ranges>

#include "sync/base/in_parallel.h"
#include "sync/collective/deferred_error.h"

namespace weightsync {
namespace {

// The `renew` calls to one engine. They run in the background, so that an engine which does not
// answer delays no other.
class RenewCalls {
 public:
  ~RenewCalls() { ended_.raise(); }

  // Does nothing while the last call is unanswered.
  void start(const EngineLink& link, const LastProgress& progress, Deadline deadline) {
    if (!link.engine.control || (call_.valid() && !join(call_, Clock::now()))) return;
    call_ = std::async(
        std::launch::async, [this, &link, deadline, idle = seconds_since(progress.last())] {
          const Interrupt::Scope scope(&ended_);
          failure_of([&] {
            if (ask(link.engine.control, calls::kRenew, {link.session, idle}, deadline))
              has_progressed_ = true;
          });
        });
  }
  // Returns whether the engine has reported progress since the last call of this method.
  bool has_progressed() { return has_progressed_.exchange(false); }

 private:
  Interrupt ended_;
  std::atomic<bool> has_progressed_ = false;
  std::future<void> call_;  // not on a kept thread, as most versions need none
};

// What the ranks combine about each link, by taking the maximum.
enum LinkField : uint8_t { kIsRunning, kHasFailed, kHasProgressed, kLinkFields };

}  // namespace

LinkDeadlines::LinkDeadlines(const std::vector<EngineLink*>& links, double timeout,
                             bool in_lockstep, MayRenew may_renew)
    : timeout_(timeout), in_lockstep_(in_lockstep), may_renew_(std::move(may_renew)) {
  for (const EngineLink* link : links) {
    const auto progress = std::make_shared<LastProgress>();
    links_[link] = {progress, after(timeout).renewed_by(progress)};
  }
}

void LinkDeadlines::restart() {
  for (const auto& [link, renewable] : links_) renewable.progress->note();
}

LinkDeadlines::Results LinkDeadlines::run(SocketGroup& socket_group,
                                          const std::vector<EngineLink*>& links,
                                          const std::function<void(EngineLink&, size_t)>& step,
                                          std::span<int64_t> outcomes) {
  const size_t count = links.size();
  Results results{std::vector<std::exception_ptr>(count), std::vector<bool>(count)};
  std::vector<std::atomic<bool>> has_ended(count);
  std::vector<RenewCalls> renewals(count);
  const Task work = spawn([&] {
    in_parallel(count, [&](size_t i) {
      attempt(results.failures[i], [&] { step(*links[i], i); });
      has_ended[i] = true;
    });
  });
  socket_group.set_timeout(timeout_ + kGraceSeconds);
  while (true) {
    join(work, after(renewal_interval(timeout_)));
    std::vector<int64_t> state(count * kLinkFields + outcomes.size());
    const auto field = [&](size_t i, LinkField which) -> int64_t& {
      return state[i * kLinkFields + which];
    };
    const auto any = [&](LinkField which) {
      return std::ranges::any_of(std::views::iota(size_t{0}, count),
                                 [&](size_t i) { return field(i, which) != 0; });
    };
    for (size_t i = 0; i < count; ++i) {
      field(i, kIsRunning) = has_ended[i] ? 0 : 1;
      field(i, kHasFailed) = field(i, kIsRunning) == 0 && results.failures[i] ? 1 : 0;
      field(i, kHasProgressed) = renewals[i].has_progressed() ? 1 : 0;
    }
    const std::span shared_outcomes = std::span(state).last(outcomes.size());
    if (!any(kIsRunning)) std::ranges::copy(outcomes, shared_outcomes.begin());
    socket_group.max(state);
    if (!any(kIsRunning)) {
      std::ranges::copy(shared_outcomes, outcomes.begin());
      for (size_t i = 0; i < count; ++i) results.has_failed[i] = field(i, kHasFailed) != 0;
      return results;
    }

    const bool has_any_progressed = any(kHasProgressed);
    if (has_any_progressed && may_renew_ && !may_renew_()) continue;
    for (size_t i = 0; i < count; ++i) {
      if (field(i, kHasFailed) != 0) continue;
      const auto& [progress, deadline] = links_.at(links[i]);
      // An engine that has done its step may be paused, and must go on waiting for the others.
      const bool waits_for_others = in_lockstep_ || field(i, kIsRunning) == 0;
      if (waits_for_others ? has_any_progressed : field(i, kHasProgressed) != 0) progress->note();
      renewals[i].start(*links[i], *progress, deadline.time());
    }
  }
}

}  // namespace weightsync
