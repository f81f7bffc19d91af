#include "server_side/receiver.h"

#include "sync/socket.h"

namespace weightsync::server_side {
namespace {

constexpr int kMostSenders = 1024;

Deadline deadline_in(const Json& body) {
  return after(body.value("timeout", 60.0));
}

Version version_in(const Json& body) {
  return {body.at("step"), body.at("incarnation"), body.at("sequence"), body.at("digest")};
}

Json version_json(const std::optional<Version>& version) {
  if (!version) return {{"version", nullptr}, {"version_id", nullptr}};
  return {{"version", version->step}, {"version_id", version->id()}};
}

void require_valid_leaders(const std::vector<size_t>& leaders, const Manifest& slots) {
  bool valid = leaders.size() == slots.size();
  for (size_t i = 0; valid && i < slots.size(); ++i) {
    const size_t leader = leaders[i];
    valid = leader <= i && leaders[leader] == leader && slots[leader].shape == slots[i].shape &&
            slots[leader].dtype == slots[i].dtype;
  }
  if (!valid) throw Error("the plan does not fit the engine's slots");
}

}  // namespace

Receiver::Receiver(Manifest slots, Host host, ReceiverOptions options)
    : slots_(std::move(slots), std::move(host)),
      options_(std::move(options)),
      data_listener_(options_.data_port == 0
                         ? nullptr
                         : Listener::tcp(options_.data_host, options_.data_port)),
      swapper_(slots_, options_.swap, *gate_) {}

const std::map<std::string, Receiver::Call>& Receiver::calls(bool with_body) {
  static const std::map<std::string, Call> kReads{{"", &Receiver::status},
                                                  {"slots", &Receiver::slots}};
  static const std::map<std::string, Call> kActions{
      {"open", &Receiver::open},    {"attach", &Receiver::attach}, {"receive", &Receiver::receive},
      {"stage", &Receiver::stage},  {"commit", &Receiver::commit}, {"abort", &Receiver::abort},
      {"verify", &Receiver::verify}};
  return with_body ? kActions : kReads;
}

bool Receiver::has_call(const std::string& call, bool with_body) {
  return calls(with_body).contains(call);
}

Json Receiver::control(const std::string& call, const Json& body) {
  try {
    return (this->*calls(!body.is_null()).at(call))(body);
  } catch (const Json::exception& error) {
    throw Error(cat("the ", call, " call is malformed: ", error.what()));
  }
}

void Receiver::close() {
  sessions_.close();
  gate_->cancel_swaps();
  const std::lock_guard lock(updating_);  // the update in progress has just been cut off
  swapper_.discard();
}

Json Receiver::status(const Json& /*body*/) {
  const Gate::State gate = gate_->state();
  Json status = version_json(gate.version);
  status["state"] = !gate.fault.empty() ? "broken"
                    : gate.closed       ? "swapping"
                    : staging_          ? "staging"
                                        : "serving";
  status["swap"] = name_of(options_.swap);
  status["trainer_connected"] = sessions_.has_live_trainer();
  const std::lock_guard lock(mutex_);
  status["last_update"] = last_update_;
  const std::string& problem = gate.fault.empty() ? last_error_ : gate.fault;
  status["last_error"] = problem.empty() ? Json() : Json(problem);
  return status;
}

Json Receiver::slots(const Json& /*body*/) {
  return {{"slots", slots_.manifest()},
          {"prefix", options_.rules.prefix},
          {"ignored", options_.rules.ignored},
          {"serves", serving_sentence()}};
}

Json Receiver::open(const Json& body) {
  if (body.at("protocol") != kProtocolVersion)
    throw Error(cat("the engine speaks protocol ", kProtocolVersion, " only"));
  if (body.at("slots_hash") != manifest_hash(slots_.manifest()))
    throw Error("the plan was made for other slots than the engine's");
  const auto session = std::make_shared<Session>(
      Session{.key = random_key(),
              .incarnation = body.at("incarnation"),
              .is_push = body.value("push", false),
              .forced = body.value("force", false),
              .senders = body.at("senders"),
              .leaders = body.at("leaders").get<std::vector<size_t>>(),
              .transport = transports_named(body.at("transport").get<std::string>()).front()});
  if (session->senders < 1 || session->senders > kMostSenders)
    throw Error(cat("an engine takes 1 to ", kMostSenders, " senders"));
  require_valid_leaders(session->leaders, slots_.manifest());
  try {
    session->inlet = session->transport.listen({.host = options_.data_host,
                                                .key = session->key,
                                                .device = slots_.device(),
                                                .fixed_port = data_listener_});
  } catch (const Error& error) {
    return {{"refusal", error.what()}};  // the trainer may have another transport to try
  }
  sessions_.offer(session);
  return {{"session", session->key},
          {"address", session->inlet->address()},
          {"receives_early", options_.swap != SwapMode::kInPlace}};
}

Json Receiver::attach(const Json& body) {
  // The senders have dialled by now, so this is quick, and `close` need not interrupt it.
  const std::shared_ptr<Session> session =
      sessions_.attach(body.at("session"), std::min(deadline_in(body), after(5)));
  try {
    // What is staged may be a dead trainer's snapshot, whose memory the new trainer needs.
    if (const std::unique_lock lock(updating_, std::try_to_lock); lock && !session->is_push)
      swapper_.discard();
    session->inlet->join(deadline_in(body));
  } catch (const std::exception&) {
    sessions_.end(*session);
    throw;
  }
  return Json::object();
}

Json Receiver::update(const Json& body, const std::function<Json(const Session&, Deadline)>& step) {
  const Deadline deadline = deadline_in(body);
  const std::shared_ptr<Session> session =
      sessions_.find(body.at("session"), body.at("incarnation"));
  const std::unique_lock lock(updating_, deadline);
  try {
    if (!lock) throw Error("another update is still in progress");
    return step(*session, deadline);
  } catch (const std::exception& cause) {
    if (lock) staging_ = false;
    {
      const std::lock_guard guard(mutex_);
      last_error_ = cause.what();
    }
    sessions_.find(session->key, session->incarnation);  // a takeover is the better explanation
    sessions_.end(*session);
    throw Error(restated(cause).kind(), cat(cause.what(), ". ", serving_sentence()));
  }
}

Json Receiver::receive(const Json& body) {
  const uint64_t sequence = body.at("sequence");
  return update(body, [&](const Session& session, Deadline deadline) {
    staging_ = true;
    swapper_.receive(session, sequence, deadline);
    staging_ = false;
    return Json::object();
  });
}

Json Receiver::stage(const Json& body) {
  const Version version = version_in(body);
  const auto digests = body.at("digests").get<std::vector<std::string>>();
  if (digests.size() != slots_.manifest().size())
    throw Error("there must be one digest for each slot");
  return update(body, [&](const Session& session, Deadline deadline) {
    staging_ = true;
    swapper_.stage(session, version, digests, pins_by(deadline), deadline);
    staging_ = false;
    staged_digests_ = digests;
    return Json::object();
  });
}

Json Receiver::commit(const Json& body) {
  const std::string id = version_in(body).id();
  const auto done_before = [&] {
    const std::optional<Version> served = gate_->state().version;
    const std::lock_guard lock(mutex_);
    return served && served->id() == id && served_id_ == id ? last_update_ : Json();
  };
  if (Json done = done_before(); !done.is_null()) return done;
  return update(body, [&](const Session& session, Deadline deadline) {
    if (Json done = done_before(); !done.is_null()) return done;
    if (swapper_.staged() == nullptr || swapper_.staged()->id() != id) {
      throw Error("the version is not staged; another update may have replaced it");
    }
    const Swapper::Committed committed = swapper_.commit(
        pins_by(deadline), [&] { sessions_.find(session.key, session.incarnation); });
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    Json done{{"time", now.count()},
              {"transport", session.transport.name},
              {"pause_seconds", committed.pause_seconds},
              {"serves_snapshot", committed.serves_snapshot},
              {"staged_on_host", committed.staged_on_host}};
    {
      const std::lock_guard lock(mutex_);
      served_digests_ = staged_digests_;
      served_id_ = id;
      last_update_ = done;
      last_error_.clear();
    }
    if (!committed.hook_failure.empty()) throw Error(committed.hook_failure);
    if (session.is_push) sessions_.end(session);
    return done;
  });
}

// Needs no session: the trainer calls it after a failure, which may have ended that.
Json Receiver::abort(const Json& body) {
  const std::unique_lock lock(updating_, deadline_in(body));
  if (lock && swapper_.holds(body.at("incarnation"), body.at("sequence"))) swapper_.discard();
  return Json::object();
}

Json Receiver::verify(const Json& body) {
  // With no update in progress the weights hold still, and the digests are the served version's.
  const std::unique_lock lock(updating_, deadline_in(body));
  const std::unique_ptr<Pin> pin = lock ? gate_->pin(Gate::kOutermost, Clock::now()) : nullptr;
  if (!pin) throw Error("an update is in progress; try again");
  const std::vector<std::string> digests = slots_.digests();
  Json reply = slots(body);
  reply.update(version_json(pin->version()));
  reply["digests"] = digests;
  reply["changed"] = Json::array();
  for (size_t i = 0; i < served_digests_.size(); ++i) {
    if (digests[i] != served_digests_[i]) reply["changed"].push_back(slots_.manifest()[i].name());
  }
  return reply;
}

std::string Receiver::serving_sentence() const {
  const Gate::State gate = gate_->state();
  if (!gate.fault.empty()) return "The engine serves nothing until the next version repairs it.";
  return gate.version ? cat("The engine serves step ", gate.version->step, ".")
                      : "The engine serves the weights that it started with.";
}

Deadline Receiver::pins_by(Deadline deadline) const {
  return std::min(deadline, after(options_.swap_timeout));
}

}  // namespace weightsync::server_side
