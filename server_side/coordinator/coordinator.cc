#include "server_side/coordinator/coordinator.h"

#include "sync/net/socket.h"

namespace weightsync::server_side {
namespace {

constexpr int kMostSenders = 1024;
constexpr size_t kMostFencedShown = 16;
constexpr const char* kMisfit = "the plan does not fit the engine's slots";

void require_valid_leaders(const std::vector<size_t>& leaders, const Manifest& tensors) {
  bool valid = leaders.size() == tensors.size();
  for (size_t i = 0; valid && i < tensors.size(); ++i) {
    const size_t leader = leaders[i];
    valid = leader <= i && leaders[leader] == leader && tensors[leader].shape == tensors[i].shape &&
            tensors[leader].dtype == tensors[i].dtype;
  }
  if (!valid) throw Error(kMisfit);
}

}  // namespace

Lead::Lead(Team team, Options options)
    : team_(std::move(team)),
      options_(std::move(options)),
      layout_json_(layout_json(options_.declared->layout, options_.declared->tensors)),
      hash_(Hasher()
                .add(manifest_hash(options_.declared->tensors))
                .add(dump_json(layout_json_))
                .add(config_hash(options_.config))
                .hex()),
      instance_(random_key()) {}

const std::map<std::string, Lead::Call>& Lead::calls(bool with_body) {
  static const std::map<std::string, Call> kReads{{"", &Lead::status}, {"slots", &Lead::slots}};
  static const std::map<std::string, Call> kActions{
      {"open", &Lead::open},     {"attach", &Lead::attach},   {"receive", &Lead::receive},
      {"stage", &Lead::stage},   {"commit", &Lead::commit},   {"abort", &Lead::abort},
      {"verify", &Lead::verify}, {"release", &Lead::release}, {"rollback", &Lead::rollback},
      {"leave", &Lead::leave},   {"lend", &Lead::lend},       {"send", &Lead::send},
      {"probe", &Lead::probe},   {"watch", &Lead::watch},     {"restage", &Lead::restage},
      {"hold", &Lead::hold}};
  return with_body ? kActions : kReads;
}

bool Lead::has_call(const std::string& call, bool with_body) const {
  return calls(with_body).contains(call);
}

Json Lead::answer(const std::string& call, const Json& body) {
  return (this->*calls(!body.is_null()).at(call))(body);
}

std::string Lead::fault() {
  try {
    const std::vector<Json> answers = team_.ask("status", Json::object(), after(2));
    for (size_t worker = 0; worker < answers.size(); ++worker) {
      const std::string fault = answers[worker].at("fault");
      if (!fault.empty()) return team_.prefix(worker) + fault;
    }
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

bool Lead::awaits_first_version() const {
  return options_.waits_for_version && !team_.own().gate().state().version;
}

std::string Lead::why_not_ready() {
  const std::string broken = fault();
  return broken.empty() && awaits_first_version() ? "the engine waits for its first version"
                                                  : broken;
}

void Lead::close() {
  team_.tell("retire", Json::object());
  const std::lock_guard lock(updating_);
  if (pending_) call_off(kCalledOff);
}

// With other workers, it leaves the time to tell them of a failure.
Deadline Lead::deadline_for(const Json& body) const {
  return team_.size() > 1 ? after(callee_timeout(deadline_in(body))) : deadline_in(body);
}

Json Lead::status(const Json& /*body*/) {
  const std::string broken = fault();
  const Gate::State gate = team_.own().gate().state();
  Json status = history_.status(gate.version);
  status["state"] = !broken.empty() ? "broken"
                    : gate.closed   ? "swapping"
                    : staging_      ? "staging"
                                    : "serving";
  status["swap"] = name_of(team_.own().swap_mode());
  status["workers"] = team_.size();
  status["trainer_connected"] =
      team_.own().sessions().has_live_trainer() || !watch_lease_.live_trainer().empty();
  const Claim holder = team_.own().sessions().holder();
  status["trainer"] = holder.incarnation.empty()
                          ? Json()
                          : Json{{"incarnation", holder.incarnation},
                                 {"started", holder.started},
                                 {"run_id", holder.run_id},
                                 {"replaces", team_.own().sessions().fenced(kMostFencedShown)}};
  if (!status["previous"].is_null() && team_.own().is_previous_overwritten())
    status["previous"]["held"] = false;
  status["instance"] = instance_;
  status["clock"] = clock_reading();
  status["ready"] = broken.empty() && !awaits_first_version();
  if (!broken.empty()) status["last_error"] = broken;
  if (options_.relay.amend_status) options_.relay.amend_status(status);
  return status;
}

Json Lead::watch(const Json& body) {
  const std::string sender = body.at("sender");
  const std::string unacknowledged = watch_lease_.renew(sender, body.value("acknowledges", ""));
  Json answer = status(body);
  answer["link"] = team_.own().sessions().link_of(sender);
  if (!unacknowledged.empty()) answer["acknowledge"] = unacknowledged;
  return answer;
}

void Lead::advance_to(const VersionOrder& order) {
  if (history_.advance_to(order) && order.overrides > 0)
    watch_lease_.await_acknowledgement(after(kWatchLease));
}

Json Lead::slots(const Json& /*body*/) {
  Json answer{{"slots", options_.declared->tensors},
              {"has_loader", team_.own().has_loader()},
              {"workers", layout_json_},
              {"hash", hash_},
              {"clock", clock_reading()},
              {"holder", team_.own().sessions().holder().incarnation},
              {"config", config_json(options_.config)},
              {"instance", instance_},
              {"serves", serving_sentence()}};
  answer.update(load_rules_json(options_.rules));
  return answer;
}

std::shared_ptr<const Catalog> Lead::catalog_with(const Manifest& offered) const {
  if (offered.empty()) return options_.declared;
  if (!team_.own().has_loader()) throw Error(kMisfit);
  Manifest tensors = options_.declared->tensors;
  tensors.insert(tensors.end(), offered.begin(), offered.end());
  check_names(tensors);
  return std::make_shared<Catalog>(Catalog{tensors, whole_layout(tensors, team_.size())});
}

void Lead::require_admissible(const Credentials& credentials) const {
  team_.own().sessions().require_admissible(credentials);
  require_current(credentials);
  const std::string watcher = watch_lease_.live_trainer();
  if (!credentials.claims() && !credentials.force && !watcher.empty() &&
      watcher != credentials.sender)
    throw Error(Error::kFenced, kHasLiveTrainer);
}

void Lead::require_current(const Credentials& credentials) const {
  if (credentials.catches_up && credentials.order->precedes(history_.order()))
    throw Error("the engine has had a later version");
}

Json Lead::open(const Json& body) {
  if (body.at("protocol") != kProtocolVersion)
    throw Error(cat("the engine speaks protocol ", kProtocolVersion,
                    " only. Install one weightsync release on both sides"));
  if (body.at("slots_hash") != hash_)
    throw Error("the plan was made for other slots than the engine's");
  if (const int senders = body.at("senders"); senders < 1 || senders > kMostSenders)
    throw Error(cat("an engine takes 1 to ", kMostSenders, " senders"));
  const auto leaders = body.at("leaders").get<std::vector<size_t>>();
  const auto catalog = catalog_with(body.value("offered", Manifest()));
  require_valid_leaders(leaders, catalog->tensors);
  const auto kept = body.value("kept", std::set<size_t>());
  for (const size_t tensor : kept) {
    if (tensor >= leaders.size() || leaders[tensor] != tensor) throw Error(kMisfit);
  }
  for (size_t i = 0; !kept.empty() && i < leaders.size(); ++i) {
    if (leaders[i] != i && kept.contains(leaders[i])) throw Error(kMisfit);
  }

  require_admissible(body.get<Credentials>());

  const std::string key = random_key();
  const auto offer = [&](size_t worker) {
    Json own = body;
    own["session"] = key;
    own["leaders"] = leaders_among(catalog->layout[worker], leaders);
    own["kept"] = kept;
    own["kept_slots"] = Json::array();
    for (size_t i = 0; i < catalog->layout[worker].size(); ++i) {
      if (kept.contains(catalog->layout[worker][i].tensor)) own["kept_slots"].push_back(i);
    }
    return own;
  };
  Json opened{{"session", key}, {"receives_early", !is_in_place()}, {"in_place", is_in_place()}};
  const std::vector<Json> answers = team_.ask("open", offer, deadline_for(body));
  for (size_t worker = 0; worker < answers.size(); ++worker) {
    if (answers[worker].contains("refusal"))
      return {{"refusal", team_.prefix(worker) + answers[worker]["refusal"].get<std::string>()}};
    opened["addresses"].push_back(answers[worker].at("address"));
  }
  return opened;
}

Json Lead::attach(const Json& body) {
  const Deadline deadline = deadline_for(body);
  Json session{{"session", body.at("session").get<std::string>()}};
  try {
    session.update(team_.ask("accept", session, deadline).front());
    // What is staged may be a dead trainer's snapshot, whose memory the new trainer needs.
    if (const std::unique_lock lock(updating_, std::try_to_lock);
        lock && pending_ && !pending_->session.empty() &&
        !team_.own().sessions().has(pending_->session)) {
      call_off(kCalledOff);
    }
    team_.ask("join", session, deadline);
  } catch (const std::exception&) {
    team_.tell("end", session);
    throw;
  }
  return Json::object();
}

std::unique_lock<std::timed_mutex> Lead::try_lock(Deadline deadline, const std::string& rollback) {
  std::unique_lock lock(updating_, deadline);
  const auto is_free = [&] { return !is_held_ || pending_->rollback == rollback; };
  if (lock && !hold_changed_.wait_until(lock, deadline, is_free)) lock.unlock();
  return lock;
}

// Under it the weights hold still, and the history is theirs.
std::unique_lock<std::timed_mutex> Lead::lock_between_updates(Deadline deadline,
                                                              const std::string& rollback) {
  auto lock = try_lock(deadline, rollback);
  if (!lock) throw Error("an update is in progress; try again");
  return lock;
}

std::shared_ptr<const Served> Lead::served_to_lend() const {
  if (team_.size() > 1 || team_.own().has_loader())
    throw Error("a peer must be one process that holds its tensors, with no workers and no loader");
  if (!team_.own().gate().state().version) throw Error("it has no version to hand on");
  return history_.served();
}

Json Lead::lend(const Json& body) {
  served_to_lend();
  return team_.ask("lend", Json::object(), deadline_for(body)).front();
}

Json Lead::send(const Json& body) {
  const Deadline deadline = deadline_for(body);
  const auto lock = lock_between_updates(deadline);
  const std::shared_ptr<const Served> served = served_to_lend();
  if (pending_ && pending_->has_touched) throw Error("an update is in progress; try again");
  team_.ask("send",
            {{"key", body.at("key").get<std::string>()},
             {"without", body.value("without", std::set<size_t>())}},
            deadline);
  return {{"version", served->version.step}, {"digests", served->digests}};
}

Json Lead::probe(const Json& body) {
  return team_.own().control("probe", body);
}

Json Lead::verify(const Json& body) {
  const Deadline deadline = deadline_for(body);
  const auto lock = lock_between_updates(deadline);
  const std::vector<std::string> digests =
      digests_in(*options_.declared, team_.ask("hash", Json::object(), deadline));
  Json reply = slots(body);
  reply.update(version_json(team_.own().gate().state().version));
  reply["digests"] = digests;
  reply["changed"] = Json::array();
  const std::shared_ptr<const Served> served = history_.served();
  for (size_t i = 0; served && i < served->digests.size(); ++i) {
    if (!served->digests[i].empty() && digests[i] != served->digests[i])
      reply["changed"].push_back(options_.declared->tensors[i].name());
  }
  return reply;
}

Error Lead::with_state(const std::exception& cause) const {
  std::string text = cause.what();
  // A relay's failure says what its engines serve.
  if (!options_.relay.amend_status)
    text += cat(text.ends_with('.') || text.ends_with('?') ? " " : ". ", serving_sentence());
  return {restated(cause).kind(), text};
}

std::string Lead::serving_sentence() const {
  const Gate::State gate = team_.own().gate().state();
  if (!gate.fault.empty()) return "The engine serves nothing until the next version repairs it.";
  return gate.version ? cat("The engine serves step ", gate.version->step, ".")
                      : "The engine serves the weights that it started with.";
}

}  // namespace weightsync::server_side
