#include "cli/forwarder.h"

#include "sync/base/in_parallel.h"
#include "sync/base/log.h"

namespace weightsync::cli {
namespace {

using server_side::IncomingVersion;
using server_side::WeightBuffer;

// Waits for the required number of engines. Returns the `slots` answer of the first engine in the
// list that answered.
SlotsAnswer await_engines(const std::vector<EngineHandle>& engines, const Requirement& requirement,
                          double timeout) {
  std::vector<SlotsAnswer> answers(engines.size());
  std::vector<QuorumCall> calls(engines.size());
  for (size_t i = 0; i < engines.size(); ++i)
    calls[i].call = [&, i] { answers[i] = await_slots(engines[i].control, after(timeout)); };
  const size_t required = std::max<size_t>(requirement.of(engines.size()), 1);
  if (required > engines.size()) throw shortfall({}, engines.size(), required);
  const auto failures = await_quorum(calls, required);
  std::vector<EngineFailure> absent;
  for (size_t i = 0; i < engines.size(); ++i) {
    if (failures[i]) absent.push_back({engines[i].name, error_of(failures[i])});
  }
  if (engines.size() - absent.size() < required) throw shortfall(absent, engines.size(), required);
  return answers.at(std::ranges::find(failures, nullptr) - failures.begin());
}

// Returns the status of each engine that answers in time, with its place in the order.
std::vector<std::pair<Json, VersionOrder>> poll_all(const std::vector<Control>& engines,
                                                    double timeout) {
  std::vector<std::pair<Json, VersionOrder>> found(engines.size());
  in_parallel(engines.size(), [&](size_t i) {
    const double asked = clock_reading();
    const Json status = ask(engines[i], calls::kStatus, {}, after(std::min(timeout, kWatchLease)));
    found[i] = {status, EngineState::from(status, asked).order};
  });
  std::erase_if(found, [](const auto& each) { return each.first.is_null(); });
  return found;
}

template <typename T>
std::shared_future<T> ready(T value) {
  std::promise<T> promise;
  promise.set_value(std::move(value));
  return promise.get_future();
}

// Describes the staged buffer, which holds whole tensors.
HeldVersion held_in(const WeightBuffer& buffer, Manifest tensors, const SharedConfig& config,
                    const IncomingVersion& incoming) {
  for (const TensorInfo& info : incoming.session.offered) tensors.push_back(info);
  for (const size_t i : incoming.session.kept) tensors.at(i).is_kept = true;
  const auto outputs = std::make_shared<OutputRanges>(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].is_kept && tensors[i].count() > 0)
      (*outputs)[i].push_back({.tensor = i, .length = tensors[i].count(), .at = buffer.offsets[i]});
  }
  const std::string hash = manifest_hash(tensors);
  return {.tensors = std::make_shared<VersionTensors>(
              VersionTensors{.manifest = std::move(tensors), .hash = hash, .config = config}),
          .outputs = outputs,
          .pending_digests = ready(incoming.request.digests)};
}

}  // namespace

Forwarder::Forwarder(const RelayArguments& arguments, const CallOptions& access)
    : urls_(distinct_urls(arguments.engines)),
      access_(access),
      own_credentials_{.sender = random_key(), .watches = true} {
  const Requirement requirement = Requirement::named(arguments.require);
  transports_from(Device(), arguments.transport);
  std::vector<EngineHandle> engines;
  for (const std::string& url : urls_)
    controls_.push_back(engines.emplace_back(engine_at(url, access.token, true)).control);
  SlotsAnswer slots;
  try {
    slots = await_engines(engines, requirement, access.timeout);
  } catch (const Error& error) {
    throw restated(error, "cannot relay to ");
  }
  tensors_ = slots.tensors;
  // Adapter tensors are not declared, because a trainer offers its own adapter to a loader.
  std::erase_if(tensors_, [](const TensorInfo& info) { return info.role == Role::kAdapter; });
  rules_ = slots.rules;
  config_ = ignoring(config_from(slots.config), arguments.ignored);

  const auto on_order = [this](const VersionOrder& order) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<server_side::Coordinator> coordinator = coordinator_.lock();
    lock.unlock();
    if (coordinator) coordinator->advance_to(order);
  };
  const auto monitor = std::make_shared<HealthMonitor>(HealthMonitor::Options{
      .urls = urls_, .token = access.token, .timeout = access.timeout, .on_order = on_order});
  monitor->reuse_controls(engines);
  fleet_.emplace(
      std::move(engines),
      Fleet::Options{.transport = arguments.transport,
                     .credentials = own_credentials_,
                     .requirement = requirement,
                     .health = [monitor](const std::string& url) { return monitor->health(url); },
                     .fan_out = arguments.fan_out});
  catch_up_.emplace(single_rank_, monitor, own_credentials_, access.timeout, arguments.fan_out);
}

std::vector<Json> Forwarder::start(const std::shared_ptr<server_side::Coordinator>& coordinator) {
  std::vector<Json> statuses;
  for (const auto& [status, order] : poll_all(controls_, access_.timeout)) {
    coordinator->advance_to(order);
    statuses.push_back(status);
  }
  const std::lock_guard lock(mutex_);
  coordinator_ = coordinator;
  return statuses;
}

void Forwarder::pass_on_leave(const std::string& incarnation, Deadline deadline) const {
  in_parallel(controls_.size(), [&](size_t i) {
    ask(controls_[i], calls::kLeave, {incarnation}, before_cleanup(deadline));
  });
}

server_side::EngineModel Forwarder::declared() {
  server_side::EngineModel declared{.slot_regions = {tensors_}, .rules = rules_, .config = config_};
  for (const TensorInfo& info : tensors_)
    declared.slot_regions.regions.push_back(whole_of(info.shape));
  declared.hooks.loader = {
      .stage = [this](const Manifest& /*tensors*/, const WeightBuffer& buffer,
                      const IncomingVersion& incoming) { stage(buffer, incoming); },
      .load = [this](int64_t /*step*/, Deadline deadline) { commit(deadline); },
      .allocate_buffer = [this](const Manifest& tensors) { return allocate_buffer(tensors); },
      .renew = std::bind_front(&Forwarder::renew, this)};
  declared.hooks.end = [this] { end(); };
  return declared;
}

std::shared_ptr<WeightBuffer> Forwarder::allocate_buffer(const Manifest& tensors) {
  for (const uint64_t id : fleet_->drop_lost_links(single_rank_, pool_.ids())) pool_.retire(id);
  auto buffer = WeightBuffer::allocate(tensors, [&](int64_t size) {
    if (std::exchange(snapshot_bytes_, size) != size) pool_.clear();
    pool_.count_leases();
    const auto snapshot = pool_.take(size + kAlignment, Placement::kSharedHost, Device());
    receiving_ = snapshot;
    pool_.count_leases();
    pool_.release();  // a relay keeps no spare, as each snapshot holds the whole model
    return std::shared_ptr<Memory>(snapshot, snapshot->memory.get());  // this pointer is a lease
  });
  buffer->snapshot = receiving_.lock();
  return buffer;
}

void Forwarder::stage(const WeightBuffer& buffer, const IncomingVersion& incoming) {
  // An engine that hangs must time out well before the trainer's call does.
  const double timeout = 0.8 * seconds_until(incoming.deadline);
  const auto captured = std::make_shared<HeldVersion>(held_in(buffer, tensors_, config_, incoming));
  captured->snapshot = receiving_.lock();
  UpdateRequest request = incoming.request.update;
  request.route = {};
  // The trainer's commit may wait for its other engines.
  request.commit_delay += kGraceSeconds + seconds_until(incoming.deadline) - timeout;
  staged_ = {captured, request,       ready(request.version), incoming.request.adapter,
             {},       incoming.order};
  Credentials credentials = incoming.session.credentials;
  credentials.run_id.clear();  // the relay has checked it
  credentials.sender = own_credentials_.sender;
  credentials.watches = true;
  if (credentials.kind == SessionKind::kPush) {
    // A push must follow every version that the engines serve, even one that we have not heard of.
    for (const auto& [status, order] : poll_all(controls_, kWatchLease))
      staged_->order = later_of(staged_->order, order.overridden());
  }
  if (!credentials.is_trainer()) credentials.order = staged_->order;
  fleet_->act_for(credentials);
  // The engines may have the version already, so the relay's own catch-up decides who gets it.
  if (credentials.catches_up()) return;

  const Deadline deadline = after(timeout);
  trainer_deadline_ = incoming.deadline;
  fleet_->connect(single_rank_, plan_request_for(captured->tensors, Device()), timeout / 2);
  transaction_.emplace(fleet_->participants(), *staged_, seconds_until(deadline), [this] {
    has_progressed_ = true;
    return Clock::now() < trainer_deadline_;
  });
  transaction_->start(pool_.ids());
  transaction_->stage(socket_group_);
  const std::lock_guard lock(mutex_);
  for (const EngineLink* link : transaction_->links())
    awaiting_commit_.emplace_back(link->engine.control, link->session);
}

// The transaction renews the engines' deadlines during its steps, but not between them.
bool Forwarder::renew(double idle_seconds, Deadline deadline) {
  std::unique_lock lock(mutex_);
  const std::vector<std::pair<Control, SessionId>> engines = awaiting_commit_;
  lock.unlock();
  in_parallel(engines.size(), [&](size_t i) {
    const auto& [control, session] = engines[i];
    ask(control, calls::kRenew, {session, idle_seconds}, std::min(deadline, after(kReplySeconds)));
  });
  return has_progressed_.exchange(false);
}

void Forwarder::stop_renewing() {
  const std::lock_guard lock(mutex_);
  awaiting_commit_.clear();
}

void Forwarder::commit(Deadline deadline) {
  trainer_deadline_ = deadline;
  stop_renewing();
  if (transaction_) {
    transaction_->commit(socket_group_);
    for (const auto& [name, cause] : transaction_->absent())
      log::warning("step ", staged_->version.get().step, " leaves ", name,
                   " behind: ", cause.what());
  }
  catch_up_->withdraw();
  catch_up_->offer(transaction_ ? transaction_->delivery() : *staged_);
}

void Forwarder::end() {
  stop_renewing();
  if (transaction_)
    transaction_->abort();  // aborts on the engines that have staged but were not told to commit
  transaction_.reset();
  staged_.reset();
}

}  // namespace weightsync::cli
