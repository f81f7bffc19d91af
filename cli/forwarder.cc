#include "cli/forwarder.h"

#include <numeric>

#include "sync/base/in_parallel.h"
#include "sync/base/log.h"
#include "sync/transport/snapshot_generation.h"

namespace weightsync::cli {
namespace {

using namespace trainer_side;
using server_side::Area;

// The rest of a call's time is for telling the trainer what has happened.
constexpr double kShareOfTheTime = 0.8;

// The answer of the first engine that gives one.
Json await_engines(const std::vector<Engine>& engines, const Requirement& requirement,
                   double timeout) {
  std::vector<Json> answers(engines.size());
  std::vector<Attendee> attendees(engines.size());
  for (size_t i = 0; i < engines.size(); ++i)
    attendees[i].call = [&, i] { answers[i] = await_slots(engines[i].control, after(timeout)); };
  const size_t required = std::max<size_t>(requirement.of(engines.size()), 1);
  if (required > engines.size()) throw shortfall({}, engines.size(), required);
  const auto failures = await_quorum(attendees, required);
  std::vector<Absence> absent;
  for (size_t i = 0; i < engines.size(); ++i) {
    if (failures[i]) absent.push_back({engines[i].name, error_of(failures[i])});
  }
  if (engines.size() - absent.size() < required) throw shortfall(absent, engines.size(), required);
  return *std::ranges::find_if_not(answers, &Json::is_null);
}

// A push follows all that the engines serve, of which the relay may not have heard yet.
VersionOrder place_after(const std::vector<Control>& engines, const VersionOrder& earliest) {
  std::vector<VersionOrder> places(engines.size(), earliest);
  in_parallel(engines.size(), [&](size_t i) {
    const double asked = clock_reading();
    const Json status = engines[i]("", nullptr, after(kWatchLease));
    places[i] = EngineState::from(status, asked).order.overridden();
  });
  return std::accumulate(places.begin(), places.end(), earliest, later_of);
}

template <typename T>
std::shared_future<T> ready(T value) {
  std::promise<T> promise;
  promise.set_value(std::move(value));
  return promise.get_future();
}

// As if a trainer of one rank had captured it. `notes` are a loader's.
std::shared_ptr<Captured> as_captured(Manifest tensors, const SharedConfig& config,
                                      const Area& area, const Json& notes) {
  for (const TensorInfo info : notes.at("offered")) tensors.push_back(info);
  for (const size_t i : notes.at("kept")) tensors.at(i).is_kept = true;
  const auto form = std::make_shared<Form>(Form{.hash = manifest_hash(tensors)});
  const auto order = std::make_shared<Order>(Order{form});
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::vector<Piece>& pieces = order->pieces.emplace_back();
    if (!tensors[i].is_kept && tensors[i].count() > 0)
      pieces.push_back({.tensor = i, .length = tensors[i].count(), .at = area.offsets[i]});
  }
  form->manifest = std::move(tensors);
  form->config = config;
  return std::make_shared<Captured>(Captured{
      .order = order, .verdict = ready(notes.at("digests").get<std::vector<std::string>>())});
}

}  // namespace

Forwarder::Forwarder(const RelayArguments& arguments, const Access& access)
    : urls_(distinct_urls(arguments.engines)),
      access_(access),
      own_{.sender = random_key(), .watches = true} {
  const Requirement requirement = Requirement::named(arguments.require);
  std::vector<Engine> engines;
  for (const std::string& url : urls_)
    controls_.push_back(engines.emplace_back(engine_at(url, access.token, true)).control);
  Json slots;
  try {
    slots = await_engines(engines, requirement, access.timeout);
  } catch (const Error& error) {
    throw restated(error, "cannot relay to ");
  }
  tensors_ = slots.at("slots");
  // A trainer offers a loader its adapter.
  std::erase_if(tensors_, [](const TensorInfo& info) { return info.role == Role::kAdapter; });
  rules_ = load_rules_in(slots);
  config_ = ignoring(config_from(slots.value("config", Json())), arguments.ignored);

  const auto keep_up = [this](const VersionOrder& order) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<server_side::Lead> lead = lead_.lock();
    lock.unlock();
    if (lead) lead->advance_to(order);
  };
  const auto lookout = std::make_shared<Lookout>(Lookout::Options{
      .urls = urls_, .token = access.token, .timeout = access.timeout, .on_order = keep_up});
  lookout->know(engines);
  fleet_.emplace(std::move(engines), Fleet::Options{.transport = "auto",
                                                    .credentials = own_,
                                                    .requirement = requirement,
                                                    .news = [lookout](const std::string& url) {
                                                      return lookout->news(url);
                                                    }});
  catch_up_.emplace(alone_, lookout, own_, access.timeout);
}

std::vector<Json> Forwarder::start(const std::shared_ptr<server_side::Lead>& lead) {
  std::vector<Json> statuses(controls_.size());
  in_parallel(controls_.size(), [&](size_t i) {
    const double asked = clock_reading();
    Json status = controls_[i]("", nullptr, after(std::min(access_.timeout, kWatchLease)));
    lead->advance_to(EngineState::from(status, asked).order);
    statuses[i] = std::move(status);
  });
  std::erase(statuses, Json());
  const std::lock_guard lock(mutex_);
  lead_ = lead;
  return statuses;
}

void Forwarder::pass_on_leave(const std::string& incarnation) const {
  in_parallel(controls_.size(), [&](size_t i) {
    controls_[i]("leave", {{"incarnation", incarnation}}, after(0.5));  // within its own second
  });
}

server_side::Declared Forwarder::declared() {
  server_side::Declared declared{.holdings = {tensors_}, .rules = rules_, .config = config_};
  for (const TensorInfo& info : tensors_) declared.holdings.regions.push_back(whole_of(info.shape));
  declared.host.loader = {.stage = [this](const Manifest& /*tensors*/, const Area& area,
                                          const Json& notes) { stage(area, notes); },
                          .pause = [](InFlight /*in_flight*/, Deadline /*deadline*/) {},
                          .load = [this](int64_t /*step*/, Deadline deadline) { commit(deadline); },
                          .end = [this] { end(); },
                          .room = [this](const Manifest& tensors) { return room(tensors); }};
  return declared;
}

std::vector<uint64_t> Forwarder::pooled() const {
  std::vector<uint64_t> ids(pool_.size());
  std::ranges::transform(pool_, ids.begin(), [](const auto& snapshot) { return snapshot->id; });
  return ids;
}

std::shared_ptr<Area> Forwarder::room(const Manifest& tensors) {
  for (const uint64_t id : fleet_->drop_lost_links(alone_, pooled()))
    std::erase_if(pool_, [&](const auto& snapshot) { return snapshot->id == id; });
  return Area::allocate(tensors, [&](int64_t size) {
    std::shared_ptr<Snapshot> taken;
    std::erase_if(pool_, [&](const std::shared_ptr<Snapshot>& snapshot) {
      if (snapshot.use_count() > 1) return false;
      if (!taken && snapshot->memory->size() == size + kAlignment) taken = snapshot;
      return taken != snapshot;
    });
    if (!taken) {
      taken = pool_.emplace_back(
          new_snapshot(crew_, ++last_id_, size + kAlignment, Placement::kSharedHost, Device()));
    }
    begin_generation(taken->file);
    return std::shared_ptr<Memory>(taken, taken->memory.get());  // which is a lease
  });
}

void Forwarder::stage(const Area& area, const Json& notes) {
  const Deadline deadline = after(notes.at("timeout").get<double>() * kShareOfTheTime);
  const std::shared_ptr<Captured> captured = as_captured(tensors_, config_, area, notes);
  captured->snapshot = *std::ranges::find(
      pool_, area.memory->data(), [](const auto& snapshot) { return snapshot->memory->data(); });
  const Json& call = notes.at("call");
  const Version version{call.at("step"), call.value("origin", call.at("incarnation")),
                        call.at("sequence"), call.at("digest")};
  const Json passed_on{{"origin", version.incarnation},
                       {"in_flight", call.value("in_flight", "finish")},
                       {"adapter", notes.at("adapter")},
                       // The trainer's commit may wait for its other engines.
                       {"linger", call.value("linger", 0.0) + kGraceSeconds +
                                      notes["timeout"].get<double>() * (1 - kShareOfTheTime)}};

  staged_ = {captured, version.sequence, ready(version), passed_on, {}, notes.at("order")};
  Credentials credentials = notes.at("credentials");
  credentials.run_id.clear();  // the relay has checked it
  credentials.sender = own_.sender;
  credentials.watches = true;
  if (credentials.is_push && !credentials.catches_up)
    staged_->order = place_after(controls_, staged_->order);
  if (credentials.is_push) credentials.order = staged_->order;
  fleet_->act_for(credentials);
  // The engines may have the version already, so the relay's own catch-up decides who gets it.
  if (credentials.catches_up) return;

  fleet_->connect(alone_, cargo_of(captured->order->form, Device()), seconds_until(deadline) / 2);
  courier_.emplace(fleet_->round(), *staged_, seconds_until(deadline));
  courier_->start(pooled());
  courier_->stage(crew_);
}

void Forwarder::commit(Deadline deadline) {
  if (courier_) {
    courier_->commit(crew_, after(seconds_until(deadline) * kShareOfTheTime));
    for (const auto& [name, cause] : courier_->absent())
      log::warning("step ", staged_->version.get().step, " leaves ", name,
                   " behind: ", cause.what());
  }
  catch_up_->withdraw();
  catch_up_->offer(courier_ ? courier_->delivery() : *staged_);
}

void Forwarder::end() {
  if (courier_) courier_->abort();  // of those that have staged, and were not told to commit
  courier_.reset();
  staged_.reset();
}

}  // namespace weightsync::cli
