#include "server_side/lead.h"

#include "sync/socket.h"

namespace weightsync::server_side {
namespace {

constexpr int kMostSenders = 1024;
constexpr const char* kMisfit = "the plan does not fit the engine's slots";
constexpr const char* kCalledOff = "an update in place was called off";

Json version_json(const std::optional<Version>& version) {
  if (!version) return {{"version", nullptr}, {"version_id", nullptr}};
  return {{"version", version->step}, {"version_id", version->id()}};
}

void require_valid_leaders(const std::vector<size_t>& leaders, const Manifest& tensors) {
  bool valid = leaders.size() == tensors.size();
  for (size_t i = 0; valid && i < tensors.size(); ++i) {
    const size_t leader = leaders[i];
    valid = leader <= i && leaders[leader] == leader && tensors[leader].shape == tensors[i].shape &&
            tensors[leader].dtype == tensors[i].dtype;
  }
  if (!valid) throw Error(kMisfit);
}

std::vector<std::string> digests_in(const Lead::Catalog& catalog,
                                    const std::vector<Json>& answers) {
  std::vector<std::vector<DigestSum>> sums(answers.size());
  std::ranges::transform(answers, sums.begin(), sums_in);
  return digests_across(catalog.layout, catalog.tensors, sums);
}

}  // namespace

Lead::Lead(Team team, Options options)
    : team_(std::move(team)),
      options_(std::move(options)),
      layout_json_(layout_json(options_.declared->layout, options_.declared->tensors)),
      hash_(Hasher()
                .add(manifest_hash(options_.declared->tensors))
                .add(dump_json(layout_json_))
                .hex()) {}

const std::map<std::string, Lead::Call>& Lead::calls(bool with_body) {
  static const std::map<std::string, Call> kReads{{"", &Lead::status}, {"slots", &Lead::slots}};
  static const std::map<std::string, Call> kActions{
      {"open", &Lead::open},     {"attach", &Lead::attach},  {"receive", &Lead::receive},
      {"stage", &Lead::stage},   {"commit", &Lead::commit},  {"abort", &Lead::abort},
      {"verify", &Lead::verify}, {"release", &Lead::release}};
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
  Json status = version_json(gate.version);
  status["state"] = !broken.empty() ? "broken"
                    : gate.closed   ? "swapping"
                    : staging_      ? "staging"
                                    : "serving";
  status["swap"] = name_of(team_.own().swap_mode());
  status["workers"] = team_.size();
  status["trainer_connected"] = team_.own().sessions().has_live_trainer();
  const std::lock_guard lock(mutex_);
  status["last_update"] = last_update_;
  const std::string& problem = broken.empty() ? last_error_ : broken;
  status["last_error"] = problem.empty() ? Json() : Json(problem);
  return status;
}

Json Lead::slots(const Json& /*body*/) {
  return {{"slots", options_.declared->tensors},
          {"has_loader", team_.own().has_loader()},
          {"workers", layout_json_},
          {"hash", hash_},
          {"prefix", options_.rules.prefix},
          {"ignored", options_.rules.ignored},
          {"conversions", conversions_json(options_.rules.conversions)},
          {"serves", serving_sentence()}};
}

std::shared_ptr<const Lead::Catalog> Lead::catalog_with(const Manifest& offered) const {
  if (offered.empty()) return options_.declared;
  if (!team_.own().has_loader()) throw Error(kMisfit);
  Manifest tensors = options_.declared->tensors;
  tensors.insert(tensors.end(), offered.begin(), offered.end());
  check_names(tensors);
  return std::make_shared<Catalog>(Catalog{tensors, whole_layout(tensors, team_.size())});
}

Json Lead::open(const Json& body) {
  if (body.at("protocol") != kProtocolVersion)
    throw Error(cat("the engine speaks protocol ", kProtocolVersion, " only"));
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
  Json opened{{"session", key}, {"receives_early", !is_in_place()}};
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
    if (const std::unique_lock lock(attaching_, deadline); lock) {
      session.update(team_.ask("accept", session, deadline).front());
    } else {
      throw Error("another trainer is still connecting");
    }
    // What is staged may be a dead trainer's snapshot, whose memory the new trainer needs.
    if (const std::unique_lock lock(updating_, std::try_to_lock);
        lock && pending_ && session["push"] == false) {
      call_off(kCalledOff);
    }
    team_.ask("join", session, deadline);
  } catch (const std::exception&) {
    team_.tell("end", session);
    throw;
  }
  return Json::object();
}

Json Lead::update(const Json& body, const std::function<Json(const Session&, Deadline)>& step) {
  const Deadline deadline = deadline_for(body);
  const Sessions& sessions = team_.own().sessions();
  const std::shared_ptr<Session> session =
      sessions.find(body.at("session"), body.at("incarnation"));
  const std::unique_lock lock(updating_, deadline);
  try {
    if (!lock) throw Error("another update is still in progress");
    return step(*session, deadline);
  } catch (const std::exception& cause) {
    std::optional<Error> takeover;  // which is the better explanation
    try {
      sessions.find(session->key, session->incarnation);
    } catch (const Error& error) {
      takeover = error;
    }
    team_.tell("end", {{"session", session->key}});
    if (lock) staging_ = false;
    if (lock && pending_ && pending_->version.incarnation == session->incarnation)
      call_off(
          cat(is_in_place() ? "an update in place" : "a swap", " failed (", cause.what(), ")"));
    {
      const std::lock_guard guard(mutex_);
      last_error_ = cause.what();
    }
    throw takeover.value_or(
        Error(restated(cause).kind(), cat(cause.what(), ". ", serving_sentence())));
  }
}

// What every step of an update tells the workers.
Json Lead::header_of(const Json& body) const {
  Json header{{"attempt", attempt_}};
  for (const char* key :
       {"session", "incarnation", "sequence", "step", "digest", "rounds", "in_flight"}) {
    if (body.contains(key)) header[key] = body[key];
  }
  return header;
}

// A version replaces any other that was not committed.
void Lead::begin(const Version& version) {
  const bool was_received = pending_ && pending_->digests.empty() &&
                            pending_->version.incarnation == version.incarnation &&
                            pending_->version.sequence == version.sequence;
  if (pending_ && !was_received) call_off(kCalledOff);
  if (!was_received) ++attempt_;
  pending_ = {version};
  staging_ = true;
}

void Lead::call_off(const std::string& reason) {
  // A worker that is alone knows better whether it has written anything.
  const Pending pending = *std::exchange(pending_, std::nullopt);
  const bool spoils = team_.size() > 1 && (pending.has_touched || Clock::now() >= pending.word_due);
  team_.tell("call_off", {{"attempt", attempt_}, {"reason", reason}, {"spoils", spoils}});
}

// Until all workers have stopped at one count of pins, each goes on to the furthest one's.
void Lead::pause(const Json& body, Deadline deadline) {
  const Deadline pins_by = after(options_.swap_timeout);
  pending_->word_due = deadline + kGrace / 2;
  Json order = header_of(body);
  for (int64_t pins = 0;;) {
    order["pins"] = pins;
    order["patience"] = seconds_until(pins_by);
    for (const Json& answer : team_.ask("pause", order, deadline))
      pins = std::max<int64_t>(pins, answer.at("pins"));
    if (order["pins"] == pins || team_.size() == 1) return;
    if (Clock::now() >= std::min(pins_by, deadline))
      throw Error("the swap gave up, as new pins kept coming within open ones. Pin for less long");
  }
}

// An adapter lands only on the base that it was trained on, and with the same settings.
void Lead::require_base(const Session& session, const std::vector<std::string>& digests,
                        Deadline deadline) const {
  if (team_.own().has_loader()) return;  // it alone knows what it holds
  const Manifest& tensors = options_.declared->tensors;
  const auto is_idle = [&](size_t i) {
    return digests[i].empty() && tensors[i].role == Role::kAdapter;
  };
  if (std::ranges::all_of(session.kept, is_idle)) return;
  const std::vector<std::string> found =
      digests_in(*options_.declared, team_.ask("hash", {{"kept_only", true}}, deadline));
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

Json Lead::receive(const Json& body) {
  const Version label{.incarnation = body.at("incarnation"), .sequence = body.at("sequence")};
  return update(body, [&](const Session& /*session*/, Deadline deadline) {
    begin(label);
    team_.ask("receive", header_of(body), deadline);
    staging_ = false;
    return Json::object();
  });
}

Json Lead::stage(const Json& body) {
  const Version version = version_in(body);
  const auto digests = body.at("digests").get<std::vector<std::string>>();
  return update(body, [&](const Session& session, Deadline deadline) {
    const auto catalog = catalog_with(session.offered);
    if (digests.size() != catalog->tensors.size())
      throw Error("there must be one digest for each tensor");
    std::vector<std::string> arriving = digests;
    for (const size_t i : session.kept) arriving[i].clear();
    const auto order = [&](size_t worker) {
      Json own = header_of(body);
      Json& listed = own["digests"] = Json::array();
      for (const auto& [tensor, region] : catalog->layout[worker])
        listed.push_back(region.extents == catalog->tensors[tensor].shape ? arriving[tensor] : "");
      if (team_.own().has_loader())
        own["notes"] = {{"digests", digests},
                        {"kept", session.kept},
                        {"adapter", body.value("adapter", Json())}};
      return own;
    };
    begin(version);
    require_base(session, digests, deadline);
    if (is_in_place()) pause(body, deadline);
    pending_->has_touched = is_in_place();
    std::vector<std::string> found = digests_in(*catalog, team_.ask("stage", order, deadline));
    for (const size_t i : session.kept) found[i] = digests[i];
    if (const auto wrong = std::ranges::mismatch(found, digests).in1; wrong != found.end())
      throw wrong_digest(catalog->tensors[wrong - found.begin()]);
    pending_->digests = digests;
    staging_ = false;
    return Json::object();
  });
}

Json Lead::swap_in(const Json& body, const Session& session, Deadline deadline) {
  pending_->has_touched = true;
  // Workers that have paused must not part ways for want of a moment. None resumes before all have
  // swapped, or it could begin a batch that another then refuses.
  deadline = std::max(deadline, after(5));
  const std::vector<Json> answers = team_.ask("swap", header_of(body), deadline);
  if (team_.size() > 1 && Clock::now() >= deadline)
    throw Error("worker 0: timed out in its swap, or in on_commit");
  const std::vector<Json> pauses = team_.ask("resume", header_of(body), after(5));
  const auto most = [](const std::vector<Json>& all, const char* key) -> Json {
    return std::ranges::max(all, {}, [&](const Json& answer) { return answer.at(key); })[key];
  };
  Json done{{"transport", session.transport.name},
            {"pause_seconds", most(pauses, "pause_seconds")},
            {"serves_snapshot", most(answers, "serves_snapshot")},
            {"staged_on_host", most(answers, "staged_on_host")}};
  Pending served = *std::exchange(pending_, std::nullopt);
  note_update(served.version, std::move(served.digests), done);
  for (size_t worker = 0; worker < answers.size(); ++worker) {
    const std::string failure = answers[worker].at("hook_failure");
    if (!failure.empty()) throw Error(team_.prefix(worker) + failure);
  }
  return done;
}

void Lead::note_update(const Version& version, std::vector<std::string> digests, Json& done) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  done["time"] = now.count();
  const std::lock_guard lock(mutex_);
  served_id_ = version.id();
  served_digests_ = std::move(digests);
  last_update_ = done;
  last_error_.clear();
}

void Lead::take_over(const std::string& incarnation) {
  team_.own().take_over(incarnation);
}

double Lead::load_with(const Version& version, const std::function<void()>& load,
                       Deadline deadline) {
  take_over(version.incarnation);
  const std::unique_lock lock(updating_, deadline);
  if (!lock) throw Error("another update is still in progress");
  if (pending_) call_off(kCalledOff);
  const double seconds =
      team_.own().load_with(version, load, std::min(deadline, after(options_.swap_timeout)));
  Json done{{"transport", "direct"}, {"pause_seconds", seconds}};
  note_update(version, {}, done);
  return seconds;
}

Json Lead::release(const Json& body) {
  // What an update is using stays.
  if (const std::unique_lock lock(updating_, std::try_to_lock); lock && !pending_)
    team_.ask("release", Json::object(), deadline_for(body));
  return Json::object();
}

Json Lead::commit(const Json& body) {
  const std::string id = version_in(body).id();
  const auto done_before = [&] {
    const std::optional<Version> served = team_.own().gate().state().version;
    const std::lock_guard lock(mutex_);
    return served && served->id() == id && served_id_ == id ? last_update_ : Json();
  };
  if (Json done = done_before(); !done.is_null()) return done;
  return update(body, [&](const Session& session, Deadline deadline) {
    if (Json done = done_before(); !done.is_null()) return done;
    if (!pending_ || pending_->digests.empty() || pending_->version.id() != id)
      throw Error("the version is not staged; another update may have replaced it");
    if (!is_in_place()) pause(body, deadline);
    Json done = swap_in(body, session, deadline);
    if (session.is_push) team_.tell("end", header_of(body));
    return done;
  });
}

// Needs no session: the trainer calls it after a failure, which may have ended that.
Json Lead::abort(const Json& body) {
  const std::string incarnation = body.at("incarnation");
  const uint64_t sequence = body.at("sequence");
  const std::unique_lock lock(updating_, deadline_in(body));
  if (lock && pending_ && pending_->version.incarnation == incarnation &&
      pending_->version.sequence == sequence) {
    call_off(kCalledOff);
  }
  return Json::object();
}

Json Lead::verify(const Json& body) {
  // With no update in progress the weights hold still, and the digests are the served version's.
  const Deadline deadline = deadline_for(body);
  const std::unique_lock lock(updating_, deadline);
  if (!lock) throw Error("an update is in progress; try again");
  const std::vector<std::string> digests =
      digests_in(*options_.declared, team_.ask("hash", Json::object(), deadline));
  Json reply = slots(body);
  reply.update(version_json(team_.own().gate().state().version));
  reply["digests"] = digests;
  reply["changed"] = Json::array();
  for (size_t i = 0; i < served_digests_.size(); ++i) {
    if (!served_digests_[i].empty() && digests[i] != served_digests_[i])
      reply["changed"].push_back(options_.declared->tensors[i].name());
  }
  return reply;
}

std::string Lead::serving_sentence() const {
  const Gate::State gate = team_.own().gate().state();
  if (!gate.fault.empty()) return "The engine serves nothing until the next version repairs it.";
  return gate.version ? cat("The engine serves step ", gate.version->step, ".")
                      : "The engine serves the weights that it started with.";
}

}  // namespace weightsync::server_side
