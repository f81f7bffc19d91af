#include "trainer_side/background_jobs.h"

namespace weightsync::trainer_side {
namespace {

constexpr double kSlowestDisk = 10e6;  // bytes a second
constexpr double kLongestStall = 600;  // seconds
constexpr double kLongestUpload = 86400;

}  // namespace

void BackgroundJobs::connect(Group& group) {
  delivery_queue_.connect(group, timeout_);
  save_group_ = std::make_shared<SocketGroup>(group, after(timeout_));
}

BackgroundJobs::Job BackgroundJobs::identify(const std::shared_ptr<Update>& update,
                                             const Version& label, Captures captures,
                                             bool is_last) {
  const bool is_early = !captures.digest_checks.empty();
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
      const auto [sent, saved, digest_checks] = std::move(leases);
      for (const auto& check : digest_checks) check(deadline);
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
    digest_checks_ = std::async(std::launch::async, std::move(work));
  } else {
    work();
  }
  return job;
}

void BackgroundJobs::deliver(const Job& job, CaptureAttempt sent, Fleet& fleet,
                             const std::vector<uint64_t>& pooled, InFlight in_flight, Json adapter,
                             bool is_queued) {
  pending_.push_back({job.update, Update::kServing});
  if (sent.failure) return job.update->finish(Update::kServing, sent.failure);
  job.update->begin(Update::kServing);
  const bool streams = !sent.captured->snapshot;
  std::optional<std::promise<void>> streaming(std::in_place);
  auto transaction =
      std::make_shared<UpdateTransaction>(fleet.participants(),
                                          Delivery{std::move(sent.captured),
                                                   {.version = job.label, .in_flight = in_flight},
                                                   job.version,
                                                   std::move(adapter),
                                                   streaming->get_future()},
                                          timeout_);
  if (!streams) {
    is_queued ? delivery_queue_.skip_queued() : transaction->start(pooled);
    return delivery_queue_.send({job.update, job.label.step, std::move(transaction),
                                 is_queued ? std::optional(pooled) : std::nullopt});
  }
  delivery_queue_.send({job.update, job.label.step, transaction});
  const auto failure = failure_of([&] { transaction->stream(); });
  streaming.reset();
  delivery_queue_.wait();
  if (failure) job.update->finish(Update::kServing, refused(job.label.step, *failure));
}

void BackgroundJobs::save(const Job& job, CaptureAttempt saved, SaveRequest request, Disk& disk) {
  pending_.push_back({job.update, Update::kSaved});
  if (saved.failure) return job.update->finish(Update::kSaved, saved.failure);
  job.update->begin(Update::kSaved);
  const double save_timeout = timeout_for_saving(saved.captured.get(), request.state);
  const bool blocks = (saved.captured && !saved.captured->snapshot) || request.state.are_live;
  auto work = [job, save_timeout, &disk, &reader = save_reader_, socket_group = save_group_,
               held = std::move(request), lease = std::move(saved.captured),
               before = saves_.empty() ? std::shared_future<void>() : saves_.back()]() mutable {
    if (before.valid()) std::exchange(before, {}).wait();
    const Clock::time_point start = Clock::now();
    std::optional<Error> failure;
    try {
      const auto captured = std::move(lease);
      SaveRequest request = std::move(held);
      request.version = job.version.get();
      if (captured) failure = refusal_of(*captured, job.label.step);
      socket_group->set_deadline(after(save_timeout));
      const Path path =
          failure ? Path() : write_checkpoint(*socket_group, disk, captured.get(), request, reader);
      job.update->amend([&](Report& report) {
        report.checkpoint = path.string();
        report.phases["save"] = seconds_since(start);
      });
    } catch (const std::exception& error) {
      failure = cannot_save(job.label.step, error);
    }
    job.update->finish(Update::kSaved, failure);
  };
  if (blocks) return work();
  saves_.push_back(std::async(std::launch::async, std::move(work)));
}

double BackgroundJobs::timeout_for_saving(const HeldVersion* captured,
                                          const ResumeFiles& state) const {
  int64_t bytes = state.bytes() * save_group_->size();
  for (size_t i = 0; captured != nullptr && i < captured->manifest().size(); ++i)
    bytes += captured->manifest()[i].bytes();
  return timeout_ + kLongestStall + static_cast<double>(bytes) / kSlowestDisk;
}

void BackgroundJobs::run_on_all_with_long_timeout(const std::function<void()>& step) {
  save_group_->set_deadline(after(kLongestUpload));
  save_group_->run_on_all(step);
}

void BackgroundJobs::wait(size_t saves_left, bool for_deliveries) {
  if (digest_checks_.valid()) await(digest_checks_);
  if (for_deliveries) delivery_queue_.wait();
  for (; saves_.size() > saves_left; saves_.pop_front()) await(saves_.front());
}

RankStatus::Jobs BackgroundJobs::progress() const {
  RankStatus::Jobs progress;
  for (size_t i = 0; i < pending_.size(); ++i) {
    const Update::State state = pending_[i].update->state(pending_[i].part);
    if (!state.done) progress.running |= uint64_t{1} << i;
    if (state.failure) progress.failed |= uint64_t{1} << i;
    if (state.reported) progress.reported |= uint64_t{1} << i;
  }
  return progress;
}

BackgroundJobs::Unreported BackgroundJobs::settle(Group& group, const RankStatus::Jobs& all) {
  Unreported unreported;
  const std::vector<Pending> parts = std::exchange(pending_, {});
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto has = [&](uint64_t bits) { return (bits >> i & 1) != 0; };
    if (has(all.failed) && !has(all.reported)) {
      const auto failure = failure_of([&] {
        group.run_on_all([&] {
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
