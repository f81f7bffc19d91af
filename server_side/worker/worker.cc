#include "server_side/worker/worker.h"

#include "sync/gpu/nccl.h"
#include "sync/net/socket.h"

namespace weightsync::server_side {
namespace {

Json sums_json(const std::vector<DigestSum>& sums) {
  Json lanes = Json::array();
  for (const DigestSum& sum : sums) {
    for (const uint32_t lane : sum.lanes) lanes.push_back(lane);
  }
  return {{"sums", std::move(lanes)}};
}

}  // namespace

std::vector<DigestSum> sums_in(const Json& answer) {
  const Json& lanes = answer.at("sums");
  std::vector<DigestSum> sums(lanes.size() / kDigestLanes);
  for (size_t i = 0; i < sums.size() * kDigestLanes; ++i)
    sums[i / kDigestLanes].lanes[i % kDigestLanes] = lanes[i];
  return sums;
}

Worker::Worker(const EngineModel& declared, std::shared_ptr<Gate> gate, Options options)
    : slots_(declared),
      options_(std::move(options)),
      gate_(std::move(gate)),
      swapper_(slots_, options_.swap, *gate_) {
  if (!options_.data_port) return;
  data_listener_ = Listener::tcp(options_.data_host, *options_.data_port, options_.certificate);
  probes_.emplace(data_listener_);
}

const std::map<std::string, Worker::Call>& Worker::calls() {
  static const std::map<std::string, Call> kCalls{
      {"status", &Worker::status},   {"open", &Worker::open},
      {"accept", &Worker::accept},   {"join", &Worker::join},
      {"end", &Worker::end},         {"receive", &Worker::receive},
      {"stage", &Worker::stage},     {"resume", &Worker::resume},
      {"retire", &Worker::retire},   {"pause", &Worker::pause},
      {"swap", &Worker::swap_in},    {"abort_update", &Worker::abort_update},
      {"hash", &Worker::hash},       {"release", &Worker::release},
      {"restage", &Worker::restage}, {"leave", &Worker::leave},
      {"lend", &Worker::lend},       {"send", &Worker::send},
      {"probe", &Worker::probe},     {"activate", &Worker::activate}};
  return kCalls;
}

bool Worker::has_call(const std::string& call, bool with_body) const {
  return with_body && calls().contains(call);
}

Json Worker::answer(const std::string& call, const Json& body) {
  return (this->*calls().at(call))(body);
}

void Worker::cancel_all() {
  sessions_.close();
  peer_export_.cancel();
  gate_->cancel_swaps();
}

Json Worker::retire(const Json& /*body*/) {
  cancel_all();
  return Json::object();
}

void Worker::close() {
  cancel_all();
  const std::lock_guard lock(update_mutex_);  // the step in progress has just been cancelled
  // Once all workers have paused, the others may swap without this one, so its weights are invalid.
  swapper_.abort_update("the receiver was closed during an update",
                        !options_.is_alone && gate_->state().closed);
}

std::shared_ptr<Session> Worker::session_in(const Json& body) const {
  return sessions_.find(body.at("session"), body.at("incarnation"));
}

std::unique_lock<std::timed_mutex> Worker::lock_by(Deadline deadline) {
  std::unique_lock lock(update_mutex_, deadline);
  if (!lock) throw Error("another update is still in progress");
  return lock;
}

// Steps: take the lock, and refuse an attempt that was aborted or superseded. At the first call of
// a new attempt, clear away the previous attempt, and then apply the session's settings once.
std::unique_lock<std::timed_mutex> Worker::begin_step(const Json& body) {
  auto lock = lock_by(deadline_in(body));
  const uint64_t attempt = body.at("attempt");
  if (attempt <= last_aborted_ || attempt < attempt_) throw Error("the update was called off");
  if (attempt_.exchange(attempt) != attempt) {
    swapper_.abort_update("an update was never committed", gate_->state().closed);
    uses_session_ = false;
  }
  // A rollback has no session, or gets one only after its pause.
  if (body.contains("session") && !std::exchange(uses_session_, true))
    swapper_.use_session(*session_in(body));
  return lock;
}

void Worker::await_coordinator(Deadline deadline) {
  if (!options_.is_alone && gate_->state().closed) gate_->invalidate_at(deadline + kGrace);
}

Json Worker::status(const Json& /*body*/) {
  sessions_.sweep();
  return {{"fault", fault()}};
}

Json Worker::open(const Json& body) {
  const auto session = std::make_shared<Session>(
      Session{.key = body.at("session"),
              .credentials = body.get<Credentials>(),
              .senders = body.at("senders"),
              .offered_until = deadline_in(body),
              .leaders = body.at("leaders").get<std::vector<size_t>>(),
              .kept = body.at("kept").get<std::vector<size_t>>(),
              .kept_slots = body.at("kept_slots").get<std::vector<size_t>>(),
              .offered = body.value("offered", Manifest()),
              .transport = transports_named(body.at("transport").get<std::string>()).front()});
  slots_.require_keepable(session->kept_slots);
  try {
    session->data_receiver = session->transport.listen({.host = options_.data_host,
                                                        .key = session->key,
                                                        .device = slots_.device(),
                                                        .fixed_port = data_listener_,
                                                        .certificate = options_.certificate});
  } catch (const Error& error) {
    return {{"refusal", error.what()}};  // the trainer may have another transport to try
  }
  sessions_.offer(session);
  return {{"address", session->data_receiver->address()}};
}

Json Worker::accept(const Json& body) {
  // The senders have dialled by now, so this is quick, and `close` need not interrupt it.
  const std::shared_ptr<Session> session =
      sessions_.attach(body.at("session"), std::min(deadline_in(body), after(5)));
  return {{"incarnation", session->credentials.incarnation}};
}

Json Worker::join(const Json& body) {
  session_in(body)->data_receiver->join(deadline_in(body));
  return Json::object();
}

Json Worker::activate(const Json& body) {
  sessions_.activate(body.at("session"));
  return Json::object();
}

Json Worker::end(const Json& body) {
  sessions_.end(body.at("session"));
  return Json::object();
}

Json Worker::receive(const Json& body) {
  const Deadline deadline = deadline_in(body);
  const auto lock = begin_step(body);
  swapper_.receive(*session_in(body), body.at("sequence"), std::nullopt, deadline);
  return Json::object();
}

Json Worker::stage(const Json& body) {
  const Deadline deadline = deadline_in(body);
  const auto lock = begin_step(body);
  IncomingVersion incoming{version_in(body), body.at("digests"), std::nullopt,
                           body.value("notes", Json()), commit_due(body, deadline)};
  if (body.contains("rounds")) incoming.rounds = body["rounds"].get<size_t>();
  if (body.contains("compact")) {
    incoming.kind =
        body["compact"].get<bool>() ? IncomingVersion::kCompactDelta : IncomingVersion::kDelta;
    const auto sums = swapper_.stage_delta(*session_in(body), incoming, deadline);
    return sums ? sums_json(*sums) : Json::object();
  }
  const auto sums = swapper_.stage(*session_in(body), incoming, deadline);
  await_coordinator(incoming.commit_due);
  return sums_json(sums);
}

Json Worker::restage(const Json& body) {
  const auto lock = begin_step(body);
  return sums_json(swapper_.restage_previous(version_in(body)));
}

Json Worker::pause(const Json& body) {
  const Deadline deadline = deadline_in(body);
  const auto lock = begin_step(body);
  try {
    const int64_t taken =
        swapper_.pause(options_.is_alone ? std::nullopt : std::optional<int64_t>(body.at("pins")),
                       in_flight_named(body.value("in_flight", "finish")),
                       std::min(deadline, after(body.at("patience"))));
    await_coordinator(deadline);
    // A newer trainer may have come while the pins drained.
    if (body.contains("session")) session_in(body);
    return {{"pins", taken}};
  } catch (const std::exception& error) {
    swapper_.abort_update(error.what(), false);  // no worker will swap
    throw;
  }
}

// `swap_in` and `resume` do not check the session. It could end on some workers after others have
// swapped.
Json Worker::swap_in(const Json& body) {
  const Deadline deadline = deadline_in(body);
  const auto lock = begin_step(body);
  try {
    const Swapper::Committed committed = swapper_.commit(version_in(body), deadline);
    await_coordinator(std::max(deadline, Clock::now()));
    return {{"serves_snapshot", committed.serves_snapshot},
            {"staged_on_host", committed.staged_on_host},
            {"holds_previous", committed.holds_previous},
            {"wants_full", committed.wants_full},
            {"hook_failure", committed.hook_failure}};
  } catch (const std::exception& error) {
    swapper_.abort_update(cat("a swap failed (", error.what(), ")"), true);
    throw;
  }
}

Json Worker::resume(const Json& body) {
  const auto lock = begin_step(body);
  return {{"pause_seconds", swapper_.resume()}};
}

// The coordinator does not wait long for this call, but the abort must not be lost behind a slow
// step. So the attempt is marked as aborted first, and the wait for the lock is long.
Json Worker::abort_update(const Json& body) {
  const uint64_t attempt = body.at("attempt");
  for (uint64_t known = last_aborted_; known < attempt;) {
    if (last_aborted_.compare_exchange_strong(known, attempt)) break;
  }
  if (attempt >= attempt_) gate_->interrupt();
  const auto lock = lock_by(after(3600));
  if (attempt >= attempt_) swapper_.abort_update(body.at("reason"), body.at("spoils"));
  return Json::object();
}

double Worker::load_with(const Version& version, const std::function<void()>& load,
                         Deadline deadline) {
  const auto lock = lock_by(deadline);
  return swapper_.load_with(version, load, deadline);
}

Json Worker::release(const Json& body) {
  const auto lock = lock_by(deadline_in(body));
  sessions_.release();
  swapper_.release();
  return Json::object();
}

Json Worker::leave(const Json& body) {
  sessions_.leave(body.at("incarnation"), body.at("run_id"));
  return Json::object();
}

Json Worker::probe(const Json& body) {
  if (!probes_) throw Error("the receiver does not listen");
  if (body.contains("key"))
    return {{"arrived", probes_->has_arrived(body["key"], std::min(deadline_in(body), after(2)))}};
  Json offer = probes_->offer();
  offer["device"] = slots_.device().name();
  try {
    offer["nccl"] = slots_.device().is_gpu() ? gpu::nccl::version() : 0;
  } catch (const Error&) {
    offer["nccl"] = 0;
  }
  return offer;
}

Json Worker::lend(const Json& /*body*/) {
  if (!data_listener_) throw Error("the receiver does not listen");
  return peer_export_.offer(data_listener_);
}

Json Worker::send(const Json& body) {
  const Deadline deadline = deadline_in(body);
  const auto lock = lock_by(deadline);
  require_valid_weights(fault());
  const auto without = body.value("without", std::set<size_t>());
  const std::vector<TensorView> all = slots_.locate_all();
  Manifest tensors;
  std::vector<TensorView> views;
  for (size_t i = 0; i < all.size(); ++i) {
    if (without.contains(i)) continue;
    tensors.push_back(slots_.manifest()[i]);
    views.push_back(all[i]);
  }
  peer_export_.send(body.at("key"), tensors, views, deadline);
  return Json::object();
}

Json Worker::hash(const Json& body) {
  const auto lock = lock_by(deadline_in(body));
  const Gate::State gate = gate_->state();
  // No update writes the kept slots, so they can be hashed in any state.
  if (body.contains("kept_only")) return sums_json(slots_.sums());
  require_valid_weights(gate.fault);
  if (gate.closed) throw Error("an update is in progress; try again");
  return sums_json(slots_.sums());
}

}  // namespace weightsync::server_side
