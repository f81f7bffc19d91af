#include "trainer_side/publisher.h"

#include "sync/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

constexpr size_t kLongestRunId = 256;

// An engine in this process takes whole tensors. The largest of those leaves little free memory for
// a bucket.
constexpr int64_t kBucketBesideWholeTensors = 1 << 20;

// Collective. Ranks that captured in different dtypes would write over each other.
const char* text_of(std::optional<bool> setting) {
  return !setting ? "auto" : *setting ? "True" : "False";
}

void require_same_options(Group& group, const PublisherOptions& options) {
  const std::string mine =
      cat("dtype=", options.encoding.text(), ", transport=", options.transport,
          ", checkpoint dtype=", options.checkpoints.encoding.text(),
          options.checkpoints.policy.interval.final ? ", final=True" : "",
          ", snapshot=", options.snapshot ? "True" : "False", ", require=", options.require.text(),
          ", backlog=", kBacklogNames.at(static_cast<size_t>(options.backlog)),
          ", delta=", text_of(options.delta),
          options.fan_out ? cat(", fan_out=", text_of(options.fan_out)) : "",
          options.run_id.empty() ? "" : ", run_id=", options.run_id,
          options.store.is_set() ? cat(", a store with anchor_every=", options.store.anchor_every)
                                 : "");
  const std::string first = group.broadcast_result([&] { return Json(mine); });
  group.run_on_all([&] {
    if (mine != first)
      throw Error(cat("rank ", group.rank(), " has ", mine, ", but rank 0 ", first));
    if (options.delta == true && !options.snapshot)
      throw Error("delta=True compares with the last snapshot, so it needs snapshot=True");
    if (options.fan_out == true && !options.snapshot)
      throw Error(
          "fan_out=True falls back on the snapshot if a peer fails, so it needs snapshot=True");
    if (options.store.is_set() && !options.snapshot)
      throw Error(
          "a store is written in the background from a snapshot, so it needs snapshot=True");
    if (options.store.anchor_every < 1 || options.store.anchor_every > kMostAnchorEvery)
      throw Error(cat("anchor_every must be a whole number from 1 to ", kMostAnchorEvery));
    if (options.store.keep_last.value_or(1) < 1) throw Error("keep_last must be at least 1");
    if (options.run_id.size() > kLongestRunId)
      throw Error(cat("run_id may have ", kLongestRunId, " bytes, not ", options.run_id.size()));
    options.encoding.check();
    options.checkpoints.encoding.check();
  });
}

// Whether the fault lies with the model, which `publish` reports at once, and not with an engine.
bool is_refusal(const Error& error) {
  return error.kind() != Error::kEngine && error.kind() != Error::kFenced;
}

std::optional<Error> all_of(const Update::Failures& failures) {
  const auto& [serving, saved, stored] = failures;
  return joined(joined(saved, serving), stored);
}

}  // namespace

Publisher::Publisher(std::shared_ptr<Group> group, const ModelSource& source,
                     PublisherOptions options)
    : trainer_(std::move(group)),
      options_(std::move(options)),
      capture_group_(*trainer_, after(options_.timeout)),
      group_(*trainer_, after(options_.timeout)),
      capturer_(capture_group_, *trainer_, options_),
      saver_(group_, capture_group_, options_.checkpoints, options_.timeout),
      store_(group_, options_.store),
      gathered_(capture_group_, *trainer_, capturer_.capturers(), options_.bucket_bytes,
                options_.timeouts()) {
  capture_group_.set_timeout(options_.timeout + kGraceSeconds);
  group_.set_timeout(options_.timeout + options_.connect_timeout + kGraceSeconds);
  model_cache_.open_call(group_, {.call = CallHeader::kConnect}, source);
  const GlobalModel& global = model_cache_.global();
  global.assignment();  // refuses a model that the ranks do not cover
  require_same_options(group_, options_);
  group_.run_on_all([&] {
    if (options_.transport != "folder") transports_from(global.model.device, options_.transport);
  });
  if (options_.checkpoints.encoding.dtype) own_schema(global.model, options_.checkpoints.encoding);
  incarnation_ = group_.broadcast_result([] { return Json(random_key().substr(0, 16)); });
  const bool has_sinks = group_.any(!options_.sinks.empty());
  if (has_sinks && !options_.snapshot && !global.model.device.is_gpu())
    options_.bucket_bytes = std::min(options_.bucket_bytes, kBucketBesideWholeTensors);
  capturer_.resize_main_buckets(options_.bucket_bytes);
  gathered_.trims_heap = !options_.snapshot;
  connect(global);
}

void Publisher::connect(const GlobalModel& global) {
  EngineList list = list_engines(group_, options_, gathered_, after(options_.connect_timeout));
  if (!list.engines.empty() && options_.transport == "folder") {
    throw Error(
        cat("the transport folder is for stock engines, unlike ", list.engines.front().name));
  }
  if (list.engines.empty() && !gathered_.empty()) options_.encoding = gathered_.first_encoding();
  // Engines that take whole tensors get FP8 only through the dtype option. With such engines, that
  // option therefore says nothing about checkpoints.
  saver_.keeps_fp8 = options_.encoding.dtype == DType::kF8E4M3 && gathered_.empty();
  saver_.connect();
  store_.open(incarnation_, {.run_id = options_.run_id,
                             .in_flight = options_.in_flight,
                             .drain_timeout = options_.timeouts().drain,
                             .takes_deltas = options_.delta.value_or(true),
                             .keeps_fp8 = saver_.keeps_fp8,
                             .sidecars = options_.checkpoints.sidecars});
  fleet_.emplace(group_, options_, std::move(list), incarnation_, capture_group_.is_local(),
                 capturer_.main_pool());
  const auto failure = failure_of([&] {
    gathered_.require_fit(global);
    fleet_->connect(global);
    gathered_.connect(incarnation_, global.model.device);
  });
  if (failure) throw restated(*failure, has_engines() ? "cannot publish to " : "");
  fleet_->begin_catching_up();
}

std::shared_ptr<Update> Publisher::publish(const ModelSource& source, int64_t step,
                                           std::optional<bool> save, const SaveArgs& save_args) {
  return run({CallHeader::kPublish, save.value_or(false) ? 1 : 0, step}, source, save, save_args);
}

std::shared_ptr<Update> Publisher::save(const ModelSource& source, int64_t step,
                                        const SaveArgs& save_args) {
  return run({CallHeader::kSave, 1, step}, source, true, save_args);
}

bool Publisher::is_as_last_captured(const ModelSource& source) {
  if (!last_->schema) return true;
  model_cache_.open_call(group_, {.call = CallHeader::kClose}, source);
  const GlobalModel& global = model_cache_.global();
  bool is_same = false;
  if (global.layout_hash != last_->layout_hash) return false;
  failure_of(
      [&] { is_same = capturer_.digests_of(global, last_->schema) == last_->digests.get(); });
  return is_same;
}

bool Publisher::save_final(const ModelSource& source, SaveArgs save_args) {
  if (!last_ || closed_ || out_of_step_) return true;
  bool is_same = true;
  in_step([&] {
    wait();
    is_same = is_as_last_captured(source);
  });
  const bool is_saved = last_->saved.checkpoint && (last_->saved.state || !save_args.state) &&
                        !last_->update->state(Update::kSaved).failure;
  if (is_same && is_saved) return true;
  if (!is_same) {
    if (save_args.exports) save_args.state = nullptr;
    save_args.label = [] {
      return CheckpointLabel{.name = "final", .is_named = true, .is_past_step = true};
    };
  }
  save(source, last_->step, save_args);
  return is_same;
}

void Publisher::in_step(const std::function<void()>& call) {
  if (closed_) throw Error("the publisher is closed");
  if (out_of_step_)
    throw Error("the ranks fell out of step in an earlier call; restart the trainer");
  // After an interrupt on this rank alone, the other ranks have gone on without it.
  const auto note_interrupt = [&] {
    const Interrupt* ours = Interrupt::current();
    out_of_step_ |= group_.size() > 1 && ours != nullptr && ours->is_raised();
  };
  try {
    call();
  } catch (const GroupError&) {
    out_of_step_ = true;
    throw;
  } catch (const Error&) {
    note_interrupt();
    throw;
  }
}

RankStatus Publisher::status() {
  RankStatus status;
  // The consumers come first, so that the rest includes the outcome of a delivery that has ended.
  for (const Consumer* consumer : consumers()) consumer->add_status(status);
  status.jobs = jobs_.progress();
  capturer_.add_status(status);
  return status;
}

void Publisher::wait() {
  jobs_.await_digests();
  for (Consumer* consumer : consumers()) consumer->wait();
}

std::shared_ptr<Update> Publisher::run(const CallHeader& header, const ModelSource& source,
                                       std::optional<bool> save, const SaveArgs& save_args) {
  PublishCall call{header, save_args, std::make_shared<Update>()};
  // The pool of snapshots stays small if at most one save, and few deliveries, are under way.
  jobs_.await_digests();
  if (header.call != CallHeader::kPublish || !fleet_->may_queue()) fleet_->wait();
  saver_.wait_until_left(1);
  if (header.call == CallHeader::kPublish) store_.wait_until_left(1);
  in_step([&] {
    const double waited = call.update->elapsed();
    open_call(call, source, save);
    capture_and_hand_over(call, waited);
  });
  return call.update;
}

void Publisher::open_call(PublishCall& call, const ModelSource& source, std::optional<bool> save) {
  RankStatus mine = status();
  if (call.header.call == CallHeader::kPublish) fleet_->list_again(mine);
  std::exception_ptr refusal;
  attempt(refusal, [&] { mine.saving = saver_.propose(call.header, save, call.save_args); });
  call.status = model_cache_.open_call(group_, call.header, source, mine, refusal);
  call.global = &model_cache_.global();
  RankStatus& all = call.status;
  call.is_queued = all.is_delivering;
  if (call.is_queued &&
      (all.fleet != RankStatus::FleetChanges() || !fleet_->is_planned_for(*call.global))) {
    // Links can change only between two deliveries.
    call.is_queued = false;
    fleet_->wait();
    RankStatus again = status();
    again.fleet = combined(again.fleet, all.fleet);
    again.saving = all.saving;
    all = exchange_call_header(group_, call.header, again);
  }
  capturer_.note_leases(all);
  capturer_.note_devices(*call.global);
  if (all.fleet.lost_ranks) {
    saver_.connect();
    store_.connect();
  }
  fleet_->repair(all.fleet);
}

std::optional<Error> Publisher::plan(PublishCall& call, bool delivers) {
  const bool is_taken = delivers || call.saves_model || call.stores;
  if (is_taken) model_cache_.compare_replicas(group_);
  std::optional<Error> failure;
  if (delivers) {
    const Clock::time_point start = Clock::now();
    failure = failure_of([&] {
      gathered_.require_fit(*call.global);
      if (!call.is_queued) fleet_->connect(*call.global);
    });
    call.update->amend([&](Report& report) { report.phases["connect"] = seconds_since(start); });
  }
  call.sends = delivers && !failure;
  if (is_taken || call.only_checks) fleet_->plan(call);
  return failure ? std::optional(cannot_publish(call.header.step, *failure)) : std::nullopt;
}

std::vector<CaptureResult> Publisher::capture(const PublishCall& call, Update::Failures& failures,
                                              LastCall& last, const EarlyTaker& fleet_takes_early) {
  const auto all = consumers();
  const auto for_consumer = [&](size_t i, const std::function<void()>& step) {
    std::optional<Error>& failure = failures[all[i]->part()];
    const std::optional<Error> found = failure ? std::nullopt : failure_of(step);
    if (!found) return;
    constexpr std::array kRestate{cannot_publish, cannot_save, cannot_store};  // by Update::Part
    failure = kRestate.at(all[i]->part())(call.header.step, *found);
  };
  std::vector<CaptureRequest> requests(all.size());
  for (size_t i = 0; i < all.size(); ++i)
    for_consumer(i, [&] { requests[i] = all[i]->request(call); });
  requests.front().take_early = fleet_takes_early;

  const std::optional<Withdrawal> withdrawal = fleet_->withdraw_for(call);
  const bool is_writing = saver_.has_saves() || store_.is_writing();
  std::vector<CaptureResult> results = capturer_.capture(call, requests, is_writing, [&] {
    wait();
    fleet_->withdraw();
  });
  for (size_t i = 0; i < all.size(); ++i) {
    const std::shared_ptr<const HeldVersion>& captured = results[i].captured;
    if (!failures[all[i]->part()]) failures[all[i]->part()] = results[i].failure;
    if (captured && (!captured->is_early || fleet_takes_early))
      for_consumer(i, [&] { all[i]->check(call, *captured); });
  }
  for (size_t i = 0; i < all.size(); ++i) {
    if (failures[all[i]->part()]) results[i].captured = nullptr;
    if (last.schema || !results[i].captured || requests[i].global != call.global) continue;
    last.schema = requests[i].schema;
    last.digests = results[i].captured->pending_digests;
  }
  return results;
}

std::vector<CaptureResult> Publisher::capture_while_sending(PublishCall& call,
                                                            Update::Failures& failures,
                                                            LastCall& last) {
  std::promise<Version> checked;
  call.label = {call.header.step, incarnation_, ++sequence_};
  call.version = checked.get_future();
  std::vector<CaptureResult> results = capture(
      call, failures, last, [&](auto captured) { fleet_->take(call, std::move(captured)); });
  if (const std::optional<Error>& failure = failures[Update::kServing]) {
    checked.set_exception(std::make_exception_ptr(*failure));
    fleet_->wait();
    return results;
  }
  const HeldVersion& captured = *results.front().captured;
  Version version = call.label;
  version.digest = captured.tensors->digest_of(captured.digests());
  call.update->amend([&](Report& report) { report.version_id = version.id(); });
  checked.set_value(std::move(version));
  return results;
}

// Steps: decide what the call does, connect, capture the model, start the save, and start the
// delivery. The save starts first, so that no failure of an engine can cancel it.
void Publisher::capture_and_hand_over(PublishCall& call, double waited) {
  const SaveArgs& save_args = call.save_args;
  const RankStatus& status = call.status;
  const Schedule::SaveDecision due = Saver::decide(status.saving);
  const Update::Failures unreported = jobs_.settle(group_, status.jobs);
  const std::optional<Error> earlier =
      joined(all_of(unreported), saver_.upload_failure(status.saving));
  const CallDecision decision =
      decide_call({.is_publish = call.header.call == CallHeader::kPublish,
                   .has_engines = has_engines(),
                   .save_is_due = due.checkpoint,
                   .exports_published_model = save_args.exports && !save_args.exported.walk,
                   .saves_at_close = options_.checkpoints.policy.interval.final,
                   .has_failure = earlier.has_value(),
                   .is_failure_of_a_save = unreported[Update::kSaved].has_value(),
                   .has_store = store_.is_set()});
  if (decision.throws_at_once) throw Error(*earlier);
  call.only_checks = decision.only_checks;
  call.saves_model = decision.saves_model;
  call.saves_export = due.checkpoint && save_args.exported.walk;
  call.saves_state = due.state;
  call.stores = decision.stores;
  if (call.stores && !has_engines()) call.update->set_only_stored();

  Update::Failures failures{plan(call, decision.delivers)};
  LastCall last{call.header.step, due, call.update, call.global->layout_hash};
  const bool sends_early =
      options_.snapshot && sends_during_capture(call, call.global->model.device,
                                                due.checkpoint || call.stores || !gathered_.empty(),
                                                !call.is_queued && fleet_->is_refusal_harmless());
  std::vector<CaptureResult> results = sends_early ? capture_while_sending(call, failures, last)
                                                   : capture(call, failures, last, nullptr);
  if (std::ranges::all_of(results, [](const CaptureResult& each) { return !each.captured; })) {
    const auto& [serving, saved, stored] = failures;
    if (saved) throw Error(*joined(earlier, saved));
    if (stored && (!due.checkpoint || save_args.exports)) throw Error(*stored);
    if (serving && is_refusal(*serving) && (!due.checkpoint || save_args.exports))
      throw Error(*serving);
  }

  call.update->amend([&](Report& report) { report.step = call.header.step; });
  if (!sends_early) {
    call.label = {call.header.step, incarnation_, ++sequence_};
    const bool is_saved =
        ((call.saves_model || call.saves_export) && !failures[Update::kSaved]) || call.stores;
    call.version =
        jobs_.check_digests(call, results, !decision.delivers, is_saved, after(options_.timeout));
  }
  for (CaptureResult& each : results) each.finish = nullptr;  // it holds a lease
  const auto hand_over = [&](Update::Part part) {
    jobs_.track(call.update, part);
    if (failures[part]) return call.update->finish(part, failures[part]);
    for (size_t i = sends_early ? 1 : 0; i < results.size(); ++i) {
      if (consumers()[i]->part() == part)
        consumers()[i]->take(call, std::move(results[i].captured));
    }
  };
  if (due.checkpoint) hand_over(Update::kSaved);
  saver_.note(call.header.step, save_args, due);
  last_ = std::move(last);
  call.update->amend([&](Report& report) {
    const auto connected = report.phases.find("connect");
    report.capture_seconds = call.update->elapsed();
    report.phases["capture"] = report.capture_seconds - waited -
                               (connected == report.phases.end() ? 0 : connected->second);
    report.phases["wait"] = waited;
  });
  if (earlier) throw Error(*earlier);
  if (decision.stores) hand_over(Update::kStored);
  if (decision.delivers) hand_over(Update::kServing);
  if (!options_.snapshot || !options_.receivers.empty()) fleet_->wait();
  const double seconds = call.update->elapsed();
  call.update->amend([&](Report& report) { report.capture_seconds = seconds; });
}

Preview Publisher::preview(const ModelSource& source) {
  Preview preview;
  in_step([&] {
    jobs_.await_digests();
    fleet_->wait();
    RankStatus mine = status();
    fleet_->list_again(mine);
    const RankStatus all =
        model_cache_.open_call(group_, {.call = CallHeader::kExplain}, source, mine);
    const GlobalModel& global = model_cache_.global();
    model_cache_.compare_replicas(group_);
    capturer_.note_leases(all);
    capturer_.note_devices(global);
    const RankStatus::FleetChanges& changes = all.fleet;
    fleet_->repair({.lost_link = changes.lost_link, .relisted = changes.relisted});
    const auto failure = failure_of([&] {
      gathered_.require_fit(global);
      fleet_->connect(global);
    });
    if (failure) throw restated(*failure, "cannot publish to ");

    for (Consumer* consumer : consumers()) consumer->preview(global, preview);
    preview.snapshot_bytes = fleet_->own_plan(global, preview.schema).min_offsets.back();
    if (!options_.snapshot || !(fleet_->has_receivers() || gathered_.empty()))
      preview.snapshot_bytes = std::min(preview.snapshot_bytes, options_.bucket_bytes);
  });
  return preview;
}

void Publisher::release() {
  in_step([&] {
    wait();
    fleet_->withdraw();
    capturer_.note_leases(exchange_call_header(group_, {.call = CallHeader::kRelease}, status()));
    for (Consumer* consumer : consumers()) consumer->release();
    capturer_.release(false);
  });
}

void Publisher::cancel() {
  fleet_->stop(true);
  store_.cancel();
}

void Publisher::close(bool collective) {
  if (closed_) return;
  fleet_->stop(false);
  wait();
  closed_ = true;
  const RankStatus mine = status();
  last_.reset();
  for (Consumer* consumer : consumers()) consumer->disconnect(collective);
  options_.sinks.clear();
  capturer_.release(true);
  model_cache_.clear();
  end_idle_threads();

  SingleRankGroup alone;
  Group& group = collective && !out_of_step_ ? static_cast<Group&>(group_) : alone;
  std::optional<Error> failure;
  const auto note = [&](const std::function<void()>& step) {
    try {
      step();
    } catch (const Error& error) {
      failure = joined(failure, error);
    }
  };
  if (!saver_.has_uploads())
    saver_.close(false);  // so that the folder is free once any rank returns
  bool waits_together = false;
  note([&] {
    const RankStatus all = exchange_call_header(group, {.call = CallHeader::kClose}, mine);
    waits_together = &group != &alone && all.has_uploads && !all.fleet.lost_ranks;
    failure = all_of(jobs_.settle(group, all.jobs));
  });
  note([&] { saver_.close(waits_together); });
  store_.close(collective);
  if (failure) throw Error(*failure);
}

}  // namespace weightsync::trainer_side
