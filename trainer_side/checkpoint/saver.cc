#include "trainer_side/checkpoint/saver.h"

#include "sync/base/interrupt.h"

namespace weightsync::trainer_side {

namespace {

constexpr double kSlowestDisk = 10e6;  // bytes a second
constexpr double kLongestStall = 600;  // seconds
constexpr double kLongestUpload = 86400;

}  // namespace

Saver::Saver(Group& group, SocketGroup& capture_group, const SaveOptions& options, double timeout)
    : group_(group), capture_group_(capture_group), options_(options), timeout_(timeout) {
  if (group.rank() == 0 && !options.folder.empty())
    run_.emplace(options.folder, options.policy, *options.disk);
}

RankStatus::Saving Saver::propose(const CallHeader& header, std::optional<bool> save,
                                  const SaveArgs& save_args) {
  const bool has_state = save_args.state != nullptr;
  if (save_args.check_state) save_args.check_state();  // first, as it may have collectives
  Schedule::SaveDecision due;
  if (run_) {
    due = run_->plan(header.step, save_args.epoch, save, has_state);
    due.state |=
        due.checkpoint && has_state && (header.call == CallHeader::kSave || !save_args.exports);
  } else if (group_.rank() == 0 && (save.value_or(false) || has_state)) {
    throw Error(Error::kCheckpoint,
                cat("there is no folder to save ", has_state ? "the state " : "",
                    "to. Give the Publisher one as checkpoints="));
  }
  if (due.checkpoint && !save_args.exports && !has_state)
    throw Error(Error::kCheckpoint, "with no export, there is nothing to save without state=");
  if (has_uploads() && !upload_failure_)
    upload_failure_ = failure_of([&] { run_->policy().uploads->check(); });
  return {.is_due = due.checkpoint,
          .state_is_due = due.state,
          .has_state = has_state,
          .lacks_state = !has_state,
          .upload_failed = upload_failure_.has_value()};
}

Schedule::SaveDecision Saver::decide(const RankStatus::Saving& all) {
  if (all.has_state && all.lacks_state)
    throw Error(Error::kCheckpoint, "some ranks gave state=, and others did not. Give it on all");
  return {all.is_due, all.state_is_due};
}

std::optional<Error> Saver::upload_failure(const RankStatus::Saving& all) {
  if (!all.upload_failed) return std::nullopt;
  return failure_of([&] { group_.run_on_all([&] { throw_upload_failure(); }); });
}

void Saver::throw_upload_failure() {
  if (const auto failure = std::exchange(upload_failure_, std::nullopt)) throw Error(*failure);
}

void Saver::note(int64_t step, const SaveArgs& save_args, const Schedule::SaveDecision& due) {
  if (run_) run_->note(step, save_args.epoch, due);
}

CaptureRequest Saver::request(const PublishCall& call) {
  if (call.saves_export) {
    export_cache_.open_call(group_, call.header, call.save_args.exported);
    export_cache_.compare_replicas(group_);
  } else if (!call.saves_model) {
    return {};
  }
  const GlobalModel& global = call.saves_export ? export_cache_.global() : *call.global;
  const std::string key = global.schema_key + (call.saves_export ? "" : call.schema->hash);
  if (key != schema_key_) {
    schema_ = call.saves_export
                  ? own_schema(global.model, options_.encoding)
                  : stored_schema(global.model, call.schema, options_.encoding, keeps_fp8);
    schema_key_ = key;
  }
  return {.global = &global, .schema = schema_, .needs_snapshot = true};
}

SaveRequest Saver::save_request(const PublishCall& call, bool has_weights) {
  const SaveArgs& save_args = call.save_args;
  SaveRequest request{.run = run_ ? &*run_ : nullptr, .shard_bytes = options_.shard_bytes};
  if (run_) request.start = run_->start();
  group_.run_on_all([&] {
    if (call.saves_state) request.state = save_args.state();  // first, as it may have collectives
    if (group_.rank() != 0) return;
    if (save_args.label) request.label = save_args.label();
    request.label.epoch = save_args.epoch;
    const auto& sidecars = save_args.sidecars ? save_args.sidecars : options_.sidecars;
    if (has_weights && sidecars) request.sidecars = sidecars(*schema_);
    require_sidecar_names(request.sidecars.files);
  });
  return request;
}

double Saver::timeout_for(const HeldVersion* captured, const ResumeFiles& state) const {
  int64_t bytes = state.bytes() * group_.size();
  for (size_t i = 0; captured != nullptr && i < captured->manifest().size(); ++i)
    bytes += captured->manifest()[i].bytes();
  return timeout_ + kLongestStall + static_cast<double>(bytes) / kSlowestDisk;
}

void Saver::take(const PublishCall& call, std::shared_ptr<const HeldVersion> captured) {
  const int64_t step = call.header.step;
  SaveRequest request;
  if (const auto failure = failure_of([&] { request = save_request(call, captured != nullptr); }))
    return call.update->finish(Update::kSaved, cannot_save(step, *failure));
  call.update->begin(Update::kSaved);
  const double timeout = timeout_for(captured.get(), request.state);
  const bool streams = captured && !captured->snapshot;
  const bool blocks = streams || request.state.are_live;
  auto work = [this, step, timeout, update = call.update, version = call.version,
               socket_group = save_group_, held = std::move(request), lease = std::move(captured),
               before = saves_.empty() ? std::shared_future<void>() : saves_.back()]() mutable {
    if (before.valid()) std::exchange(before, {}).wait();
    const Clock::time_point start = Clock::now();
    std::optional<Error> failure;
    try {
      const auto captured = std::move(lease);
      SaveRequest request = std::move(held);
      request.version = version.get();
      if (captured) failure = refusal_of(*captured, step);
      socket_group->set_deadline(after(timeout));
      const Path path = failure ? Path()
                                : write_checkpoint(*socket_group, *options_.disk, captured.get(),
                                                   request, reader_);
      update->amend([&](Report& report) {
        report.checkpoint = path.string();
        report.phases["save"] = seconds_since(start);
      });
    } catch (const std::exception& error) {
      failure = cannot_save(step, error);
    }
    update->finish(Update::kSaved, failure);
  };
  if (!blocks) return saves_.push_back(std::async(std::launch::async, std::move(work)));
  if (!streams) return work();
  // With no snapshot, the ranks wait for each other's writes between two buckets.
  capture_group_.set_timeout(timeout);
  work();
  capture_group_.set_timeout(timeout_ + kGraceSeconds);
}

void Saver::add_status(RankStatus& status) const {
  status.fleet.lost_ranks |= save_group_->broken();
  status.has_uploads = has_uploads();
}

void Saver::wait_until_left(size_t saves) {
  for (; saves_.size() > saves; saves_.pop_front()) await(saves_.front());
}

void Saver::close(bool together) {
  const auto close = [&] {
    if (run_) run_->close();
    throw_upload_failure();
  };
  if (!together) return close();
  save_group_->set_deadline(after(kLongestUpload));
  save_group_->run_on_all(close);
}

}  // namespace weightsync::trainer_side
