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
      layout_json_(layout_json(options_.declared->layout, options_.declared->tensors)),
      hash_(Hasher()
                .add(manifest_hash(options_.declared->tensors))
                .add(dump_json(layout_json_))
                .add(config_hash(options_.config))
                .hex()),
      instance_(random_key()) {}

const std::map<std::string, Coordinator::Call>& Coordinator::handlers(bool with_body) {
  static const std::map<std::string, Call> kReads{{"", &Coordinator::status},
                                                  {"slots", &Coordinator::slots}};
  static const std::map<std::string, Call> kActions{
      {"open", &Coordinator::open},         {"attach", &Coordinator::attach},
      {"receive", &Coordinator::receive},   {"stage", &Coordinator::stage},
      {"commit", &Coordinator::commit},     {"abort", &Coordinator::abort},
      {"verify", &Coordinator::verify},     {"release", &Coordinator::release},
      {"rollback", &Coordinator::rollback}, {"leave", &Coordinator::leave},
      {"lend", &Coordinator::lend},         {"send", &Coordinator::send},
      {"probe", &Coordinator::probe},       {"watch", &Coordinator::watch},
      {"restage", &Coordinator::restage},   {"hold", &Coordinator::hold}};
  return with_body ? kActions : kReads;
}

bool Coordinator::has_call(const std::string& call, bool with_body) const {
  return handlers(with_body).contains(call);
}

Json Coordinator::answer(const std::string& call, const Json& body) {
  return (this->*handlers(!body.is_null()).at(call))(body);
}

std::string Coordinator::fault() {
  try {
    const std::vector<std::string> faults = workers_.ask(calls::kStatus, {}, after(2));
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
  workers_.tell(calls::kRetire, {});
  const std::lock_guard lock(update_mutex_);
  if (pending_) abort_update(kAborted);
}

// With several workers, the deadline is a little early, which leaves time to tell them of a
// failure.
Deadline Coordinator::deadline_for(const Json& body) const {
  return workers_.size() > 1 ? after(callee_timeout(deadline_in(body))) : deadline_in(body);
}

Json Coordinator::status(const Json& /*body*/) {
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
  if (options_.relay.amend_status) options_.relay.amend_status(status);
  return status;
}

Json Coordinator::watch(const Json& body) {
  const std::string sender = body.at("sender");
  const std::string unacknowledged = watch_lease_.renew(sender, body.value("acknowledges", ""));
  Json answer = status(body);
  answer["link"] = workers_.own().sessions().link_of(sender);
  if (!unacknowledged.empty()) answer["acknowledge"] = unacknowledged;
  return answer;
}

void Coordinator::advance_to(const VersionOrder& order) {
  if (history_.advance_to(order) && order.overrides > 0)
    watch_lease_.await_acknowledgement(after(kWatchLease));
}

Json Coordinator::slots(const Json& /*body*/) {
  Json answer{{"slots", options_.declared->tensors},
              {"has_loader", workers_.own().has_loader()},
              {"workers", layout_json_},
              {"hash", hash_},
              {"clock", clock_reading()},
              {"holder", workers_.own().sessions().holder().incarnation},
              {"config", config_json(options_.config)},
              {"instance", instance_},
              {"serves", serving_sentence()}};
  answer.update(load_rules_json(options_.rules));
  return answer;
}

std::shared_ptr<const Catalog> Coordinator::catalog_with(const Manifest& offered) const {
  if (offered.empty()) return options_.declared;
  if (!workers_.own().has_loader()) throw Error(kPlanMismatch);
  Manifest tensors = options_.declared->tensors;
  tensors.insert(tensors.end(), offered.begin(), offered.end());
  check_names(tensors);
  return std::make_shared<Catalog>(Catalog{tensors, whole_layout(tensors, workers_.size())});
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
  if (credentials.catches_up() && credentials.order->precedes(history_.order()))
    throw Error("the engine has had a later version");
}

Json Coordinator::open(const Json& body) {
  if (body.at("protocol") != kProtocolVersion)
    throw Error(cat("the engine speaks protocol ", kProtocolVersion,
                    " only. Install one weightsync release on both sides"));
  const OpenRequest request = body;
  if (request.slots_hash != hash_)
    throw Error("the plan was made for other slots than the engine's");
  if (request.senders < 1 || request.senders > kMostSenders)
    throw Error(cat("an engine takes 1 to ", kMostSenders, " senders"));
  const std::vector<size_t>& leaders = request.leaders;
  const auto catalog = catalog_with(request.offered);
  require_valid_leaders(leaders, catalog->tensors);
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
    const std::vector<Slice>& slots = catalog->layout[worker];
    WorkerOpen offer{request, opened.session};
    offer.request.leaders = leaders_among(slots, leaders);
    offer.request.kept.assign(kept.begin(), kept.end());
    for (size_t i = 0; i < slots.size(); ++i) {
      if (kept.contains(slots[i].tensor)) offer.kept_slots.push_back(i);
    }
    return offer;
  };
  const auto answers = workers_.ask_each(calls::kOpen, offer_for, deadline_for(body));
  for (size_t worker = 0; worker < answers.size(); ++worker) {
    if (!answers[worker].refusal.empty())
      return OpenAnswer{.refusal = workers_.prefix(worker) + answers[worker].refusal};
    opened.addresses.push_back(answers[worker].addresses.at(0));
  }
  return opened;
}

Json Coordinator::attach(const Json& body) {
  const Deadline deadline = deadline_for(body);
  const std::string session = body.at("session");
  try {
    const std::string incarnation = workers_.ask(calls::kAccept, session, deadline).front();
    // The staged version may be a dead trainer's snapshot, whose memory the new trainer needs.
    if (const std::unique_lock lock(update_mutex_, std::try_to_lock);
        lock && pending_ && !pending_->session.empty() &&
        !workers_.own().sessions().has(pending_->session)) {
      abort_update(kAborted);
    }
    workers_.ask(calls::kJoin, {session, incarnation}, deadline);
  } catch (const std::exception&) {
    workers_.tell(calls::kEnd, session);
    throw;
  }
  return Json::object();
}

std::unique_lock<std::timed_mutex> Coordinator::try_lock(Deadline deadline,
                                                         const std::string& rollback) {
  std::unique_lock lock(update_mutex_, deadline);
  const auto is_free = [&] { return !is_held_ || pending_->rollback == rollback; };
  if (lock && !hold_changed_.wait_until(lock, deadline, is_free)) lock.unlock();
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
    throw Error("a peer must be one process that holds its tensors, with no workers and no loader");
  if (!workers_.own().gate().state().version) throw Error("it has no version to hand on");
  return history_.served();
}

Json Coordinator::lend(const Json& /*body*/) {
  served_to_export();
  return workers_.own().lend();
}

Json Coordinator::send(const Json& body) {
  const Deadline deadline = deadline_for(body);
  const auto lock = lock_between_updates(deadline);
  const std::shared_ptr<const ServedVersion> served = served_to_export();
  if (pending_ && pending_->may_have_written) throw Error("an update is in progress; try again");
  workers_.own().send(body.at("key"), body.value("without", std::set<size_t>()), deadline);
  return {{"version", served->version.step}, {"digests", served->digests}};
}

Json Coordinator::probe(const Json& body) {
  return workers_.own().probe(body.value("key", std::optional<std::string>()), deadline_in(body));
}

Json Coordinator::verify(const Json& body) {
  const Deadline deadline = deadline_for(body);
  const auto lock = lock_between_updates(deadline);
  const std::vector<std::string> digests =
      digests_in(*options_.declared, workers_.ask(calls::kHash, false, deadline));
  Json reply = slots(body);
  reply.update(version_json(workers_.own().gate().state().version));
  reply["digests"] = digests;
  reply["changed"] = Json::array();
  const std::shared_ptr<const ServedVersion> served = history_.served();
  for (size_t i = 0; served && i < served->digests.size(); ++i) {
    if (!served->digests[i].empty() && digests[i] != served->digests[i])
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
