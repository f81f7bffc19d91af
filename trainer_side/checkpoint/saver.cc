#include "trainer_side/checkpoint/saver.h"

namespace weightsync::trainer_side {

Saver::Saver(int rank, const SaveOptions& options)
    : is_rank_zero_(rank == 0), shard_bytes_(options.shard_bytes) {
  if (is_rank_zero_ && !options.folder.empty())
    run_.emplace(options.folder, options.policy, *options.disk);
}

RankStatus::Saving Saver::propose(const CallHeader& header, std::optional<bool> save,
                                  const SaveArgs& save_args) {
  const bool has_state = save_args.state != nullptr;
  if (save_args.check_state) save_args.check_state();  // first, as it may have collectives
  Schedule::Due due;
  if (run_) {
    due = run_->plan(header.step, save_args.epoch, save, has_state);
    due.state |=
        due.checkpoint && has_state && (header.call == CallHeader::kSave || !save_args.exports);
  } else if (is_rank_zero_ && (save.value_or(false) || has_state)) {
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

Schedule::Due Saver::decide(const RankStatus::Saving& all) {
  if (all.has_state && all.lacks_state)
    throw Error(Error::kCheckpoint, "some ranks gave state=, and others did not. Give it on all");
  return {all.is_due, all.state_is_due};
}

std::optional<Error> Saver::upload_failure(Group& group, const RankStatus::Saving& all) {
  if (!all.upload_failed) return std::nullopt;
  return failure_of([&] { group.run_on_all([&] { throw_upload_failure(); }); });
}

void Saver::throw_upload_failure() {
  if (const auto failure = std::exchange(upload_failure_, std::nullopt)) throw Error(*failure);
}

void Saver::note(int64_t step, const SaveArgs& save_args, const Schedule::Due& due) {
  if (run_) run_->note(step, save_args.epoch, due);
}

SaveRequest Saver::request_for(Group& group, const SaveArgs& save_args, const VersionSchema* schema,
                               bool with_state) {
  SaveRequest request{.run = run_ ? &*run_ : nullptr, .shard_bytes = shard_bytes_};
  if (run_) request.start = run_->start();
  group.run_on_all([&] {
    if (with_state) request.state = save_args.state();  // first, as it may have collectives
    if (!is_rank_zero_) return;
    if (save_args.label) request.label = save_args.label();
    request.label.epoch = save_args.epoch;
    if (schema != nullptr && save_args.sidecars) request.sidecars = save_args.sidecars(*schema);
    require_sidecar_names(request.sidecars.files);
  });
  return request;
}

SharedSchema Saver::schema_of(const Model& model, const Encoding& encoding) {
  if (std::string key = schema_key(model); key != schema_.first)
    schema_ = {std::move(key), own_schema(model, encoding)};
  return schema_.second;
}

void Saver::close() {
  if (run_) run_->close();
  throw_upload_failure();
}

}  // namespace weightsync::trainer_side
