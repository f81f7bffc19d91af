#include "trainer_side/report/update.h"

#include <span>

#include "sync/base/interrupt.h"
#include "sync/collective/group.h"

namespace weightsync::trainer_side {

Error cannot_publish(int64_t step, const std::exception& cause) {
  // Every cause but a GroupError begins with an engine's name.
  const bool is_of_the_ranks = dynamic_cast<const GroupError*>(&cause) != nullptr;
  return restated(cause, cat("cannot publish step ", step, is_of_the_ranks ? ": " : " to "),
                  Error::kEngine);
}

Error cannot_save(int64_t step, const std::exception& cause) {
  return restated(cause, cat("cannot save step ", step, ": "), Error::kCheckpoint);
}

Error cannot_store(int64_t step, const std::exception& cause) {
  Error error = restated(cause, cat("cannot store step ", step, ": "), Error::kStore);
  // An anchor's files are made by the code that makes a checkpoint's.
  return error.kind() == Error::kCheckpoint ? Error(Error::kStore, error.what()) : error;
}

Error refused(int64_t step, const std::exception& cause) {
  return restated(cause, cat("step ", step, " was refused: "));
}

std::optional<Error> joined(const std::optional<Error>& first, const std::optional<Error>& second) {
  if (!first || !second || std::string_view(first->what()) == second->what())
    return second ? second : first;
  return Error(first->kind(), cat(first->what(), "\n", second->what()));
}

std::optional<Report> Update::wait(Until until, Deadline deadline) {
  if (until == kUntilServing && is_only_stored_) {
    throw Error(
        "the publisher has no engines, and cannot tell when those that follow its store serve a "
        "version. Wait until it is \"stored\", and have the rollouts check the engine's step");
  }
  const std::span<State> awaited =
      until == kUntilAll ? std::span<State>(parts_) : std::span<State>(parts_).subspan(until, 1);
  std::unique_lock lock(mutex_);
  if (!changed_.wait_until(lock, deadline.time(),
                           [&] { return std::ranges::all_of(awaited, &State::done); }))
    return std::nullopt;
  std::optional<Error> failure;
  for (State& part : awaited) {
    failure = joined(failure, part.failure);
    part.reported = true;
  }
  if (failure) throw Error(*failure);
  return report_;
}

bool Update::done() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(parts_, &State::done);
}

Update::State Update::state(Part part) const {
  const std::lock_guard lock(mutex_);
  return parts_[part];
}

std::optional<Error> Update::outcome(Part part) {
  for (;; check_interrupt()) {
    std::unique_lock lock(mutex_);
    if (changed_.wait_until(lock, next_check(), [&] { return parts_[part].done; }))
      return parts_[part].failure;
  }
}

void Update::begin(Part part) {
  const std::lock_guard lock(mutex_);
  parts_[part].done = false;
}

void Update::finish(Part part, std::optional<Error> failure) {
  const std::lock_guard lock(mutex_);
  parts_[part] = {true, false, std::move(failure)};
  const std::array times{&report_.serving_seconds, &report_.saved_seconds, &report_.stored_seconds};
  *times.at(part) = elapsed();
  changed_.notify_all();
}

}  // namespace weightsync::trainer_side
