#include "trainer_side/fleet/delivery_queue.h"

#include "sync/base/log.h"

namespace weightsync::trainer_side {
namespace {

void end_as_skipped(Dispatch::Errand errand) {
  errand.courier.reset();
  if (!errand.update) return;
  errand.update->amend([](Report& report) { report.skipped = true; });
  errand.update->finish(Update::kServing, std::nullopt);
}

}  // namespace

void Dispatch::connect(Group& group, double timeout) {
  timeout_ = timeout;
  crew_ = std::make_unique<Crew>(group, after(timeout));
}

void Dispatch::send(Errand errand) {
  std::unique_lock lock(mutex_);
  queue_.push_back(std::move(errand));
  if (std::exchange(is_working_, true)) return;
  lock.unlock();
  thread_ = std::async(std::launch::async, [this] { work(); });
}

void Dispatch::skip_queued() {
  std::unique_lock lock(mutex_);
  if (queue_.empty() || !queue_.back().queued) return;
  Errand skipped = std::exchange(queue_.back(), {.queued = std::vector<uint64_t>()});
  lock.unlock();
  end_as_skipped(std::move(skipped));
}

bool Dispatch::is_busy() const {
  const std::lock_guard lock(mutex_);
  return is_working_;
}

std::shared_ptr<const Captured> Dispatch::under_way() const {
  const std::lock_guard lock(mutex_);
  return is_working_ ? under_way_.lock() : nullptr;
}

void Dispatch::wait() const {
  if (thread_.valid()) await(thread_);
}

void Dispatch::work() {
  const Interrupt::Scope scope(&hurrying_);
  for (std::unique_lock lock(mutex_);; lock.lock()) {
    is_working_ = !queue_.empty();
    if (!is_working_) return;
    Errand errand = std::move(queue_.front());
    queue_.pop_front();
    if (errand.courier) under_way_ = errand.courier->delivery().captured;
    lock.unlock();
    run(std::move(errand));
  }
}

// Each is told once, and not at every step.
void Dispatch::note_absences(const Report& report, int64_t step) {
  if (crew_->rank() != 0) return;
  for (const auto& [name, cause] : report.left_behind) {
    if (!left_behind_.contains(name))
      log::warning("step ", step, " leaves ", name, " behind: ", cause);
  }
  for (const EngineReport& engine : report.engines) {
    if (left_behind_.contains(engine.name)) log::info(engine.name, " is back, with step ", step);
  }
  left_behind_ = report.left_behind;
}

void Dispatch::run(Errand errand) {
  Courier* courier = errand.courier.get();
  std::optional<Error> failure;
  try {
    if (errand.queued) {
      crew_->set_deadline(after(timeout_ + kGraceSeconds));
      if (std::ranges::min(crew_->gather(courier != nullptr ? 1 : 0)) == 0)
        return end_as_skipped(std::move(errand));
      courier->set_out(*crew_);
      courier->start(*errand.queued);
    }
    Report done = courier->deliver(*crew_);
    note_absences(done, errand.step);
    if (on_delivered) on_delivered(courier->delivery());
    errand.update->amend([&](Report& report) {
      report.engines = std::move(done.engines);
      report.left_behind = std::move(done.left_behind);
      report.phases.merge(done.phases);
    });
  } catch (const std::exception& error) {
    if (courier == nullptr) return;
    failure = refusal_of(*courier->delivery().captured, errand.step)
                  .value_or(cannot_publish(errand.step, error));
  }
  errand.courier.reset();  // its lease ends before the update does
  errand.update->finish(Update::kServing, failure);
}

}  // namespace weightsync::trainer_side
