// The lead's calls that change what is staged or served.
#include "server_side/lead.h"
#include "sync/log.h"

namespace weightsync::server_side {
namespace {

// Of the tensors that have a digest. A worker that gives no sums has found all wrong.
std::vector<size_t> wrong_among(const Catalog& catalog, const std::vector<Json>& answers,
                                const std::vector<std::string>& digests) {
  const auto has_sums = [](const Json& answer) { return answer.contains("sums"); };
  const std::vector<std::string> found = std::ranges::all_of(answers, has_sums)
                                             ? digests_in(catalog, answers)
                                             : std::vector<std::string>(digests.size());
  std::vector<size_t> wrong;
  for (size_t i = 0; i < digests.size(); ++i) {
    if (!digests[i].empty() && found[i] != digests[i]) wrong.push_back(i);
  }
  return wrong;
}

int64_t bytes_taken(const Catalog& catalog, const std::vector<std::string>& arriving) {
  int64_t bytes = 0;
  for (const std::vector<Slice>& slots : catalog.layout) {
    for (const auto& [tensor, region] : slots) {
      if (!arriving[tensor].empty())
        bytes += element_count(region.extents) * size_of(catalog.tensors[tensor].dtype);
    }
  }
  return bytes;
}

}  // namespace

Json Lead::update(const Json& body, const std::function<Json(const Session&, Deadline)>& step) {
  const Deadline deadline = deadline_for(body);
  const Sessions& sessions = team_.own().sessions();
  const std::shared_ptr<Session> session =
      sessions.find(body.at("session"), body.at("incarnation"));
  team_.own().recall_loan();
  const std::unique_lock lock(updating_, deadline);
  try {
    if (!lock) throw Error("another update is still in progress");
    sessions.find(session->key, session->incarnation);  // it may have ended meanwhile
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
    if (lock && pending_ && pending_->session == session->key)
      call_off(
          cat(is_in_place() ? "an update in place" : "a swap", " failed (", cause.what(), ")"));
    history_.note_failure(cause.what());
    log::warning("an update has failed: ", cause.what(), ". ", serving_sentence());
    throw takeover.value_or(
        Error(restated(cause).kind(), cat(cause.what(), ". ", serving_sentence())));
  }
}

// What every step of an update tells the workers.
Json Lead::header_of(const Json& body) const {
  Json header{{"attempt", attempt_}};
  for (const char* key : {"session", "incarnation", "origin", "sequence", "step", "digest",
                          "rounds", "in_flight", "linger"}) {
    if (body.contains(key)) header[key] = body[key];
  }
  return header;
}

// A version replaces any other that was not committed.
void Lead::begin(const Version& version, const Session& session) {
  if (session.catches_up && history_.is_outdated(version))
    throw Error("the engine has had a later version");
  const bool was_received = pending_ && pending_->digests.empty() &&
                            pending_->version.incarnation == version.incarnation &&
                            pending_->version.sequence == version.sequence;
  if (pending_ && !was_received) call_off(kCalledOff);
  if (!was_received) ++attempt_;
  pending_ = {version, session.key};
  history_.let_previous_go();
  staging_ = true;
}

void Lead::call_off(const std::string& reason) {
  // A worker that is alone knows better whether it has written anything.
  const Pending pending = *std::exchange(pending_, std::nullopt);
  history_.note_unstaged();
  const bool spoils = team_.size() > 1 && (pending.has_touched || Clock::now() >= pending.word_due);
  team_.tell("call_off", {{"attempt", attempt_}, {"reason", reason}, {"spoils", spoils}});
}

// Until all workers have stopped at one count of pins, each goes on to the furthest one's.
void Lead::pause(const Json& body, Deadline deadline) {
  const Deadline pins_by = after(options_.swap_timeout);
  pending_->word_due =
      (pending_->arrives_in_place ? commit_due(body, deadline) : deadline) + kGrace / 2;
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
  // The version has no such tensor: it belongs to an adapter that is idle, or is not written.
  const auto is_idle = [&](size_t i) { return digests[i].empty(); };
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
  return update(body, [&](const Session& session, Deadline deadline) {
    begin(label, session);
    team_.ask("receive", header_of(body), deadline);
    staging_ = false;
    return Json::object();
  });
}

Json Lead::stage(const Json& body) {
  const Version version = version_in(body);
  const auto digests = body.at("digests").get<std::vector<std::string>>();
  const Json delta = body.value("delta", Json());
  return update(body, [&](const Session& session, Deadline deadline) {
    const auto catalog = catalog_with(session.offered);
    if (digests.size() != catalog->tensors.size())
      throw Error("there must be one digest for each tensor");
    std::vector<std::string> arriving = digests;
    for (const size_t i : session.kept) arriving[i].clear();
    if (std::ranges::count(arriving, "") != std::ssize(session.kept))
      throw Error("there must be one digest for each tensor");
    const int64_t bytes = delta.is_null() ? bytes_taken(*catalog, arriving)
                                          : std::clamp<int64_t>(delta.at("bytes"), 0,
                                                                bytes_taken(*catalog, arriving));
    const auto order = [&](size_t worker) {
      Json own = header_of(body);
      Json& listed = own["digests"] = Json::array();
      for (const auto& [tensor, region] : catalog->layout[worker])
        listed.push_back(region.extents == catalog->tensors[tensor].shape ? arriving[tensor] : "");
      if (!delta.is_null()) own["compact"] = delta.at("compact");
      if (team_.own().has_loader())
        own["notes"] = {{"digests", digests},         {"kept", session.kept},
                        {"offered", session.offered}, {"adapter", body.value("adapter", Json())},
                        {"call", header_of(body)},    {"timeout", seconds_until(deadline)}};
      return own;
    };
    const Clock::time_point start = Clock::now();
    begin(version, session);
    require_base(session, digests, deadline);
    pending_->arrives_in_place = is_in_place() && delta.is_null();
    if (pending_->arrives_in_place) pause(body, deadline);
    pending_->has_touched = pending_->arrives_in_place;
    const auto wrong = wrong_among(*catalog, team_.ask("stage", order, deadline), arriving);
    if (!wrong.empty()) {
      if (delta.is_null()) throw wrong_digest(catalog->tensors[wrong.front()]);
      log::info("a delta does not fit ", catalog->tensors[wrong.front()].name(), ", so ",
                wrong.size(), " of the tensors are asked for in full");
      call_off(kCalledOff);
      staging_ = false;
      return Json{{"resend", wrong}};
    }
    pending_->catalog = catalog;
    pending_->digests = digests;
    history_.note_staged(version, bytes, seconds_since(start));
    staging_ = false;
    return Json::object();
  });
}

Json Lead::swap_in(const Json& body, std::string_view way, History::Source source,
                   Deadline deadline) {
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
  Json done{{"transport", way},
            {"pause_seconds", most(pauses, "pause_seconds")},
            {"serves_snapshot", most(answers, "serves_snapshot")},
            {"staged_on_host", most(answers, "staged_on_host")},
            {"wants_full", most(answers, "wants_full")}};
  Pending served = *std::exchange(pending_, std::nullopt);
  history_.note_commit({served.version, served.catalog, std::move(served.digests)}, source,
                       most(answers, "holds_previous"), done);
  log::info("serving step ", served.version.step, " (", way, ")");
  for (size_t worker = 0; worker < answers.size(); ++worker) {
    const std::string failure = answers[worker].at("hook_failure");
    if (!failure.empty()) throw Error(team_.prefix(worker) + failure);
  }
  return done;
}

void Lead::take_over(const std::string& incarnation, const std::string& run_id) {
  team_.own().take_over(incarnation, run_id);
}

double Lead::load_with(const Version& version, const std::function<void()>& load,
                       Deadline deadline) {
  const std::unique_lock lock(updating_, deadline);
  if (!lock) throw Error("another update is still in progress");
  if (pending_) call_off(kCalledOff);
  const double seconds =
      team_.own().load_with(version, load, std::min(deadline, after(options_.swap_timeout)));
  Json done{{"transport", "direct"}, {"pause_seconds", seconds}};
  history_.note_commit({version}, History::kTrainer, false, done);
  return seconds;
}

Json Lead::release(const Json& body) {
  // What an update is using stays.
  if (const std::unique_lock lock(updating_, std::try_to_lock); lock && !pending_) {
    history_.let_previous_go();
    team_.ask("release", Json::object(), deadline_for(body));
  }
  return Json::object();
}

Json Lead::leave(const Json& body) {
  team_.ask("leave", {{"incarnation", body.at("incarnation").get<std::string>()}},
            deadline_for(body));
  return Json::object();
}

Json Lead::commit(const Json& body) {
  const Version version = version_in(body);
  const std::string id = version.id();
  const auto done_before = [&] {
    const std::optional<Version> served = team_.own().gate().state().version;
    return served && served->id() == id ? history_.outcome_of(version) : Json();
  };
  if (Json done = done_before(); !done.is_null()) return done;
  return update(body, [&](const Session& session, Deadline deadline) {
    if (Json done = done_before(); !done.is_null()) return done;
    if (!pending_ || pending_->digests.empty() || pending_->version.id() != id)
      throw Error("the version is not staged; another update may have replaced it");
    if (!pending_->arrives_in_place) pause(body, deadline);
    Json done = swap_in(body, session.transport.name,
                        session.claims()     ? History::kTrainer
                        : session.rolls_back ? History::kRollback
                                             : History::kPush,
                        deadline);
    if (session.is_push) team_.tell("end", header_of(body));
    return done;
  });
}

Json Lead::rollback(const Json& body) {
  const Deadline deadline = deadline_for(body);
  team_.own().recall_loan();
  const auto lock = lock_between_updates(deadline);
  const std::shared_ptr<const Served> previous = history_.held_previous();
  if (body.value("version_id", previous->version.id()) != previous->version.id())
    throw Error(cat("that is not the previous version, which is step ", previous->version.step));
  const auto& [step, incarnation, sequence, digest] = previous->version;
  const Json order{
      {"step", step}, {"incarnation", incarnation}, {"sequence", sequence}, {"digest", digest}};
  ++attempt_;
  pending_ = {previous->version, "", previous->catalog, previous->digests};
  try {
    const std::vector<Json> answers = team_.ask("restage", header_of(order), deadline);
    if (!wrong_among(*previous->catalog, answers, previous->digests).empty()) {
      history_.let_previous_go();
      history_.held_previous();  // which says what to do
    }
    pause(order, deadline);
    swap_in(order, "rollback", History::kRollback, deadline);
  } catch (const std::exception& cause) {
    if (pending_) call_off(cat("a rollback failed (", cause.what(), ")"));
    throw Error(restated(cause).kind(), cat(cause.what(), ". ", serving_sentence()));
  }
  return version_json(previous->version);
}

// Needs no session: the trainer calls it after a failure, which may have ended that.
Json Lead::abort(const Json& body) {
  const std::string incarnation = origin_in(body);
  const uint64_t sequence = body.at("sequence");
  const std::unique_lock lock(updating_, deadline_in(body));
  if (lock && pending_ && pending_->version.incarnation == incarnation &&
      pending_->version.sequence == sequence) {
    call_off(kCalledOff);
  }
  return Json::object();
}

}  // namespace weightsync::server_side
