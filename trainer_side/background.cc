#include "trainer_side/background.h"

namespace weightsync::trainer_side {
namespace {

constexpr double kSlowestDisk = 10e6;  // bytes a second
constexpr double kLongestStall = 600;  // seconds
constexpr double kLongestUpload = 86400;

// Waits for the verdict.
std::optional<Error> refusal_of(const Captured& captured, int64_t step) {
  try {
    captured.digests();
    return std::nullopt;
  } catch (const std::exception& cause) {
    return refused(step, cause);
  }
}

}  // namespace

Error cannot_publish(int64_t step, const std::exception& cause) {
  return restated(cause, cat("cannot publish step ", step, " to "), Error::kEngine);
}

Error cannot_save(int64_t step, const std::exception& cause) {
  return restated(cause, cat("cannot save step ", step, ": "), Error::kCheckpoint);
}

Error refused(int64_t step, const std::exception& cause) {
  return restated(cause, cat("step ", step, " was refused: "));
}

void Background::connect(Group& group) {
  delivery_crew_ = std::make_shared<Crew>(group, after(timeout_));
  save_crew_ = std::make_shared<Crew>(group, after(timeout_));
}

Background::Job Background::identify(const std::shared_ptr<Update>& update, const Version& label,
                                     Captures captures, bool is_last) {
  const bool is_early = !captures.judges.empty();
  const bool ends_serving = is_early && is_last;
  if (ends_serving) {
    pending_.push_back({update, Update::kServing});
    update->begin(Update::kServing);
  }
  std::promise<Version> identified;
  Job job{update, label, identified.get_future()};
  auto work = [=, version = label, leases = std::move(captures), identified = std::move(identified),
               deadline = after(timeout_)]() mutable {
    std::optional<Error> refusal;
    {
      const auto [sent, saved, judges] = std::move(leases);
      for (const auto& judge : judges) judge(deadline);
      for (const auto& captured : {sent.captured, saved.captured}) {
        if (captured && version.digest.empty() && !refusal_of(*captured, version.step))
          version.digest = version_digest(captured->manifest(), captured->digests());
      }
      if (sent.captured && !saved.captured) refusal = refusal_of(*sent.captured, version.step);
    }
    update->amend([&](Report& report) { report.version_id = version.id(); });
    identified.set_value(version);
    if (ends_serving) update->finish(Update::kServing, refusal);
  };
  if (is_early) {
    verdicts_ = std::async(std::launch::async, std::move(work));
  } else {
    work();
  }
  return job;
}

void Background::deliver(const Job& job, Attempt sent, Fleet& fleet,
                         const std::vector<uint64_t>& pooled, Json notes) {
  pending_.push_back({job.update, Update::kServing});
  if (sent.failure) return job.update->finish(Update::kServing, sent.failure);
  job.update->begin(Update::kServing);
  Delivery lease{std::move(sent.captured), job.label.sequence, job.version, after(timeout_),
                 std::move(notes)};
  delivery_crew_->set_deadline(after(timeout_ + kGraceSeconds));
  std::optional<std::promise<void>> streaming;
  std::optional<Delivery> streamed;
  if (lease.captured->snapshot) {
    fleet.start(lease, pooled);
  } else {
    lease.streamed = streaming.emplace().get_future();
    streamed = lease;
  }
  auto work = [job, &fleet, crew = delivery_crew_, lease = std::move(lease)]() mutable {
    const int64_t step = job.label.step;
    std::optional<Error> failure;
    {
      const Delivery delivery = std::move(lease);
      try {
        const auto engines = fleet.finish(*crew, delivery);
        job.update->amend([&](Report& report) { report.engines = engines; });
      } catch (const std::exception& error) {
        failure = refusal_of(*delivery.captured, step).value_or(cannot_publish(step, error));
      }
    }
    job.update->finish(Update::kServing, failure);
  };
  delivery_ = std::async(std::launch::async, std::move(work));
  if (!streamed) return;
  const auto failure = failure_of([&] {
    if (!fleet.empty()) fleet.stream(*streamed);
  });
  streaming.reset();
  delivery_.wait();
  if (failure) job.update->finish(Update::kServing, refused(job.label.step, *failure));
}

void Background::save(const Job& job, Attempt saved, SaveRequest request, Disk& disk) {
  pending_.push_back({job.update, Update::kSaved});
  if (saved.failure) return job.update->finish(Update::kSaved, saved.failure);
  job.update->begin(Update::kSaved);
  const double patience = patience_for_saving(saved.captured.get(), request.state);
  const bool blocks = (saved.captured && !saved.captured->snapshot) || request.state.are_live;
  auto work = [job, patience, &disk, &reader = save_reader_, crew = save_crew_,
               held = std::move(request), lease = std::move(saved.captured),
               before = saves_.empty() ? std::shared_future<void>() : saves_.back()]() mutable {
    if (before.valid()) std::exchange(before, {}).wait();
    std::optional<Error> failure;
    try {
      const auto captured = std::move(lease);
      SaveRequest request = std::move(held);
      request.version = job.version.get();
      if (captured) failure = refusal_of(*captured, job.label.step);
      crew->set_deadline(after(patience));
      const Path path =
          failure ? Path() : write_checkpoint(*crew, disk, captured.get(), request, reader);
      job.update->amend([&](Report& report) { report.checkpoint = path.string(); });
    } catch (const std::exception& error) {
      failure = cannot_save(job.label.step, error);
    }
    job.update->finish(Update::kSaved, failure);
  };
  if (blocks) return work();
  saves_.push_back(std::async(std::launch::async, std::move(work)));
}

double Background::patience_for_saving(const Captured* captured, const StateFiles& state) const {
  int64_t bytes = state.bytes() * save_crew_->size();
  for (size_t i = 0; captured != nullptr && i < captured->manifest().size(); ++i)
    bytes += captured->manifest()[i].bytes();
  return timeout_ + kLongestStall + static_cast<double>(bytes) / kSlowestDisk;
}

void Background::agree_slowly(const std::function<void()>& step) {
  save_crew_->set_deadline(after(kLongestUpload));
  save_crew_->agree(step);
}

void Background::wait(size_t saves_left) {
  for (std::future<void>* job : {&verdicts_, &delivery_}) {
    if (job->valid()) std::exchange(*job, {}).wait();
  }
  for (; saves_.size() > saves_left; saves_.pop_front()) saves_.front().wait();
}

void Background::wait_for_delivery() const {
  if (delivery_.valid()) delivery_.wait();
}

Background::Progress Background::progress() const {
  Progress progress;
  for (size_t i = 0; i < pending_.size(); ++i) {
    const Update::State state = pending_[i].update->state(pending_[i].part);
    if (!state.done) progress.running |= uint64_t{1} << i;
    if (state.failure) progress.failed |= uint64_t{1} << i;
    if (state.reported) progress.reported |= uint64_t{1} << i;
  }
  return progress;
}

Background::Unreported Background::settle(Group& group, const Progress& all) {
  Unreported unreported;
  const std::vector<Pending> parts = std::exchange(pending_, {});
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto has = [&](uint64_t bits) { return (bits >> i & 1) != 0; };
    if (has(all.failed) && !has(all.reported)) {
      const auto failure = failure_of([&] {
        group.agree([&] {
          if (const auto mine = parts[i].update->state(parts[i].part).failure) throw Error(*mine);
        });
      });
      if (failure) unreported.failure = joined(unreported.failure, *failure);
      unreported.of_a_save |= parts[i].part == Update::kSaved;
    } else if (!has(all.failed) && has(all.running)) {
      pending_.push_back(parts[i]);
    }
  }
  return unreported;
}

}  // namespace weightsync::trainer_side
