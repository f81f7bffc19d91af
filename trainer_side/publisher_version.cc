// What a publisher does with one version, once the ranks agree on the call.
#include <malloc.h>

#include "trainer_side/collective/deferred_error.h"
#include "trainer_side/plan/send_plan.h"
#include "trainer_side/publisher.h"

namespace weightsync::trainer_side {

Attempt Publisher::attempt(Snapshots& pool, const Roll& roll, const SharedForm& form,
                           Placement placement, Captures& captures, const Comparison& comparison) {
  Snapshots::Capture made;
  const auto capture = [&] { made = pool.capture(roll, form, placement, comparison); };
  std::optional<Error> failure = failure_of(capture);
  if (failure && roll.model.device.is_gpu() && (background_.has_saves() || pool.has_leases())) {
    // The card may have no room for a snapshot beside those that are being saved or sent.
    background_.wait(0);
    if (catch_up_) catch_up_->withdraw();
    pool.count_leases();
    failure = failure_of(capture);
  }
  if (made.judge) captures.judges.push_back(std::move(made.judge));
  return {made.captured, failure};
}

SharedForm Publisher::form_to_store(const Model& model, const SharedForm& sent) {
  if (forms_.first == sent) return forms_.second;
  // Engines that take whole tensors need the dtype option to be FP8, so there it asks for no more.
  const bool is_fp8_asked = options_.encoding.dtype == DType::kF8E4M3 && turns_.empty();
  forms_ = {sent, stored_form(model, sent, options_.checkpoint_encoding, is_fp8_asked)};
  return forms_.second;
}

Attempt Publisher::capture_into(Store& store, const Roll& roll, const SharedForm& form,
                                Placement placement, bool is_read, Captures& captures,
                                const Comparison& comparison) {
  if (options_.snapshot && is_read)
    return attempt(store.snapshots, roll, form, placement, captures, comparison);
  Attempt made;
  made.failure = failure_of([&] { made.captured = store.buckets.check(roll, form, placement); });
  return made;
}

void Publisher::capture_export(const Call& call, Roll& roll, Captures& captures) {
  Attempt& saved = captures.saved;
  SharedForm form;
  saved.failure = failure_of([&] {
    roll = call_roll(*group_, call.intent, call.occasion.exported, {}, &export_roll_cache_);
    compare_replicas(*group_, roll, &export_roll_cache_);
    form = saver_.form_of(roll.model, options_.checkpoint_encoding);
  });
  if (form) saved = capture_into(recast_, roll, form, Placement::kAnywhere, true, captures);
  if (saved.failure) saved.failure = cannot_save(call.intent.step, *saved.failure);
}

Captures Publisher::capture(const Roll& roll, const Call& call, bool delivers, bool saves,
                            Update& update) {
  const int64_t step = call.intent.step;
  if (delivers || saves) compare_replicas(*group_, roll, &roll_cache_);
  Captures captures;
  const auto into = [&](Store& store, const SharedForm& form, Placement placement, bool is_read,
                        const Comparison& comparison = {}) {
    Attempt made = capture_into(store, roll, form, placement, is_read, captures, comparison);
    if (made.failure) made.failure = refused(step, *made.failure);
    return made;
  };
  const auto with_engines = [&](const std::function<void()>& check) {
    const std::optional<Error> failure = delivers ? failure_of(check) : std::nullopt;
    return failure ? std::optional(cannot_publish(step, *failure)) : std::nullopt;
  };

  const Cargo cargo = cargo_of(roll, options_.encoding);
  const Clock::time_point start = Clock::now();
  const std::optional<Error> unconnected = with_engines([&] {
    turns_.check(roll.model);
    if (!call.is_queued) fleet_->connect(*group_, cargo, options_.timeout);
  });
  if (delivers)
    update.amend([&](Report& report) { report.phases["connect"] = seconds_since(start); });
  const SharedForm form = fleet_->form(cargo);
  const SharedForm stored = saves ? form_to_store(roll.model, form) : nullptr;
  const bool saves_as_sent = saves && stored->hash == form->hash;

  // Takers are fed from the model itself.
  const bool is_read = saves_as_sent || has_receivers() || turns_.empty();
  Attempt main;
  const bool sends = delivers && !unconnected;
  const bool captures_as_sent = saves_as_sent || (delivers ? sends : !saves);
  // An engine that serves one snapshot keeps the one before for a rollback, with no lease on it.
  const bool keeps_way_back =
      !sends && fleet_->placement() == Placement::kSharedHost && main_.snapshots.has_leases();
  if (captures_as_sent && keeps_way_back) {
    main = into(recast_, form, Placement::kAnywhere, saves_as_sent);
  } else if (captures_as_sent) {
    std::optional<Withdrawal> withdrawal;
    if (catch_up_ && options_.snapshot && sends) withdrawal.emplace(*catch_up_, main_.snapshots);
    // A version that is queued may be skipped, so the engines will hold the one that is under way.
    Comparison comparison{delivers ? fleet_->densest_delta() : 0};
    if (call.is_queued) comparison.base = background_.dispatch().under_way();
    main = into(main_, form, fleet_->placement(), is_read, comparison);
  }
  if (saves)
    captures.saved = saves_as_sent ? main : into(recast_, stored, Placement::kAnywhere, true);
  if (saves && !delivers) return captures;
  std::optional<Error> failure = unconnected ? unconnected : main.failure;
  if (!failure && !main.captured->is_early)
    failure = with_engines([&] { fleet_->require_equal_twins(*main.captured); });
  captures.sent = {failure ? nullptr : main.captured, failure};
  return captures;
}

// An engine that serves an adapter by its own means needs that as PEFT would save it.
Json Publisher::notes_on(const Form& form) {
  Json notes{{"in_flight", options_.in_flight}};
  if (!fleet_->has_a_loader() ||
      std::ranges::find(form.manifest, Role::kAdapter, &TensorInfo::role) == form.manifest.end())
    return notes;
  notes["adapter"] = group_->ask([&]() -> Json {
    if (group_->rank() != 0) return nullptr;
    Sidecars sidecars = options_.sidecars(form);
    return {{"config", sidecars.files["adapter_config.json"]}, {"names", sidecars.adapter_names}};
  });
  return notes;
}

// What cannot roll back comes last, and only if all else has gone well.
void Publisher::deliver(const Roll& roll, const Background::Job& job, Attempt sent,
                        bool is_queued) {
  const int64_t step = job.label.step;
  Json notes;
  if (!sent.failure) {
    const auto failure = failure_of([&] { notes = notes_on(*sent.captured->order->form); });
    if (failure) sent = {nullptr, refused(step, *failure)};
  }
  const std::shared_ptr<const Captured> captured = turns_.empty() ? nullptr : sent.captured;
  background_.deliver(job, std::move(sent), *fleet_, main_.snapshots.ids(), std::move(notes),
                      is_queued);
  if (!captured) return;
  background_.dispatch().wait();
  const Version version = job.version.get();
  std::optional<Error> failure = failure_of([&] {
    capture_crew_.agree([&] {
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
  failure = turns_.deliver(roll, *captured, version, options_.timeout, taken);
  job.update->amend([&](Report& report) {
    report.engines.insert(report.engines.end(), taken.begin(), taken.end());
  });
  job.update->finish(Update::kServing,
                     failure ? std::optional(cannot_publish(step, *failure)) : std::nullopt);
}

void Publisher::start_save(const Background::Job& job, Attempt saved, Occasion occasion,
                           bool with_state) {
  SaveRequest request;
  if (!saved.failure) {
    if (!occasion.sidecars) occasion.sidecars = options_.sidecars;
    const Form* form = saved.captured ? saved.captured->order->form.get() : nullptr;
    const auto failure =
        failure_of([&] { request = saver_.request_for(*group_, occasion, form, with_state); });
    if (failure) saved.failure = cannot_save(job.label.step, *failure);
  }
  // With no snapshot, the ranks wait for each other's writes between two buckets.
  const bool blocks = saved.captured && !saved.captured->snapshot;
  if (blocks) capture_crew_.set_patience(background_.patience_for_saving(saved.captured.get(), {}));
  background_.save(job, std::move(saved), std::move(request), *options_.checkpoints.disk);
  if (blocks) capture_crew_.set_patience(options_.timeout + kGraceSeconds);
}

}  // namespace weightsync::trainer_side
