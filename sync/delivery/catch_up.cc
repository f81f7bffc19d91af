#include "sync/delivery/catch_up.h"

#include "sync/base/log.h"

namespace weightsync {
namespace {

Credentials for_catching_up(Credentials credentials, const VersionOrder& order) {
  credentials.kind = SessionKind::kCatchUp;
  credentials.incarnation = order.trainer;
  credentials.started = order.started;
  credentials.order = order;
  return credentials;
}

}  // namespace

CatchUp::CatchUp(Group& group, std::shared_ptr<HealthMonitor> monitor, Credentials credentials,
                 double timeout, std::optional<bool> fan_out, Locality locality)
    : monitor_(std::move(monitor)),
      credentials_(std::move(credentials)),
      timeout_(timeout),
      fan_out_(fan_out),
      locality_(locality),
      socket_group_(group, after(timeout)),
      thread_(std::async(std::launch::async, [this] { watch(); })) {}

CatchUp::~CatchUp() {
  const Interrupt::Scope none(nullptr);
  stop(true);
}

void CatchUp::offer(const Delivery& delivery) {
  const std::lock_guard lock(mutex_);
  if (!delivery.held->snapshot || stopping_.is_raised()) return;
  if (!current_ || current_->order.precedes(delivery.order)) current_ = delivery;
}

std::optional<Delivery> CatchUp::withdraw() {
  const std::lock_guard lock(mutex_);
  return std::exchange(current_, std::nullopt);
}

void CatchUp::stop(bool cancels) {
  {
    const std::lock_guard lock(mutex_);
    stopping_.raise();
    if (cancels) cancelled_.raise();
    if (!is_delivering_) socket_group_.abort();
    current_.reset();
  }
  stopped_.notify_all();
  await(thread_);
}

std::optional<Json> CatchUp::next_job() {
  const Interrupt::Scope scope(&stopping_);
  while (true) {
    std::unique_lock lock(mutex_);
    if (stopped_.wait_until(lock, after(monitor_->interval()).time(),
                            [&] { return stopping_.is_raised(); }))
      return std::nullopt;
    // Read the offered version before polling: answers from before the offer may still show the
    // previous version.
    std::optional<OfferedVersion> offered;
    if (current_) offered = {current_->version.get(), current_->order, current_->was_committed};
    lock.unlock();
    monitor_->poll_all(credentials_);
    if (!offered) continue;
    const std::vector<std::string> urls = monitor_->behind(*offered);
    if (urls.empty()) continue;
    return Json{{"urls", urls},
                {"version_id", offered->version.id()},
                {"serving", monitor_->serving(offered->version)}};
  }
}

void CatchUp::run(const Json& job) {
  const Interrupt::Scope scope(&cancelled_);
  std::optional<Delivery> delivery;
  {
    const std::lock_guard lock(mutex_);
    if (current_ && job.at("version_id") == current_->version.get().id()) delivery = current_;
    is_delivering_ = true;
  }
  socket_group_.set_timeout(timeout_ + kGraceSeconds);
  if (socket_group_.any(!delivery)) return;  // the version was withdrawn on some rank

  const bool is_rank_zero = socket_group_.rank() == 0;
  const int64_t step = delivery->version.get().step;
  std::vector<EngineHandle> engines;
  for (const std::string url : job["urls"])
    engines.push_back(monitor_->engine_at(url, is_rank_zero));
  // The other engines may be rolled back during the transfer, so check again before the commit.
  const auto require_current = [&, order = delivery->order] {
    socket_group_.run_on_all([&] {
      if (is_rank_zero) monitor_->poll_all(credentials_);
      if (is_rank_zero && monitor_->is_replaced(order))
        throw Error("the version has been replaced");
    });
  };
  Fleet fleet(std::move(engines), {.transport = "tcp",
                                   .credentials = for_catching_up(credentials_, delivery->order),
                                   .requirement = Requirement::named("0"),
                                   .health =
                                       [](const std::string& /*name*/) {
                                         return HealthReport{Clock::time_point::max(), true};
                                       },
                                   .before_commit = require_current,
                                   .locality = locality_,
                                   .fan_out = fan_out_});
  fleet.connect(socket_group_, plan_request_for(delivery->held->tensors, Device()), timeout_);
  UpdateTransaction::Participants participants = fleet.participants();
  participants.serving.version = delivery->version.get();
  for (const std::string url : job["serving"])
    participants.serving.engines.push_back(monitor_->engine_at(url, is_rank_zero));
  UpdateTransaction transaction(std::move(participants), *std::exchange(delivery, std::nullopt),
                                timeout_, [this] { return !stopping_.is_raised(); });
  transaction.start({});
  const Report report = transaction.deliver(socket_group_);
  if (!is_rank_zero) return;
  for (const EngineReport& engine : report.engines)
    log::info(engine.name, " has caught up with step ", step,
              engine.source.empty() ? "" : ", from ", engine.source);
  for (const auto& [name, cause] : report.left_behind)
    log::info(name, " could not catch up with step ", step, ": ", cause);
}

void CatchUp::watch() {
  try {
    while (!stopping_.is_raised()) {
      const std::optional<Json> own =
          socket_group_.rank() == 0 ? next_job() : std::optional(Json());
      if (!own) break;
      socket_group_.set_timeout(1e9);  // `stop` ends this wait
      const Json job = socket_group_.broadcast_result([&] { return *own; });
      if (const auto failure = failure_of([&] { run(job); }))
        log::debug("catching up has failed: ", failure->what());
      end_idle_threads();  // catch-ups are rare
      const std::lock_guard lock(mutex_);
      is_delivering_ = false;
    }
  } catch (const std::exception& error) {
    log::debug("engines catch up no more: ", error.what());  // a rank has closed, or died
  }
  socket_group_.abort();
}

}  // namespace weightsync
