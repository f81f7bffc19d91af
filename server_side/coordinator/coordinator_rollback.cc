// The Coordinator's calls that roll back to the previous version.
//
// One engine rolls back with a single `rollback` call. Several engines roll back together with
// three calls, which carry the same random name:
// 1. `restage` verifies the previous version.
// 2. `hold` pauses the engine.
// 3. `rollback` swaps. The caller sends it to no engine until all engines have paused.
// An engine that no longer has the previous version receives it by a push with the same name. The
// push's `stage` and `commit` then replace steps 1 and 3.
#include "server_side/coordinator/coordinator.h"

namespace weightsync::server_side {
namespace {

const std::string& name_in(const RollbackRequest& request) {
  if (request.rollback.empty()) throw Error("a rollback needs a name");
  return request.rollback;
}

}  // namespace

void Coordinator::roll_back_step(const std::function<void()>& step) {
  try {
    step();
  } catch (const std::exception& cause) {
    if (pending_) abort_update(cat("a rollback failed (", cause.what(), ")"));
    throw with_state(cause);
  }
}

void Coordinator::stage_previous(const RollbackRequest& request, Deadline deadline) {
  const std::shared_ptr<const ServedVersion> previous = history_.held_previous();
  if (!request.version_id.empty() && request.version_id != previous->version.id())
    throw Error(cat("that is not the previous version, which is step ", previous->version.step));
  if (pending_) abort_update(kAborted);
  ++attempt_;
  pending_ = {.version = previous->version,
              .rollback = request.rollback,
              .order = history_.order().overridden(),
              .engine_layout = previous->engine_layout,
              .digests = previous->digests};
  roll_back_step([&] {
    const UpdateStep step{attempt_, {.version = previous->version}};
    auto sums = workers_.ask(worker_calls::kRestage, step, deadline);
    if (previous->engine_layout->mismatched(std::move(sums), previous->digests).empty()) return;
    history_.note_previous_gone();
    history_.held_previous();  // throws the error that tells the user what to do
  });
}

Empty Coordinator::restage(const RollbackRequest& request, Deadline deadline) {
  workers_.own().cancel_peer_export();
  const auto lock = lock_between_updates(deadline, name_in(request));
  stage_previous(request, deadline);
  return {};
}

Empty Coordinator::hold(const RollbackRequest& request, Deadline deadline) {
  const std::string& name = name_in(request);
  const Deadline until = after(request.seconds);
  workers_.own().cancel_peer_export();
  const auto lock = lock_between_updates(deadline, name);
  if (!pending_ || pending_->rollback != name) {
    // An engine that swaps in place must pause before its version arrives.
    if (!is_in_place() || !request.before_stage)
      throw Error(cat("another update has replaced the rollback. ", serving_sentence()));
    if (pending_) abort_update(kAborted);
    ++attempt_;
    pending_ = {.rollback = name};
  }
  roll_back_step([&] { pause({.drain_timeout = seconds_until(deadline)}, until); });
  pending_->held_until = until;
  is_held_ = true;
  hold_changed_.notify_all();
  if (!hold_timer_.joinable())
    hold_timer_ = std::jthread([this](const std::stop_token& stop) { expire_holds(stop); });
  return {};
}

void Coordinator::expire_holds(const std::stop_token& stop) {
  std::unique_lock lock(update_mutex_);
  while (hold_changed_.wait(lock, stop, [&] { return is_held_.load(); })) {
    const Deadline until = pending_->held_until;
    const auto is_over = [&] { return !is_held_ || pending_->held_until != until; };
    if (hold_changed_.wait_until(lock, stop, until.time(), is_over)) continue;
    if (stop.stop_requested()) return;
    abort_update("a rollback was never committed");
  }
}

Json Coordinator::rollback(const RollbackRequest& request, Deadline deadline) {
  const std::string& name = request.rollback;
  workers_.own().cancel_peer_export();
  auto lock = lock_between_updates(deadline, name);
  if (name.empty() || name != last_rollback_) {  // a repeated call changes nothing
    if (name.empty()) {
      stage_previous(request, deadline);
    } else if (!is_held_ || !pending_->session.empty() || pending_->digests.empty()) {
      throw Error(cat("the rollback was aborted. ", serving_sentence()));
    }
    const UpdateRequest update{.version = pending_->version,
                               .drain_timeout = seconds_until(deadline)};
    roll_back_step([&] {
      if (!is_held_) pause(update, deadline);
      swap_in(update, "rollback", History::kRollback, deadline);
    });
    last_rollback_ = name;
  }
  const Version served = history_.served()->version;
  lock.unlock();
  watch_lease_.await_acknowledgement(deadline);
  return version_json(served);
}

Empty Coordinator::abort_rollback(const RollbackRequest& request, Deadline deadline) {
  const std::unique_lock lock(update_mutex_, deadline.time());
  if (lock && pending_ && pending_->rollback == name_in(request)) abort_update(kAborted);
  return {};
}

}  // namespace weightsync::server_side
