#include "trainer_side/delivery_queue.h"

#include "sync/base/log.h"
#include "trainer_side/capture/snapshot_capture.h"

namespace weightsync::trainer_side {
namespace {

void end_as_skipped(DeliveryQueue::QueuedDelivery job) {
  job.transaction.reset();
  if (!job.update) return;
  job.update->amend([](Report& report) { report.skipped = true; });
  job.update->finish(Update::kServing, std::nullopt);
}

}  // namespace

void DeliveryQueue::connect(Group& group, double timeout) {
  timeout_ = timeout;
  socket_group_ = std::make_unique<SocketGroup>(group, after(timeout));
}

void DeliveryQueue::send(QueuedDelivery job) {
  std::unique_lock lock(mutex_);
  queue_.push_back(std::move(job));
  if (std::exchange(is_working_, true)) return;
  lock.unlock();
  thread_ = Task([this] { work(); });
}

void DeliveryQueue::skip_queued() {
  std::unique_lock lock(mutex_);
  if (queue_.empty() || !queue_.back().queued) return;
  QueuedDelivery skipped = std::exchange(queue_.back(), {.queued = std::vector<uint64_t>()});
  lock.unlock();
  end_as_skipped(std::move(skipped));
}

bool DeliveryQueue::is_busy() const {
  const std::lock_guard lock(mutex_);
  return is_working_;
}

std::shared_ptr<const HeldVersion> DeliveryQueue::under_way() const {
  const std::lock_guard lock(mutex_);
  return is_working_ ? under_way_.lock() : nullptr;
}

void DeliveryQueue::wait() const {
  if (thread_.valid()) await(thread_);
}

void DeliveryQueue::work() {
  const Interrupt::Scope scope(&cancelled_);
  for (std::unique_lock lock(mutex_);; lock.lock()) {
    is_working_ = !queue_.empty();
    if (!is_working_) return;
    QueuedDelivery job = std::move(queue_.front());
    queue_.pop_front();
    if (job.transaction) under_way_ = job.transaction->delivery().held;
    lock.unlock();
    run(std::move(job));
  }
}

// Logs only when an engine drops out or comes back, and not at every step.
void DeliveryQueue::note_absences(const Report& report, int64_t step) {
  if (socket_group_->rank() != 0) return;
  for (const auto& [name, cause] : report.left_behind) {
    if (!left_behind_.contains(name))
      log::warning("step ", step, " leaves ", name, " behind: ", cause);
  }
  for (const EngineReport& engine : report.engines) {
    if (left_behind_.contains(engine.name)) log::info(engine.name, " is back, with step ", step);
  }
  left_behind_ = report.left_behind;
}

void DeliveryQueue::run(QueuedDelivery job) {
  UpdateTransaction* transaction = job.transaction.get();
  std::optional<Error> failure;
  try {
    if (job.queued) {
      socket_group_->set_deadline(after(timeout_ + kGraceSeconds));
      if (socket_group_->any(transaction == nullptr)) return end_as_skipped(std::move(job));
      transaction->drop_lost_engines(*socket_group_);
      transaction->start(*job.queued);
    }
    Report done = transaction->deliver(*socket_group_);
    note_absences(done, job.step);
    if (on_delivered) on_delivered(transaction->delivery());
    job.update->amend([&](Report& report) {
      report.engines = std::move(done.engines);
      report.left_behind = std::move(done.left_behind);
      report.phases.merge(done.phases);
    });
  } catch (const std::exception& error) {
    if (transaction == nullptr) return;
    failure = refusal_of(*transaction->delivery().held, job.step)
                  .value_or(cannot_publish(job.step, error));
  }
  job.transaction.reset();  // ends the snapshot's lease before the update finishes
  job.update->finish(Update::kServing, failure);
}

}  // namespace weightsync::trainer_side
