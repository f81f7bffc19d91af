#include "trainer_side/pending_jobs.h"

#include "sync/base/interrupt.h"

namespace weightsync::trainer_side {

std::shared_future<Version> PendingJobs::check_digests(const PublishCall& call,
                                                       std::vector<CaptureResult> captures,
                                                       bool is_last, bool is_saved,
                                                       Deadline deadline) {
  const bool is_early = std::ranges::any_of(
      captures, [](const CaptureResult& each) { return each.finish != nullptr; });
  const bool ends_serving = is_early && is_last;
  if (ends_serving) {
    track(call.update, Update::kServing);
    call.update->begin(Update::kServing);
  }
  const auto known = std::make_shared<std::promise<Version>>();
  const std::shared_future<Version> future = known->get_future();
  auto work = [=, update = call.update, version = call.label,
               leases = std::move(captures)]() mutable {
    std::optional<Error> refusal;
    for (const CaptureResult& each : std::exchange(leases, {})) {
      if (each.finish) each.finish(deadline);
      if (!each.captured || !version.digest.empty()) continue;
      refusal = refusal_of(*each.captured, version.step);
      if (!refusal) version.digest = each.captured->tensors->digest_of(each.captured->digests());
    }
    update->amend([&](Report& report) { report.version_id = version.id(); });
    known->set_value(version);
    if (ends_serving) update->finish(Update::kServing, is_saved ? std::nullopt : refusal);
  };
  if (is_early) {
    digest_checks_ = Task(std::move(work));
  } else {
    work();
  }
  return future;
}

void PendingJobs::await_digests() const {
  if (digest_checks_.valid()) await(digest_checks_);
}

RankStatus::Jobs PendingJobs::progress() const {
  RankStatus::Jobs progress;
  for (size_t i = 0; i < pending_.size(); ++i) {
    const Update::State state = pending_[i].update->state(pending_[i].part);
    if (!state.done) progress.running |= uint64_t{1} << i;
    if (state.failure) progress.failed |= uint64_t{1} << i;
    if (state.reported) progress.reported |= uint64_t{1} << i;
  }
  return progress;
}

Update::Failures PendingJobs::settle(Group& group, const RankStatus::Jobs& all) {
  Update::Failures unreported;
  const std::vector<PendingJob> parts = std::exchange(pending_, {});
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto has = [&](uint64_t bits) { return (bits >> i & 1) != 0; };
    if (has(all.failed) && !has(all.reported)) {
      const auto failure = failure_of([&] {
        group.run_on_all([&] {
          if (const auto mine = parts[i].update->state(parts[i].part).failure) throw Error(*mine);
        });
      });
      unreported[parts[i].part] = joined(unreported[parts[i].part], failure);
    } else if (!has(all.failed) && has(all.running)) {
      pending_.push_back(parts[i]);
    }
  }
  return unreported;
}

}  // namespace weightsync::trainer_side
