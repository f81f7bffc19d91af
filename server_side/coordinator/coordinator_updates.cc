// The Coordinator's calls that change which version is staged or served.
#include "server_side/coordinator/coordinator.h"
#include "sync/base/log.h"

namespace weightsync::server_side {
namespace {

VersionOrder order_of(const Version& version, const Credentials& credentials,
                      const VersionOrder& served) {
  if (credentials.is_trainer())
    return {credentials.incarnation, credentials.started, version.sequence};
  if (credentials.catches_up()) return *credentials.order;
  return later_of(served.overridden(), credentials.order.value_or(VersionOrder()));
}

History::Source source_of(const Credentials& credentials) {
  if (credentials.kind != SessionKind::kPush) return History::kTrainer;
  return credentials.rollback.empty() ? History::kPush : History::kRollback;
}

}  // namespace

void Coordinator::activate(const Session& session, Deadline deadline) {
  if (!workers_.own().sessions().is_idle(session.key)) return;
  // Wait for a held rollback to end. Activation would end the rollback's session, while other
  // engines may be committing it.
  if (is_held_) lock_between_updates(deadline, session.credentials.rollback);
  const std::unique_lock lock(activation_mutex_, deadline.time());
  if (!lock) throw Error("another trainer is still taking the engine over");
  require_admissible(session.credentials);
  workers_.ask(worker_calls::kActivate, session.key, deadline);
}

Deadline Coordinator::renewable(const SessionId& session, Deadline deadline) const {
  return deadline.renewed_by(workers_.own().sessions().find(session)->acknowledged);
}

// The coordinator's deadline moves only once every worker's has, so it never takes a worker that
// has timed out for one that is still paused.
bool Coordinator::renew(const RenewRequest& request, Deadline deadline) {
  const Clock::time_point last = Clock::now() - Clock::duration_of(request.idle_seconds);
  const std::shared_ptr<Session> session = workers_.own().sessions().find(request.session);
  const auto answers = workers_.ask(worker_calls::kRenew, request, deadline);
  session->acknowledged->note(last);
  return std::ranges::any_of(answers, &WorkerProgress::has_progressed);
}

void Coordinator::update(const SessionId& id, Deadline deadline,
                         const std::function<void(const Session&)>& step) {
  const Sessions& sessions = workers_.own().sessions();
  const std::shared_ptr<Session> session = sessions.find(id);
  workers_.own().cancel_peer_export();
  const Credentials& credentials = session->credentials;
  std::unique_lock<std::timed_mutex> lock;
  try {
    activate(*session, deadline);
    lock = try_lock(deadline, credentials.rollback);
    if (!lock) throw Error("another update is still in progress");
    sessions.find({session->key, credentials.incarnation});  // it may have ended meanwhile
    step(*session);
  } catch (const std::exception& cause) {
    std::optional<Error> takeover;  // the session's own error, if any, explains more than `cause`
    try {
      sessions.find({session->key, credentials.incarnation});
    } catch (const Error& error) {
      takeover = error;
    }
    workers_.tell(worker_calls::kEnd, session->key);
    if (lock) staging_ = false;
    if (lock && pending_ && pending_->session == session->key)
      abort_update(
          cat(is_in_place() ? "an update in place" : "a swap", " failed (", cause.what(), ")"));
    history_.note_failure(cause.what());
    const Error failure = with_state(cause);
    log::warning("an update has failed: ", failure.what());
    throw takeover.value_or(failure);
  }
}

// Makes `version` the pending version, and aborts any other that was not committed.
void Coordinator::begin(const Version& version, const Session& session) {
  const Credentials& credentials = session.credentials;
  require_current(credentials);
  const bool is_same_attempt =
      is_held_ || (pending_ && pending_->session == session.key && pending_->digests.empty() &&
                   pending_->version.sequence == version.sequence);
  if (!is_same_attempt) {
    if (pending_) abort_update(kAborted);
    ++attempt_;
    pending_.emplace(Pending{.rollback = credentials.rollback});
  }
  pending_->version = version;
  pending_->session = session.key;
  pending_->order = order_of(version, credentials, history_.order());
  pending_->digests.clear();
  history_.note_previous_gone();
  staging_ = true;
}

Coordinator::Pending Coordinator::take_pending() {
  is_held_ = false;
  hold_changed_.notify_all();
  return *std::exchange(pending_, std::nullopt);
}

void Coordinator::abort_update(const std::string& reason) {
  // A single worker is not told to invalidate: it knows exactly whether it has written anything.
  const Pending pending = take_pending();
  history_.note_unstaged();
  const bool invalidates = workers_.size() > 1 && (pending.may_have_written ||
                                                   Clock::now() >= pending.workers_time_out_at);
  workers_.tell(worker_calls::kAbort, {attempt_, reason, invalidates});
}

// All workers must stop after the same number of pins (see Gate). Each round tells them the highest
// count seen so far, until no worker reports a higher one.
void Coordinator::pause(const UpdateRequest& request, Deadline deadline) {
  const Deadline pins_by =
      after(std::min(request.drain_timeout, options_.swap_timeout.value_or(request.drain_timeout)));
  const double commit_delay = pending_->arrives_in_place ? request.commit_delay : 0;
  pending_->workers_time_out_at = extended(deadline, commit_delay + kGraceSeconds / 2);
  for (int64_t pins = 0;;) {
    const PauseStep step{{attempt_, request}, pins, seconds_until(pins_by)};
    pins = std::max(pins, std::ranges::max(workers_.ask(worker_calls::kPause, step, deadline)));
    if (step.pins == pins || workers_.size() == 1) return;
    if (Clock::now() >= std::min(pins_by, deadline))
      throw Error("the swap gave up, as new pins kept coming within open ones. Pin for less long");
  }
}

// Checks that the tensors which the engine keeps equal the trainer's. An adapter is only valid on
// the base model that it was trained on, and with the same settings.
void Coordinator::require_base(const Session& session, const Digests& digests,
                               Deadline deadline) const {
  if (workers_.own().has_loader()) return;  // only the loader knows what the engine holds
  const Manifest& tensors = options_.declared->tensors;
  // An empty digest means that the version lacks the tensor: it belongs to an idle adapter, or is
  // never written.
  const auto is_idle = [&](size_t i) { return digests[i].empty(); };
  if (std::ranges::all_of(session.kept, is_idle)) return;
  const Digests found =
      options_.declared->digests_in(workers_.ask(worker_calls::kHash, true, deadline));
  for (const size_t i : session.kept) {
    if (is_idle(i) || found[i] == digests[i]) continue;
    const TensorInfo& tensor = tensors[i];
    throw Error(
        Error::kMismatch,
        tensor.role == Role::kAdapter
            ? cat(tensor.name(), " differs from the trainer's. Give both adapters one config")
            : cat(tensor.name(),
                  " differs from the trainer's, so the engine does not hold "
                  "the adapter's own base: it may have been merged into. Load the base "
                  "again, or publish it with adapter=False while the engine's adapter is zero"));
  }
}

Empty Coordinator::receive(const UpdateRequest& request, Deadline deadline) {
  deadline = renewable(request.session, deadline);
  update(request.session, deadline, [&](const Session& session) {
    begin(request.version, session);
    workers_.ask(worker_calls::kReceive, {attempt_, request}, deadline);
    staging_ = false;
  });
  return {};
}

// Steps:
// 1. Make the version pending, and check the tensors that the engine keeps.
// 2. For a full version in place, pause the workers first, since it overwrites the weights.
// 3. Have every worker receive its slices and return their digest sums.
// 4. Add the sums up and compare them with the trainer's digests. A mismatch is an error, except
//    after a delta or from a peer, where the answer lists the tensors to send again in full.
std::vector<size_t> Coordinator::stage(const StageRequest& request, Deadline deadline) {
  const Version& version = request.update.version;
  const Digests& digests = request.digests;
  std::vector<size_t> wrong;
  deadline = renewable(request.update.session, deadline);
  update(request.update.session, deadline, [&](const Session& session) {
    const auto engine_layout = layout_with(session.offered);
    if (digests.size() != engine_layout->tensors.size())
      throw Error("there must be one digest for each tensor");
    Digests arriving = digests;
    for (const size_t i : session.kept) arriving[i] = {};
    if (std::ranges::count(arriving, Digest()) != std::ssize(session.kept))
      throw Error("there must be one digest for each tensor");
    int64_t bytes = engine_layout->full_version_bytes(arriving);
    if (request.delta) bytes = std::clamp<int64_t>(request.delta->bytes, 0, bytes);
    const auto step_for = [&](size_t worker) {
      return StageStep{attempt_,
                       {request.update, engine_layout->digests_for(worker, digests), request.rounds,
                        request.delta, request.adapter},
                       pending_->order};
    };
    const Clock::time_point start = Clock::now();
    begin(version, session);
    require_base(session, digests, deadline);
    if (const auto& loader = workers_.own().loader(); loader && loader->note_digests)
      loader->note_digests({{engine_layout, &engine_layout->tensors}, digests});
    pending_->arrives_in_place = is_in_place() && !request.delta;
    if (pending_->arrives_in_place) pause(request.update, deadline);
    pending_->may_have_written = pending_->arrives_in_place;
    const bool may_be_wrong = request.delta || request.update.route.has_upstream();
    wrong = engine_layout->mismatched(workers_.ask_each(worker_calls::kStage, step_for, deadline),
                                      arriving, !may_be_wrong);
    if (!wrong.empty()) {
      if (!may_be_wrong) throw wrong_digest(engine_layout->tensors[wrong.front()]);
      log::info(request.delta ? "a delta does not fit " : "a peer has sent wrong values of ",
                engine_layout->tensors[wrong.front()].name(), ", so ", wrong.size(),
                " of the tensors are asked for in full");
      abort_update(kAborted);
      staging_ = false;
      return;
    }
    pending_->engine_layout = engine_layout;
    pending_->digests = digests;
    history_.note_staged(version, bytes, seconds_since(start));
    staging_ = false;
  });
  return wrong;
}

CommitAnswer Coordinator::swap_in(const UpdateRequest& request, std::string_view transport_name,
                                  History::Source source, Deadline deadline) {
  pending_->may_have_written = true;
  // The workers are paused, so allow a few more seconds rather than let a timeout leave them on
  // different versions. No worker resumes until all have swapped, or it could begin a batch that
  // another worker then refuses.
  deadline = extended(deadline, std::max(0.0, kGraceSeconds - seconds_until(deadline)));
  const UpdateStep step{attempt_, request};
  const std::vector<SwapResult> results = workers_.ask(worker_calls::kSwap, step, deadline);
  if (workers_.size() > 1 && Clock::now() >= deadline)
    throw Error("worker 0: timed out in its swap, or in on_commit");
  const std::vector<double> pauses =
      workers_.ask(worker_calls::kResume, step, after(kGraceSeconds));
  const auto any = [&](bool SwapResult::* flag) { return std::ranges::any_of(results, flag); };
  const CommitAnswer done{.pause_seconds = std::ranges::max(pauses),
                          .serves_snapshot = any(&SwapResult::serves_snapshot),
                          .staged_on_host = any(&SwapResult::staged_on_host),
                          .wants_full = any(&SwapResult::wants_full),
                          .holds_previous = any(&SwapResult::holds_previous)};
  Pending served = take_pending();
  history_.note_commit({served.version, served.engine_layout, std::move(served.digests)},
                       served.order, source, done, transport_name);
  log::info("serving step ", served.version.step, " (", transport_name, ")");
  for (size_t worker = 0; worker < results.size(); ++worker) {
    const std::string& failure = results[worker].hook_failure;
    if (!failure.empty()) throw Error(workers_.prefix(worker) + failure);
  }
  return done;
}

double Coordinator::load_with(const Credentials& credentials, const Version& version,
                              const std::function<void()>& load, Deadline deadline,
                              double drain_timeout) {
  workers_.own().take_over(credentials);
  const auto lock = try_lock(deadline, "");
  if (!lock) throw Error("another update is still in progress");
  if (pending_) abort_update(kAborted);
  const auto load_or_explain = [&] {
    try {
      load();
    } catch (const std::exception& error) {
      throw restated(error, "its loader failed, and it serves nothing until the next version: ");
    }
  };
  const UpdateRequest request{.version = version, .drain_timeout = drain_timeout};
  pending_ = {.version = version, .order = order_of(version, credentials, {})};
  try {
    workers_.own().stage_load({++attempt_, request}, load_or_explain, deadline);
    pause(request, after(drain_timeout));
    return swap_in(request, "direct", History::kTrainer, deadline).pause_seconds;
  } catch (const std::exception& cause) {
    if (pending_) abort_update(cause.what());
    throw;
  }
}

Empty Coordinator::release(const Empty& /*request*/, Deadline deadline) {
  // Nothing is freed during an update, which may be using the memory.
  if (const std::unique_lock lock(update_mutex_, std::try_to_lock); lock && !pending_) {
    history_.note_previous_gone();
    workers_.ask(worker_calls::kRelease, {}, deadline);
  }
  return {};
}

Empty Coordinator::leave(const Credentials& sender, Deadline deadline) {
  watch_lease_.end(sender.sender);
  workers_.ask(worker_calls::kLeave, sender, deadline);
  if (options_.relay.on_leave) options_.relay.on_leave(sender.incarnation, deadline);
  return {};
}

CommitAnswer Coordinator::commit(const UpdateRequest& request, Deadline deadline) {
  const Version& version = request.version;
  const std::string id = version.id();
  std::optional<CommitAnswer> done;
  const auto is_done = [&] {  // a repeated call changes nothing
    const std::optional<Version> served = workers_.own().gate().state().version;
    done = served && served->id() == id ? history_.outcome_of(version) : std::nullopt;
    return done.has_value();
  };
  if (is_done()) return *done;
  // Whether this version replaces one that another sender may be offering to restarted engines.
  bool overrides = false;
  deadline = renewable(request.session, deadline);
  update(request.session, deadline, [&](const Session& session) {
    if (is_done()) return;
    const Credentials& credentials = session.credentials;
    if (!pending_ || pending_->session != session.key || pending_->digests.empty() ||
        pending_->version.id() != id)
      throw Error("the version is not staged; another update may have replaced it");
    if (!credentials.rollback.empty() && !is_held_) throw Error("the rollback was aborted");
    if (!pending_->arrives_in_place && !is_held_) pause(request, deadline);
    done = swap_in(request, session.transport.name, source_of(credentials), deadline);
    if (credentials.watches)
      watch_lease_.grant(credentials.sender,
                         credentials.catches_up() && credentials.order->overrides == 0);
    overrides = !credentials.is_trainer() && !credentials.watches;
    if (!credentials.is_trainer()) workers_.tell(worker_calls::kEnd, session.key);
  });
  if (overrides) watch_lease_.await_acknowledgement(deadline);
  return done.value();
}

// Needs no live session, because the trainer calls it after a failure, which ends the session.
Empty Coordinator::abort(const UpdateRequest& request, Deadline deadline) {
  const std::unique_lock lock(update_mutex_, deadline.time());
  if (lock && pending_ && pending_->session == request.session.key &&
      pending_->version.sequence == request.version.sequence)
    abort_update(kAborted);
  return {};
}

}  // namespace weightsync::server_side
