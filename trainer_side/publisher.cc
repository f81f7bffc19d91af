#include "trainer_side/publisher.h"

#include "sync/collective/deferred_error.h"
#include "sync/delivery/send_plan.h"
#include "trainer_side/engine_discovery.h"

namespace weightsync::trainer_side {
namespace {

constexpr size_t kLongestRunId = 256;

// An engine in this process takes whole tensors. The largest of those leaves little free memory for
// a bucket.
constexpr int64_t kBucketBesideWholeTensors = 1 << 20;

// Collective. Ranks that captured in different dtypes would write over each other.
void require_same_options(Group& group, const PublisherOptions& options) {
  const std::string mine =
      cat("dtype=", options.encoding.text(), ", transport=", options.transport,
          ", checkpoint dtype=", options.checkpoint_encoding.text(),
          options.checkpoints.policy.interval.final ? ", final=True" : "",
          ", snapshot=", options.snapshot ? "True" : "False", ", require=", options.require,
          ", backlog=", options.backlog, ", delta=",
          !options.delta   ? "auto"
          : *options.delta ? "True"
                           : "False",
          options.run_id.empty() ? "" : ", run_id=", options.run_id);
  const std::string first = group.broadcast_result([&] { return Json(mine); });
  group.run_on_all([&] {
    if (mine != first)
      throw Error(cat("rank ", group.rank(), " has ", mine, ", but rank 0 ", first));
    in_flight_named(options.in_flight);
    Requirement::named(options.require);
    if (options.backlog != "wait" && options.backlog != "skip")
      throw Error(cat("backlog must be wait or skip, not '", options.backlog, "'"));
    if (options.delta == true && !options.snapshot)
      throw Error("delta=True compares with the last snapshot, so it needs snapshot=True");
    if (options.run_id.size() > kLongestRunId)
      throw Error(cat("run_id may have ", kLongestRunId, " bytes, not ", options.run_id.size()));
    options.encoding.check();
    options.checkpoint_encoding.check();
  });
}

// Whether the fault lies with the model, which `publish` reports at once, and not with an engine.
bool is_refusal(const Error& error) {
  return error.kind() != Error::kEngine && error.kind() != Error::kFenced;
}

}  // namespace

Publisher::Publisher(std::shared_ptr<Group> group, const Describe& describe,
                     PublisherOptions options)
    : trainer_(std::move(group)),
      group_(trainer_),
      options_(std::move(options)),
      capture_group_(*group_, after(options_.timeout)),
      capturers_(capture_group_, *trainer_),
      main_(capture_group_, capturers_, options_.bucket_bytes),
      separate_(capture_group_, capturers_, options_.bucket_bytes),
      saver_(group_->rank(), options_.checkpoints),
      gathered_(capture_group_, *trainer_, capturers_, options_.bucket_bytes),
      background_(options_.timeout) {
  capture_group_.set_timeout(options_.timeout + kGraceSeconds);
  main_.buckets.on_bucket = separate_.buckets.on_bucket = options_.on_bucket;
  if (trainer_->waits_for_gpu()) {
    const auto socket_group = std::make_shared<SocketGroup>(*trainer_, after(options_.timeout));
    socket_group->set_timeout(options_.timeout + options_.connect_timeout + kGraceSeconds);
    group_ = socket_group;
  }
  const GlobalModel global =
      exchange_call_header(*group_, {.call = CallHeader::kConnect}, describe, {}, &model_cache_);
  const ShardAssignment covers_the_model(global.model, global.positions,
                                         ShardAssignment::kSpreadOverRanks);
  require_same_options(*group_, options_);
  group_->run_on_all([&] {
    if (options_.transport != "folder") transports_from(global.model.device, options_.transport);
  });
  if (options_.checkpoint_encoding.dtype) own_schema(global.model, options_.checkpoint_encoding);
  incarnation_ = group_->broadcast_result([] { return Json(random_key().substr(0, 16)); });
  const bool has_sinks = std::ranges::max(group_->gather(options_.sinks.size())) > 0;
  if (has_sinks && !options_.snapshot && !global.model.device.is_gpu()) {
    options_.bucket_bytes = std::min(options_.bucket_bytes, kBucketBesideWholeTensors);
    main_.buckets.resize(options_.bucket_bytes);
  }
  connect(global);
}

PlanRequest Publisher::plan_request(const GlobalModel& global) const {
  return {schema_key(global.model),
          [&global, encoding = options_.encoding](std::span<PlannedEngine* const> engines) {
            return schema_for(global.model, engines, encoding);
          },
          global.model.device, global.devices_hash};
}

void Publisher::connect(const GlobalModel& global) {
  EngineList list = list_engines(*group_, options_, gathered_, after(options_.connect_timeout));
  if (!list.engines.empty() && options_.transport == "folder") {
    throw Error(
        cat("the transport folder is for stock engines, unlike ", list.engines.front().name));
  }
  if (list.engines.empty() && !gathered_.empty()) options_.encoding = gathered_.first_encoding();
  list_can_change_ = list.can_change;
  monitor_ = list.monitor;
  const Credentials credentials{
      .incarnation = incarnation_,
      .run_id = options_.run_id,
      .kind = options_.is_push ? SessionKind::kPush : SessionKind::kTrainer,
      .force = options_.force,
      .rollback = options_.rollback,
      .sender = incarnation_,
      .watches = options_.snapshot && !options_.is_push};
  fleet_ = std::make_unique<Fleet>(
      std::move(list.engines),
      Fleet::Options{options_.transport, credentials, Requirement::named(options_.require),
                     capture_group_.is_local(), list.others,
                     [monitor = monitor_](const std::string& name) {
                       return monitor ? monitor->health(name) : std::nullopt;
                     },
                     options_.delta, options_.before_commit});
  background_.connect(*group_);
  const auto failure = failure_of([&] {
    gathered_.check(global.model);
    fleet_->connect(*group_, plan_request(global), options_.timeout);
    gathered_.connect(incarnation_, global.model.device, after(options_.timeout));
  });
  if (failure) throw restated(*failure, has_engines() ? "cannot publish to " : "");
  if (monitor_ && !options_.is_push) begin_catching_up();
}

void Publisher::begin_catching_up() {
  catch_up_.reset();
  catch_up_ = std::make_unique<CatchUp>(*group_, monitor_, fleet_->credentials(), options_.timeout);
  background_.delivery_queue().on_delivered = [this](Delivery each) {
    each.order = {incarnation_, fleet_->credentials().started, each.request.version.sequence};
    if (catch_up_) catch_up_->offer(each);
  };
}

std::shared_ptr<Update> Publisher::publish(const Describe& describe, int64_t step,
                                           std::optional<bool> save, const SaveArgs& save_args) {
  return run(
      {{CallHeader::kPublish, save.value_or(false) ? 1 : 0, step}, save, describe, save_args});
}

std::shared_ptr<Update> Publisher::save(const Describe& describe, int64_t step,
                                        const SaveArgs& save_args) {
  return run({{CallHeader::kSave, 1, step}, true, describe, save_args});
}

bool Publisher::is_as_last_captured(const Describe& describe) {
  const HeldVersion& version = last_->version;
  if (!version.tensors) return true;
  const GlobalModel global =
      exchange_call_header(*group_, {.call = CallHeader::kClose}, describe, {}, &model_cache_);
  bool is_same = false;
  if (global.layout_hash != last_->layout_hash) return false;
  failure_of([&] {
    is_same = separate_.buckets.check(global, as_schema(version.tensors), Placement::kAnywhere)
                  ->digests() == version.digests();
  });
  return is_same;
}

bool Publisher::save_final(const Describe& describe, SaveArgs save_args) {
  if (!last_ || closed_ || out_of_step_) return true;
  bool is_same = true;
  in_step([&] {
    background_.wait(0);
    is_same = is_as_last_captured(describe);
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
  save(describe, last_->step, save_args);
  return is_same;
}

void Publisher::in_step(const std::function<void()>& call) {
  if (closed_) throw Error("the publisher is closed");
  if (out_of_step_)
    throw Error("the ranks fell out of step in an earlier call; restart the trainer");
  // After an interrupt on this rank alone, the other ranks have gone on without it.
  const auto note_interrupt = [&] {
    const Interrupt* ours = Interrupt::current();
    out_of_step_ |= group_->size() > 1 && ours != nullptr && ours->is_raised();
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

bool Publisher::may_queue(const Call& call) const {
  return options_.backlog == "skip" && call.header.call == CallHeader::kPublish &&
         !fleet_->sends_by_kernel();
}

std::shared_ptr<Update> Publisher::run(Call call) {
  auto update = std::make_shared<Update>();
  // The pool of snapshots stays small if at most one save, and few deliveries, are under way.
  background_.wait(1, !may_queue(call));
  in_step([&] { capture_and_start(call, update); });
  return update;
}

Preview Publisher::preview(const Describe& describe) {
  Preview preview;
  in_step([&] {
    background_.wait(1);
    RankStatus mine = status();
    const std::vector<std::string> urls = list_engines_now(mine);
    const GlobalModel global = exchange_call_header(*group_, {.call = CallHeader::kExplain},
                                                    describe, mine, &model_cache_);
    compare_replicas(*group_, global, &model_cache_);
    main_.snapshots.note_leases(global.status.leased);
    const RankStatus::FleetChanges& changes = global.status.fleet;
    repair_fleet({.lost_link = changes.lost_link, .relisted = changes.relisted}, urls);
    const PlanRequest request = plan_request(global);
    const auto failure = failure_of([&] {
      gathered_.check(global.model);
      fleet_->connect(*group_, request, options_.timeout);
    });
    if (failure) throw restated(*failure, "cannot publish to ");
    preview.schema = as_schema(fleet_->tensors(request));
    const UpdateTransaction::Participants participants = fleet_->participants();
    for (const Link* link : participants.links) {
      preview.engines.push_back({link->engine.name, std::string(link->transport.name),
                                 payload_of(link->planned), 0, link->notes});
      const std::string note = not_compared(global.model.config, link->planned.config);
      if (!note.empty()) preview.engines.back().notes.push_back(note);
      if (link->transport.lends && options_.snapshot && !global.model.device.is_gpu())
        preview.snapshots = 2;
    }
    for (const auto& [name, cause] : participants.absent) preview.left_behind[name] = cause.what();
    std::ranges::move(gathered_.routes(), std::back_inserter(preview.engines));
    const ShardAssignment assignment(global.model, global.positions,
                                     ShardAssignment::kSpreadOverRanks);
    preview.snapshot_bytes =
        plan_for_snapshot(global.model, preview.schema, assignment, group_->rank(), false)
            .min_offsets.back();
    if (!options_.snapshot || !(has_receivers() || gathered_.empty()))
      preview.snapshot_bytes = std::min(preview.snapshot_bytes, options_.bucket_bytes);
  });
  return preview;
}

void Publisher::release() {
  in_step([&] {
    background_.wait(0);
    if (catch_up_) catch_up_->withdraw();
    const GlobalModel global =
        exchange_call_header(*group_, {.call = CallHeader::kRelease}, nullptr, status());
    fleet_->release(after(options_.timeout));
    main_.snapshots.note_leases(global.status.leased);
    separate_.snapshots.note_leases(global.status.leased_separately);
    for (CaptureTarget* target : {&main_, &separate_}) {
      target->snapshots.release();
      target->buckets.clear();
    }
    gathered_.release();
    capturers_.on_host.release();
    capturers_.on_gpu.release();
  });
}

RankStatus Publisher::status() {
  // This is read first, so that the rest includes the outcome of a delivery that has ended.
  const bool is_delivering = background_.delivery_queue().is_busy();
  return {.jobs = background_.progress(),
          .leased = main_.snapshots.leased(),
          .leased_separately = separate_.snapshots.leased(),
          .fleet = {.lost_link = fleet_->has_lost_a_link(),
                    .lost_ranks = background_.has_lost_ranks(),
                    .lost_catch_up = catch_up_ && catch_up_->has_ended(),
                    .recovered_engine = fleet_->has_recovered_engine()},
          .is_delivering = is_delivering};
}

void Publisher::repair_fleet(const RankStatus::FleetChanges& changes,
                             const std::vector<std::string>& urls) {
  if (changes.lost_ranks) background_.connect(*group_);
  if (changes.lost_catch_up) begin_catching_up();
  if (changes.relisted) {
    const bool is_rank_zero = group_->rank() == 0;
    std::vector<EngineHandle> engines;
    for (const std::string url :
         group_->broadcast_result([&] { return is_rank_zero ? Json(urls) : Json(); }))
      engines.push_back(engine_at(url, options_.token, is_rank_zero));
    fleet_->relist(std::move(engines));
  }
  if (!changes.lost_link && !changes.relisted) return;
  for (const uint64_t id : fleet_->drop_lost_links(*group_, main_.snapshots.ids()))
    main_.snapshots.retire(id);
}

std::vector<std::string> Publisher::list_engines_now(RankStatus& status) {
  if (!list_can_change_ || group_->rank() != 0) return {};
  std::vector<std::string> urls = monitor_->urls();
  status.fleet.relisted = urls != fleet_->urls();
  return urls;
}

GlobalModel Publisher::open_call(Call& call) {
  RankStatus mine = status();
  const std::vector<std::string> urls = call.header.call == CallHeader::kPublish
                                            ? list_engines_now(mine)
                                            : std::vector<std::string>();
  std::exception_ptr refusal;
  attempt(refusal, [&] { mine.saving = saver_.propose(call.header, call.save, call.save_args); });
  const auto checked = [&] {
    if (refusal) std::rethrow_exception(refusal);
    return call.describe();
  };
  GlobalModel global = exchange_call_header(*group_, call.header, checked, mine, &model_cache_);
  call.is_queued = global.status.is_delivering;
  if (call.is_queued && (global.status.fleet != RankStatus::FleetChanges() ||
                         !fleet_->is_planned_for(plan_request(global)))) {
    // Links can change only between two deliveries.
    call.is_queued = false;
    background_.delivery_queue().wait();
    RankStatus again = status();
    again.fleet = combined(again.fleet, global.status.fleet);
    again.saving = global.status.saving;
    global.status = exchange_call_header(*group_, call.header, nullptr, again).status;
  }
  main_.snapshots.note_leases(global.status.leased);
  separate_.snapshots.note_leases(global.status.leased_separately);
  if (std::exchange(devices_hash_, global.devices_hash) != global.devices_hash)
    capturers_.on_gpu.release();
  repair_fleet(global.status.fleet, urls);
  return global;
}

// Steps: agree on the call with all ranks, decide what it does, capture the model, start the save,
// and start the delivery. The save starts first, so that no failure of an engine can cancel it.
void Publisher::capture_and_start(Call& call, const std::shared_ptr<Update>& update) {
  const CallHeader& header = call.header;
  const SaveArgs& save_args = call.save_args;
  const double waited = update->elapsed();
  const GlobalModel global = open_call(call);
  const Schedule::Due due = Saver::decide(global.status.saving);
  auto [earlier, of_a_save] = background_.settle(*group_, global.status.jobs);
  if (const auto failure = saver_.upload_failure(*group_, global.status.saving))
    earlier = joined(earlier, *failure);
  const bool saves = due.checkpoint;
  const CallDecision decision =
      decide_call({.is_publish = header.call == CallHeader::kPublish,
                   .has_engines = has_engines(),
                   .save_is_due = saves,
                   .exports_published_model = save_args.exports && !save_args.exported,
                   .saves_at_close = options_.checkpoints.policy.interval.final,
                   .has_failure = earlier.has_value(),
                   .is_failure_of_a_save = of_a_save});
  if (decision.throws_at_once) throw Error(*earlier);
  const bool delivers = decision.delivers;

  Captures captures;
  if (decision.reads_model) captures = capture(global, call, decision, *update);
  const auto& seen = captures.sent.captured ? captures.sent.captured : captures.saved.captured;
  LastCall last{header.step, due, update, {}, global.layout_hash};
  if (seen) last.version = {.tensors = seen->tensors, .pending_digests = seen->pending_digests};
  GlobalModel exported;
  if (saves && save_args.exported) capture_export(call, exported, captures);
  CaptureAttempt sent = captures.sent;
  CaptureAttempt saved = captures.saved;
  if (!sent.captured && !saved.captured) {
    if (saved.failure) throw joined(earlier, *saved.failure);
    if (sent.failure && is_refusal(*sent.failure) && (!saves || save_args.exports))
      throw Error(*sent.failure);
  }
  update->amend([&](Report& report) { report.step = header.step; });
  const BackgroundJobs::Job job = background_.identify(
      update, {header.step, incarnation_, ++sequence_}, std::move(captures), !delivers);
  if (saves) start_save(job, std::move(saved), save_args, due.state);
  saver_.note(header.step, save_args, due);
  last_ = std::move(last);
  update->amend([&](Report& report) {
    const auto connected = report.phases.find("connect");
    report.capture_seconds = update->elapsed();
    report.phases["capture"] = report.capture_seconds - waited -
                               (connected == report.phases.end() ? 0 : connected->second);
    report.phases["wait"] = waited;
  });
  if (earlier) throw Error(*earlier);
  if (delivers) deliver(global, job, std::move(sent), call.is_queued);
  if (!options_.snapshot || !options_.receivers.empty() || (delivers && !gathered_.empty()))
    background_.delivery_queue().wait();
  const double seconds = update->elapsed();
  update->amend([&](Report& report) { report.capture_seconds = seconds; });
}

void Publisher::cancel() {
  background_.delivery_queue().cancel();
  if (catch_up_) catch_up_->stop(true);
}

void Publisher::close(bool collective) {
  if (closed_) return;
  if (catch_up_) catch_up_->stop(false);
  background_.wait(0);
  closed_ = true;
  RankStatus mine = status();
  mine.has_uploads = saver_.has_uploads();
  last_.reset();
  if (collective) {
    fleet_->leave();
    if (monitor_) monitor_->leave(fleet_->credentials());
    for (const auto& sink : options_.sinks) sink->leave(incarnation_);
  }
  fleet_->disconnect();
  gathered_.clear();
  options_.sinks.clear();
  for (CaptureTarget* target : {&main_, &separate_}) {
    target->snapshots.clear();
    target->buckets.clear();
  }
  capturers_.on_gpu.release();
  SingleRankGroup alone;
  Group& group = collective && !out_of_step_ ? *group_ : alone;
  std::optional<Error> failure;
  const auto note = [&](const std::function<void()>& step) {
    try {
      step();
    } catch (const Error& error) {
      failure = joined(failure, error);
    }
  };
  if (!saver_.has_uploads()) saver_.close();  // so that the folder is free once any rank returns
  bool waits_together = false;
  note([&] {
    const GlobalModel global =
        exchange_call_header(group, {.call = CallHeader::kClose}, nullptr, mine);
    waits_together =
        &group != &alone && global.status.has_uploads && !global.status.fleet.lost_ranks;
    failure = background_.settle(group, global.status.jobs).failure;
  });
  const auto close_saver = [&] { saver_.close(); };
  note([&] {
    waits_together ? background_.run_on_all_with_long_timeout(close_saver) : close_saver();
  });
  if (failure) throw Error(*failure);
}

}  // namespace weightsync::trainer_side
