#include "server_side/coordinator/coordinator.h"

#include "sync/net/socket.h"

namespace weightsync::server_side {
namespace {

constexpr int kMostSenders = 1024;
constexpr size_t kMostFencedShown = 16;
constexpr const char* kPlanMismatch = "the plan does not fit the engine's slots";

void require_valid_leaders(const std::vector<size_t>& leaders, const Manifest& tensors) {
  bool valid = leaders.size() == tensors.size();
  for (size_t i = 0; valid && i < tensors.size(); ++i) {
    const size_t leader = leaders[i];
    valid = leader <= i && leaders[leader] == leader && tensors[leader].shape == tensors[i].shape &&
            tensors[leader].dtype == tensors[i].dtype;
  }
  if (!valid) throw Error(kPlanMismatch);
}

}  // namespace

Coordinator::Coordinator(WorkerGroup workers, Options options)
    : workers_(std::move(workers)),
      options_(std::move(options)),
      hash_(Hasher()
                .add(manifest_hash(options_.declared->tensors))
                .add(dump_json(layout_json(options_.declared->layout, options_.declared->tensors)))
                .add(config_hash(options_.config))
                .hex()),
      instance_(random_key()) {
  // Several workers need time to be told of a failure.
  const auto answer = [this](auto call, auto method) {
    handle(call, [this, method](const auto& request, Deadline deadline) {
      return (this->*method)(request, workers_.size() > 1 ? before_cleanup(deadline) : deadline);
    });
  };
  answer(calls::kStatus, &Coordinator::status);
  answer(calls::kSlots, &Coordinator::slots);
  answer(calls::kWatch, &Coordinator::watch);
  answer(calls::kVerify, &Coordinator::verify);
  answer(calls::kOpen, &Coordinator::open);
  answer(calls::kAttach, &Coordinator::attach);
  answer(calls::kOpenPeer, &Coordinator::open_peer);
  answer(calls::kDialPeer, &Coordinator::dial_peer);
  answer(calls::kAttachPeer, &Coordinator::attach_peer);
  handle(calls::kStaging, [this](const StagingForecastRequest& request, Deadline deadline) {
    return workers_.ask(worker_calls::kStaging, request, deadline);
  });
  answer(calls::kReceive, &Coordinator::receive);
  answer(calls::kStage, &Coordinator::stage);
  answer(calls::kCommit, &Coordinator::commit);
  answer(calls::kRenew, &Coordinator::renew);
  answer(calls::kAbort, &Coordinator::abort);
  answer(calls::kRelease, &Coordinator::release);
  answer(calls::kLeave, &Coordinator::leave);
  answer(calls::kRestage, &Coordinator::restage);
  answer(calls::kHold, &Coordinator::hold);
  answer(calls::kRollback, &Coordinator::rollback);
  answer(calls::kAbortRollback, &Coordinator::abort_rollback);
  answer(calls::kOfferDownload, &Coordinator::offer_download);
  answer(calls::kDownload, &Coordinator::download);
  handle(calls::kProbe, [this](const ProbeRequest& request, Deadline deadline) {
    if (request.worker >= workers_.size()) throw Error(cat("there is no worker ", request.worker));
    return workers_.ask_one(request.worker, worker_calls::kProbe, request.key, deadline);
  });
}

std::string Coordinator::fault() {
  try {
    const std::vector<std::string> faults =
        workers_.ask(worker_calls::kStatus, {}, after(2 * kReplySeconds));
    for (size_t worker = 0; worker < faults.size(); ++worker) {
      if (!faults[worker].empty()) return workers_.prefix(worker) + faults[worker];
    }
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

bool Coordinator::awaits_first_version() const {
  return options_.waits_for_version && !workers_.own().gate().state().version;
}

std::string Coordinator::why_not_ready() {
  const std::string broken = fault();
  return broken.empty() && awaits_first_version() ? "the engine waits for its first version"
                                                  : broken;
}

void Coordinator::close() {
  workers_.tell(worker_calls::kRetire, {});
  const std::lock_guard lock(update_mutex_);
  if (pending_) abort_update(kAborted);
}

Json Coordinator::status(const Empty& /*request*/, Deadline /*deadline*/) {
  const std::string broken = fault();
  const Gate::State gate = workers_.own().gate().state();
  Json status = history_.status(gate.version);
  status["state"] = !broken.empty() ? "broken"
                    : gate.closed   ? "swapping"
                    : staging_      ? "staging"
                                    : "serving";
  status["swap"] = name_of(workers_.own().swap_mode());
  status["workers"] = workers_.size();
  status["trainer_connected"] =
      workers_.own().sessions().has_live_trainer() || !watch_lease_.live_trainer().empty();
  const TrainerClaim holder = workers_.own().sessions().holder();
  status["trainer"] = holder.incarnation.empty()
                          ? Json()
                          : Json{{"incarnation", holder.incarnation},
                                 {"started", holder.started},
                                 {"run_id", holder.run_id},
                                 {"replaces", workers_.own().sessions().fenced(kMostFencedShown)}};
  if (!status["previous"].is_null() && workers_.own().is_previous_overwritten())
    status["previous"]["held"] = false;
  status["instance"] = instance_;
  status["clock"] = clock_reading();
  status["ready"] = broken.empty() && !awaits_first_version();
  if (!broken.empty()) status["last_error"] = broken;
  if (options_.follow_status) status["follow"] = options_.follow_status();
  if (options_.relay.amend_status) options_.relay.amend_status(status);
  return status;
}

Json Coordinator::watch(const WatchRequest& request, Deadline deadline) {
  const std::string unacknowledged = watch_lease_.renew(request.sender, request.acknowledges);
  Json answer = status({}, deadline);
  answer["link"] = workers_.own().sessions().link_of(request.sender);
  if (!unacknowledged.empty()) answer["acknowledge"] = unacknowledged;
  return answer;
}

void Coordinator::advance_to(const VersionOrder& order) {
  if (history_.advance_to(order) && order.overrides > 0)
    watch_lease_.await_acknowledgement(after(kWatchLease));
}

SlotsAnswer Coordinator::slots(const Empty& /*request*/, Deadline /*deadline*/) {
  const std::optional<Version> served = workers_.own().gate().state().version;
  return {.tensors = options_.declared->tensors,
          .layout = options_.declared->layout,
          .rules = options_.rules,
          .config = config_json(options_.config),
          .has_loader = workers_.own().has_loader(),
          .hash = hash_,
          .instance = instance_,
          .clock = clock_reading(),
          .holder = workers_.own().sessions().holder().incarnation,
          .serves = serving_sentence(),
          .version_id = served ? served->id() : "",
          .localities = options_.localities};
}

std::shared_ptr<const EngineLayout> Coordinator::layout_with(const Manifest& offered) const {
  if (offered.empty()) return options_.declared;
  if (!workers_.own().has_loader()) throw Error(kPlanMismatch);
  Manifest tensors = options_.declared->tensors;
  tensors.insert(tensors.end(), offered.begin(), offered.end());
  check_names(tensors);
  return std::make_shared<EngineLayout>(
      tensors,
      with_whole_tensors(options_.declared->layout, tensors, options_.declared->tensors.size()));
}

void Coordinator::require_admissible(const Credentials& credentials) const {
  workers_.own().sessions().require_admissible(credentials);
  require_current(credentials);
  const std::string watcher = watch_lease_.live_trainer();
  if (!credentials.claims() && !credentials.force && !watcher.empty() &&
      watcher != credentials.sender)
    throw Error(Error::kFenced, kHasLiveTrainer);
}

void Coordinator::require_current(const Credentials& credentials) const {
  if (!credentials.catches_up()) return;
  if (!credentials.order) throw Error("a catch-up must give its version's place in the order");
  if (credentials.order->precedes(history_.order()))
    throw Error("the engine has had a later version");
}

OpenAnswer Coordinator::open_session(const OpenRequest& request, const StoreReadRequest* read,
                                     Deadline deadline) {
  if (request.slots_hash != hash_)
    throw Error("the plan was made for other slots than the engine's");
  if (request.senders < 1 || request.senders > kMostSenders)
    throw Error(cat("an engine takes 1 to ", kMostSenders, " senders"));
  const auto is_possible = [&](int near) { return near >= 0 && near <= request.senders; };
  const bool is_mixed = read == nullptr && transport_to_open(request.transport).is_mixed();
  if (request.near_senders.size() != (is_mixed ? workers_.size() : 0) ||
      !std::ranges::all_of(request.near_senders, is_possible)) {
    throw Error("the counts of senders do not fit the engine's workers");
  }
  const std::vector<size_t>& leaders = request.leaders;
  const auto engine_layout = layout_with(request.offered);
  require_valid_leaders(leaders, engine_layout->tensors);
  const std::set<size_t> kept(request.kept.begin(), request.kept.end());
  for (const size_t tensor : kept) {
    if (tensor >= leaders.size() || leaders[tensor] != tensor) throw Error(kPlanMismatch);
  }
  for (size_t i = 0; !kept.empty() && i < leaders.size(); ++i) {
    if (leaders[i] != i && kept.contains(leaders[i])) throw Error(kPlanMismatch);
  }

  require_admissible(request.credentials);

  OpenAnswer opened{.session = random_key(), .swaps_in_place = is_in_place()};
  const auto offer_for = [&](size_t worker) {
    const std::vector<Slice>& slots = engine_layout->layout[worker];
    WorkerOpen offer{request, opened.session};
    offer.request.leaders = leaders_among(slots, leaders);
    if (!request.near_senders.empty()) offer.request.near_senders = {request.near_senders[worker]};
    offer.request.kept.assign(kept.begin(), kept.end());
    if (read != nullptr) offer.from_store = {read->anchor, read->reads_anchor, read->deltas};
    for (size_t i = 0; i < slots.size(); ++i) {
      if (kept.contains(slots[i].tensor)) offer.kept_slots.push_back(i);
      if (read == nullptr) continue;
      offer.from_store->sources.push_back(offer.request.leaders[i] == i
                                              ? read->sources.at(slots[i].tensor)
                                              : StoreReadRequest::kNoSource);
    }
    return offer;
  };
  const auto answers = workers_.ask_each(worker_calls::kOpen, offer_for, deadline);
  for (size_t worker = 0; worker < answers.size(); ++worker) {
    if (!answers[worker].refusal.empty())
      return {.refusal = workers_.prefix(worker) + answers[worker].refusal};
    opened.addresses.push_back(answers[worker].addresses.at(0));
  }
  return opened;
}

Empty Coordinator::attach(const SessionId& session, Deadline deadline) {
  try {
    workers_.ask(worker_calls::kAccept, session.key, deadline);
    // The staged version may be a dead trainer's snapshot, whose memory the new trainer needs.
    if (const std::unique_lock lock(update_mutex_, std::try_to_lock);
        lock && pending_ && !pending_->session.empty() &&
        !workers_.own().sessions().has(pending_->session)) {
      abort_update(kAborted);
    }
    workers_.ask(worker_calls::kJoin, session, deadline);
  } catch (const std::exception&) {
    workers_.tell(worker_calls::kEnd, session.key);
    throw;
  }
  return {};
}

std::unique_lock<std::timed_mutex> Coordinator::try_lock(Deadline deadline,
                                                         const std::string& rollback) {
  std::unique_lock lock(update_mutex_, deadline.time());
  const auto is_free = [&] { return !is_held_ || pending_->rollback == rollback; };
  if (lock && !hold_changed_.wait_until(lock, deadline.time(), is_free)) lock.unlock();
  return lock;
}

// While this lock is held, the weights do not change and `history_` describes them.
std::unique_lock<std::timed_mutex> Coordinator::lock_between_updates(Deadline deadline,
                                                                     const std::string& rollback) {
  auto lock = try_lock(deadline, rollback);
  if (!lock) throw Error("an update is in progress; try again");
  return lock;
}

std::shared_ptr<const ServedVersion> Coordinator::served_to_export() const {
  if (workers_.size() > 1 || workers_.own().has_loader())
    throw Error("only an engine with no workers and no loader can send its weights");
  if (!workers_.own().gate().state().version) throw Error("it has no version to hand on");
  return history_.served();
}

PeerDownload Coordinator::offer_download(const Empty& /*request*/, Deadline /*deadline*/) {
  served_to_export();
  return workers_.own().offer_download();
}

DownloadedVersion Coordinator::download(const PeerDownload& download, Deadline deadline) {
  const auto lock = lock_between_updates(deadline);
  const std::shared_ptr<const ServedVersion> served = served_to_export();
  if (pending_ && pending_->may_have_written) throw Error("an update is in progress; try again");
  workers_.own().download(download, deadline);
  return {served->version.step, served->digests};
}

Json Coordinator::verify(const Empty& /*request*/, Deadline deadline) {
  const auto lock = lock_between_updates(deadline);
  const Digests digests =
      options_.declared->digests_in(workers_.ask(worker_calls::kHash, false, deadline));
  Json reply = slots({}, deadline);
  reply.update(version_json(workers_.own().gate().state().version));
  reply["slots"] = options_.declared->tensors;  // operators read it, so it is a plain list here
  reply["digests"] = digests;
  reply["changed"] = Json::array();
  const std::shared_ptr<const ServedVersion> served = history_.served();
  for (size_t i = 0; served && i < served->digests.size(); ++i) {
    if (!served->digests[i].empty() && !digests.at(i).empty() && digests[i] != served->digests[i])
      reply["changed"].push_back(options_.declared->tensors[i].name());
  }
  return reply;
}

Error Coordinator::with_state(const std::exception& cause) const {
  std::string text = cause.what();
  // A relay's error message already says what its engines serve.
  if (!options_.relay.amend_status)
    text += cat(text.ends_with('.') || text.ends_with('?') ? " " : ". ", serving_sentence());
  return {restated(cause).kind(), text};
}

std::string Coordinator::serving_sentence() const {
  const Gate::State gate = workers_.own().gate().state();
  if (!gate.fault.empty()) return "The engine serves nothing until the next version repairs it.";
  return gate.version ? cat("The engine serves step ", gate.version->step, ".")
                      : "The engine serves the weights that it started with.";
}

}  // namespace weightsync::server_side
