// What a publisher does with one version, once the ranks agree on the call.
#include <malloc.h>

#include "sync/collective/deferred_error.h"
#include "sync/delivery/send_plan.h"
#include "trainer_side/publisher.h"
#include "trainer_side/withdrawal.h"

namespace weightsync::trainer_side {

CaptureAttempt Publisher::capture_snapshot(SnapshotPool& pool, const GlobalModel& global,
                                           const SharedSchema& schema, Placement placement,
                                           Captures& captures, const DeltaRequest& delta_request) {
  SnapshotPool::Capture made;
  const auto capture = [&] { made = pool.capture(global, schema, placement, delta_request); };
  std::optional<Error> failure = failure_of(capture);
  if (failure && global.model.device.is_gpu() && (background_.has_saves() || pool.has_leases())) {
    // The GPU may have too little free memory beside the snapshots that are being saved or sent.
    background_.wait(0);
    if (catch_up_) catch_up_->withdraw();
    pool.count_leases();
    failure = failure_of(capture);
  }
  if (made.finish) captures.digest_checks.push_back(std::move(made.finish));
  return {made.captured, failure};
}

SharedSchema Publisher::schema_to_store(const Model& model, const SharedSchema& sent) {
  if (schemas_.first == sent) return schemas_.second;
  // Engines that take whole tensors get FP8 only through the dtype option. With such engines, that
  // option therefore says nothing about checkpoints.
  const bool is_fp8_asked = options_.encoding.dtype == DType::kF8E4M3 && gathered_.empty();
  schemas_ = {sent, stored_schema(model, sent, options_.checkpoint_encoding, is_fp8_asked)};
  return schemas_.second;
}

CaptureAttempt Publisher::capture_into(CaptureTarget& target, const GlobalModel& global,
                                       const SharedSchema& schema, Placement placement,
                                       bool needs_snapshot, Captures& captures,
                                       const DeltaRequest& delta_request) {
  if (options_.snapshot && needs_snapshot)
    return capture_snapshot(target.snapshots, global, schema, placement, captures, delta_request);
  CaptureAttempt made;
  made.failure =
      failure_of([&] { made.captured = target.buckets.check(global, schema, placement); });
  return made;
}

void Publisher::capture_export(const Call& call, GlobalModel& global, Captures& captures) {
  CaptureAttempt& saved = captures.saved;
  SharedSchema schema;
  saved.failure = failure_of([&] {
    global = exchange_call_header(*group_, call.header, call.save_args.exported, {},
                                  &export_model_cache_);
    compare_replicas(*group_, global, &export_model_cache_);
    schema = saver_.schema_of(global.model, options_.checkpoint_encoding);
  });
  if (schema) saved = capture_into(separate_, global, schema, Placement::kAnywhere, true, captures);
  if (saved.failure) saved.failure = cannot_save(call.header.step, *saved.failure);
}

Captures Publisher::capture(const GlobalModel& global, const Call& call,
                            const CallDecision& decision, Update& update) {
  const int64_t step = call.header.step;
  const bool delivers = decision.delivers;
  const bool saves = decision.saves_model;
  if (delivers || saves) compare_replicas(*group_, global, &model_cache_);
  Captures captures;
  const auto into = [&](CaptureTarget& target, const SharedSchema& schema, Placement placement,
                        bool needs_snapshot, const DeltaRequest& delta_request = {}) {
    CaptureAttempt made =
        capture_into(target, global, schema, placement, needs_snapshot, captures, delta_request);
    if (made.failure) made.failure = refused(step, *made.failure);
    return made;
  };
  const auto with_engines = [&](const std::function<void()>& check) {
    const std::optional<Error> failure = delivers ? failure_of(check) : std::nullopt;
    return failure ? std::optional(cannot_publish(step, *failure)) : std::nullopt;
  };

  const PlanRequest request = plan_request(global);
  const Clock::time_point start = Clock::now();
  const std::optional<Error> unconnected = with_engines([&] {
    gathered_.check(global.model);
    if (!call.is_queued) fleet_->connect(*group_, request, options_.timeout);
  });
  if (delivers)
    update.amend([&](Report& report) { report.phases["connect"] = seconds_since(start); });
  const SharedSchema schema = as_schema(fleet_->tensors(request));
  const SharedSchema stored = saves ? schema_to_store(global.model, schema) : nullptr;
  const CaptureDecision what =
      decide_capture({.call = decision,
                      .is_connected = !unconnected,
                      .is_stored_as_sent = saves && stored->hash == schema->hash,
                      .has_only_sinks = !has_receivers() && !gathered_.empty(),
                      .main_pool_is_served = fleet_->placement() == Placement::kSharedHost &&
                                             main_.snapshots.has_leases()});

  CaptureAttempt main;
  if (what.as_sent == Pool::kSeparate) {
    main = into(separate_, schema, Placement::kAnywhere, what.needs_snapshot);
  } else if (what.as_sent == Pool::kMain) {
    std::optional<Withdrawal> withdrawal;
    if (catch_up_ && options_.snapshot && what.sends)
      withdrawal.emplace(*catch_up_, main_.snapshots);
    // A version that is queued may be skipped, so the engines will hold the one that is under way.
    DeltaRequest delta_request{delivers ? fleet_->densest_delta() : 0};
    if (call.is_queued) delta_request.base = background_.delivery_queue().under_way();
    main = into(main_, schema, fleet_->placement(), what.needs_snapshot, delta_request);
  }
  if (saves)
    captures.saved =
        what.saves_as_sent ? main : into(separate_, stored, Placement::kAnywhere, true);
  if (saves && !delivers) return captures;
  std::optional<Error> failure = unconnected ? unconnected : main.failure;
  if (!failure && !main.captured->is_early)
    failure = with_engines([&] { fleet_->require_equal_tied(*main.captured); });
  captures.sent = {failure ? nullptr : main.captured, failure};
  return captures;
}

// An engine that serves an adapter by its own means needs the adapter as PEFT would save it.
Json Publisher::adapter_for_loaders(const VersionSchema& schema) {
  if (!fleet_->has_a_loader() || std::ranges::find(schema.manifest, Role::kAdapter,
                                                   &TensorInfo::role) == schema.manifest.end())
    return nullptr;
  return group_->broadcast_result([&]() -> Json {
    if (group_->rank() != 0) return nullptr;
    Sidecars sidecars = options_.sidecars(schema);
    return {{"config", sidecars.files["adapter_config.json"]}, {"names", sidecars.adapter_names}};
  });
}

// Engines that take whole tensors cannot abort an update. So they come last, and only if the
// engines with receivers have committed.
void Publisher::deliver(const GlobalModel& global, const BackgroundJobs::Job& job,
                        CaptureAttempt sent, bool is_queued) {
  const int64_t step = job.label.step;
  Json adapter;
  if (!sent.failure) {
    const auto failure =
        failure_of([&] { adapter = adapter_for_loaders(*as_schema(sent.captured->tensors)); });
    if (failure) sent = {nullptr, refused(step, *failure)};
  }
  const std::shared_ptr<const HeldVersion> captured = gathered_.empty() ? nullptr : sent.captured;
  background_.deliver(job, std::move(sent), *fleet_, main_.snapshots.ids(),
                      in_flight_named(options_.in_flight), std::move(adapter), is_queued);
  if (!captured) return;
  background_.delivery_queue().wait();
  const Version version = job.version.get();
  std::optional<Error> failure = failure_of([&] {
    capture_group_.run_on_all([&] {
      if (const auto earlier = job.update->state(Update::kServing).failure) throw Error(*earlier);
      if (const auto refusal = failure_of([&] { captured->digests(); }))
        throw refused(step, *refusal);
    });
  });
  if (failure) return job.update->finish(Update::kServing, failure);
#ifdef __GLIBC__
  if (!options_.snapshot) malloc_trim(0);  // what the last version's small tensors have left
#endif
  std::vector<EngineReport> taken;
  failure = gathered_.deliver(global, *captured, version, options_.timeout, taken);
  job.update->amend([&](Report& report) {
    report.engines.insert(report.engines.end(), taken.begin(), taken.end());
  });
  job.update->finish(Update::kServing,
                     failure ? std::optional(cannot_publish(step, *failure)) : std::nullopt);
}

void Publisher::start_save(const BackgroundJobs::Job& job, CaptureAttempt saved, SaveArgs save_args,
                           bool with_state) {
  SaveRequest request;
  if (!saved.failure) {
    if (!save_args.sidecars) save_args.sidecars = options_.sidecars;
    const VersionSchema* schema =
        saved.captured ? as_schema(saved.captured->tensors).get() : nullptr;
    const auto failure =
        failure_of([&] { request = saver_.request_for(*group_, save_args, schema, with_state); });
    if (failure) saved.failure = cannot_save(job.label.step, *failure);
  }
  // With no snapshot, the ranks wait for each other's writes between two buckets.
  const bool blocks = saved.captured && !saved.captured->snapshot;
  if (blocks) capture_group_.set_timeout(background_.timeout_for_saving(saved.captured.get(), {}));
  background_.save(job, std::move(saved), std::move(request), *options_.checkpoints.disk);
  if (blocks) capture_group_.set_timeout(options_.timeout + kGraceSeconds);
}

}  // namespace weightsync::trainer_side
