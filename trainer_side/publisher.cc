#include "trainer_side/publisher.h"

#include "trainer_side/collective/deferred_error.h"
#include "trainer_side/engine_discovery.h"
#include "trainer_side/plan/send_plan.h"

namespace weightsync::trainer_side {
namespace {

// The indices of Flags. The first three are the background's progress.
enum Flag : uint8_t { kRunning, kFailed, kReported, kLeased, kRecastLeased, kLost, kSaving };
constexpr uint64_t kLostLink = 1;
constexpr uint64_t kLostCrew = 2;
constexpr uint64_t kRelisted = 4;
constexpr uint64_t kReturner = 8;
constexpr uint64_t kDelivering = 16;
constexpr uint64_t kLostCatchUp = 32;

constexpr size_t kLongestRunId = 256;

// An engine in this process takes whole tensors, of which the largest leaves little room.
constexpr int64_t kBucketBesideWholeTensors = 1 << 20;

// Collective. Ranks that captured in different dtypes would write over each other.
void require_same_options(Group& group, const PublisherOptions& options) {
  const std::string mine =
      cat("dtype=", options.encoding.text(), ", transport=", options.transport,
          ", checkpoint dtype=", options.checkpoint_encoding.text(),
          options.checkpoints.policy.cadence.final ? ", final=True" : "",
          ", snapshot=", options.snapshot ? "True" : "False", ", require=", options.require,
          ", backlog=", options.backlog, ", delta=",
          !options.delta   ? "auto"
          : *options.delta ? "True"
                           : "False",
          options.run_id.empty() ? "" : ", run_id=", options.run_id);
  const std::string first = group.ask([&] { return Json(mine); });
  group.agree([&] {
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

Background::Progress progress_in(const Flags& flags) {
  return {flags[kRunning], flags[kFailed], flags[kReported]};
}

// Whether the fault lies with the model, which `publish` can tell at once, and not with an engine.
bool is_refusal(const Error& error) {
  return error.kind() != Error::kEngine && error.kind() != Error::kFenced;
}

}  // namespace

Publisher::Publisher(std::shared_ptr<Group> group, const Describe& describe,
                     PublisherOptions options)
    : trainer_(std::move(group)),
      group_(trainer_),
      options_(std::move(options)),
      capture_crew_(*group_, after(options_.timeout)),
      capturers_(capture_crew_, *trainer_),
      main_(capture_crew_, capturers_, options_.bucket_bytes),
      recast_(capture_crew_, capturers_, options_.bucket_bytes),
      saver_(group_->rank(), options_.checkpoints),
      turns_(capture_crew_, *trainer_, capturers_, options_.bucket_bytes),
      background_(options_.timeout) {
  capture_crew_.set_patience(options_.timeout + kGraceSeconds);
  main_.buckets.on_bucket = recast_.buckets.on_bucket = options_.on_bucket;
  if (trainer_->waits_for_gpu()) {
    const auto crew = std::make_shared<Crew>(*trainer_, after(options_.timeout));
    crew->set_patience(options_.timeout + options_.connect_timeout + kGraceSeconds);
    group_ = crew;
  }
  const Roll roll = call_roll(*group_, {.call = Intent::kConnect}, describe, {}, &roll_cache_);
  const Deal covers_the_model(roll.model, roll.positions, Deal::kDealtOut);
  require_same_options(*group_, options_);
  group_->agree([&] {
    if (options_.transport != "folder") transports_from(roll.model.device, options_.transport);
  });
  if (options_.checkpoint_encoding.dtype) own_form(roll.model, options_.checkpoint_encoding);
  incarnation_ = group_->ask([] { return Json(random_key().substr(0, 16)); });
  const bool has_takers = std::ranges::max(group_->gather(options_.takers.size())) > 0;
  if (has_takers && !options_.snapshot && !roll.model.device.is_gpu()) {
    options_.bucket_bytes = std::min(options_.bucket_bytes, kBucketBesideWholeTensors);
    main_.buckets.resize(options_.bucket_bytes);
  }
  connect(roll);
}

void Publisher::connect(const Roll& roll) {
  EngineList list = list_engines(*group_, options_, turns_, after(options_.connect_timeout));
  if (!list.engines.empty() && options_.transport == "folder") {
    throw Error(
        cat("the transport folder is for stock engines, unlike ", list.engines.front().name));
  }
  if (list.engines.empty() && !turns_.empty()) options_.encoding = turns_.first_encoding();
  can_change_ = list.can_change;
  lookout_ = list.lookout;
  const Credentials credentials{.incarnation = incarnation_,
                                .run_id = options_.run_id,
                                .is_push = options_.is_push,
                                .force = options_.force,
                                .rollback = options_.rollback,
                                .sender = incarnation_,
                                .watches = options_.snapshot && !options_.is_push};
  fleet_ = std::make_unique<Fleet>(
      std::move(list.engines),
      Fleet::Options{options_.transport, credentials, Requirement::named(options_.require),
                     capture_crew_.is_local(), list.others,
                     [lookout = lookout_](const std::string& name) {
                       return lookout ? lookout->news(name) : std::nullopt;
                     },
                     options_.delta, options_.before_commit});
  background_.connect(*group_);
  const auto failure = failure_of([&] {
    turns_.check(roll.model);
    fleet_->connect(*group_, cargo_of(roll, options_.encoding), options_.timeout);
    turns_.connect(incarnation_, roll.model.device, after(options_.timeout));
  });
  if (failure) throw restated(*failure, has_engines() ? "cannot publish to " : "");
  if (lookout_ && !options_.is_push) begin_catching_up();
}

void Publisher::begin_catching_up() {
  catch_up_.reset();
  catch_up_ = std::make_unique<CatchUp>(*group_, lookout_, fleet_->credentials(), options_.timeout);
  background_.dispatch().on_delivered = [this](Delivery each) {
    each.order = {incarnation_, fleet_->credentials().started, each.sequence};
    if (catch_up_) catch_up_->offer(each);
  };
}

std::shared_ptr<Update> Publisher::publish(const Describe& describe, int64_t step,
                                           std::optional<bool> save, const Occasion& occasion) {
  return run({{Intent::kPublish, save.value_or(false) ? 1 : 0, step}, save, describe, occasion});
}

std::shared_ptr<Update> Publisher::save(const Describe& describe, int64_t step,
                                        const Occasion& occasion) {
  return run({{Intent::kSave, 1, step}, true, describe, occasion});
}

bool Publisher::is_as_last_captured(const Describe& describe) {
  const Captured& version = last_->version;
  if (!version.order) return true;
  const Roll roll = call_roll(*group_, {.call = Intent::kClose}, describe, {}, &roll_cache_);
  bool is_same = false;
  if (roll.layout_hash != last_->layout_hash) return false;
  failure_of([&] {
    is_same = recast_.buckets.check(roll, version.order->form, Placement::kAnywhere)->digests() ==
              version.digests();
  });
  return is_same;
}

bool Publisher::save_final(const Describe& describe, Occasion occasion) {
  if (!last_ || closed_ || out_of_step_) return true;
  bool is_same = true;
  in_step([&] {
    background_.wait(0);
    is_same = is_as_last_captured(describe);
  });
  const bool is_saved = last_->saved.checkpoint && (last_->saved.state || !occasion.state) &&
                        !last_->update->state(Update::kSaved).failure;
  if (is_same && is_saved) return true;
  if (!is_same) {
    if (occasion.exports) occasion.state = nullptr;
    occasion.label = [] { return Label{.name = "final", .is_named = true, .is_past_step = true}; };
  }
  save(describe, last_->step, occasion);
  return is_same;
}

void Publisher::in_step(const std::function<void()>& call) {
  if (closed_) throw Error("the publisher is closed");
  if (out_of_step_)
    throw Error("the ranks fell out of step in an earlier call; restart the trainer");
  // The other ranks have gone on without this one.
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
  return options_.backlog == "skip" && call.intent.call == Intent::kPublish &&
         !fleet_->sends_by_kernel();
}

std::shared_ptr<Update> Publisher::run(Call call) {
  auto update = std::make_shared<Update>();
  // With few deliveries and one save at most behind us, the pool of snapshots stays small.
  background_.wait(1, !may_queue(call));
  in_step([&] { capture_and_start(call, update); });
  return update;
}

Preview Publisher::preview(const Describe& describe) {
  Preview preview;
  in_step([&] {
    background_.wait(1);
    Flags mine = flags();
    const std::vector<std::string> urls = list_anew(mine);
    const Roll roll = call_roll(*group_, {.call = Intent::kExplain}, describe, mine, &roll_cache_);
    compare_replicas(*group_, roll, &roll_cache_);
    main_.snapshots.note_leases(roll.flags[kLeased]);
    mend_fleet(roll.flags[kLost] & (kLostLink | kRelisted), urls);
    const Cargo cargo = cargo_of(roll, options_.encoding);
    const auto failure = failure_of([&] {
      turns_.check(roll.model);
      fleet_->connect(*group_, cargo, options_.timeout);
    });
    if (failure) throw restated(*failure, "cannot publish to ");
    preview.form = fleet_->form(cargo);
    const Courier::Round round = fleet_->round();
    for (const Link* link : round.links) {
      preview.engines.push_back({link->engine.name, std::string(link->transport.name),
                                 payload_of(link->planned), 0, link->notes});
      const std::string note = not_compared(roll.model.config, link->planned.config);
      if (!note.empty()) preview.engines.back().notes.push_back(note);
      if (link->transport.lends && options_.snapshot && !roll.model.device.is_gpu())
        preview.snapshots = 2;
    }
    for (const auto& [name, cause] : round.absent) preview.left_behind[name] = cause.what();
    std::ranges::move(turns_.routes(), std::back_inserter(preview.engines));
    const Deal deal(roll.model, roll.positions, Deal::kDealtOut);
    preview.snapshot_bytes =
        order_for_snapshot(roll.model, preview.form, deal, group_->rank(), false).floors.back();
    if (!options_.snapshot || !(has_receivers() || turns_.empty()))
      preview.snapshot_bytes = std::min(preview.snapshot_bytes, options_.bucket_bytes);
  });
  return preview;
}

void Publisher::release() {
  in_step([&] {
    background_.wait(0);
    if (catch_up_) catch_up_->withdraw();
    const Roll roll = call_roll(*group_, {.call = Intent::kRelease}, nullptr, flags());
    fleet_->release(after(options_.timeout));
    for (const auto& [store, flag] : {std::pair(&main_, kLeased), {&recast_, kRecastLeased}}) {
      store->snapshots.note_leases(roll.flags[flag]);
      store->snapshots.release();
      store->buckets.clear();
    }
    turns_.release();
    capturers_.on_host.release();
    capturers_.on_gpu.release();
  });
}

Flags Publisher::flags() {
  const bool is_delivering = background_.dispatch().is_busy();
  const auto [running, failed, reported] = background_.progress();
  Flags flags{running, failed, reported};
  flags[kLeased] = main_.snapshots.leased();
  flags[kRecastLeased] = recast_.snapshots.leased();
  if (fleet_->has_lost_a_link()) flags[kLost] |= kLostLink;
  if (background_.is_cut_off()) flags[kLost] |= kLostCrew;
  if (catch_up_ && catch_up_->has_ended()) flags[kLost] |= kLostCatchUp;
  if (is_delivering) flags[kLost] |= kDelivering;
  if (fleet_->has_a_returner()) flags[kLost] |= kReturner;
  return flags;
}

void Publisher::mend_fleet(uint64_t faults, const std::vector<std::string>& urls) {
  if ((faults & kLostCrew) != 0) background_.connect(*group_);
  if ((faults & kLostCatchUp) != 0) begin_catching_up();
  if ((faults & kRelisted) != 0) {
    const bool leads = group_->rank() == 0;
    std::vector<Engine> engines;
    for (const std::string url : group_->ask([&] { return leads ? Json(urls) : Json(); }))
      engines.push_back(engine_at(url, options_.token, leads));
    fleet_->relist(std::move(engines));
  }
  if ((faults & (kLostLink | kRelisted)) == 0) return;
  for (const uint64_t id : fleet_->drop_lost_links(*group_, main_.snapshots.ids()))
    main_.snapshots.retire(id);
}

std::vector<std::string> Publisher::list_anew(Flags& flags) {
  if (!can_change_ || group_->rank() != 0) return {};
  std::vector<std::string> urls = lookout_->urls();
  if (urls != fleet_->urls()) flags[kLost] |= kRelisted;
  return urls;
}

Roll Publisher::open_call(Call& call) {
  Flags mine = flags();
  const std::vector<std::string> urls =
      call.intent.call == Intent::kPublish ? list_anew(mine) : std::vector<std::string>();
  std::exception_ptr refusal;
  trainer_side::attempt(
      refusal, [&] { mine[kSaving] = saver_.propose(call.intent, call.save, call.occasion); });
  const auto checked = [&] {
    if (refusal) std::rethrow_exception(refusal);
    return call.describe();
  };
  Roll roll = call_roll(*group_, call.intent, checked, mine, &roll_cache_);
  const uint64_t faults = roll.flags[kLost] & ~kDelivering;
  call.is_queued = (roll.flags[kLost] & kDelivering) != 0;
  if (call.is_queued &&
      (faults != 0 || !fleet_->is_planned_for(cargo_of(roll, options_.encoding)))) {
    // Links can change only between two deliveries.
    call.is_queued = false;
    background_.dispatch().wait();
    Flags again = flags();
    again[kLost] |= faults;
    again[kSaving] = roll.flags[kSaving];
    roll.flags = call_roll(*group_, call.intent, nullptr, again).flags;
  }
  main_.snapshots.note_leases(roll.flags[kLeased]);
  recast_.snapshots.note_leases(roll.flags[kRecastLeased]);
  if (std::exchange(devices_hash_, roll.devices_hash) != roll.devices_hash)
    capturers_.on_gpu.release();
  mend_fleet(roll.flags[kLost], urls);
  return roll;
}

void Publisher::capture_and_start(Call& call, const std::shared_ptr<Update>& update) {
  const Intent& intent = call.intent;
  const Occasion& occasion = call.occasion;
  const double waited = update->elapsed();
  const Roll roll = open_call(call);
  const Schedule::Due due = Saver::decide(roll.flags[kSaving]);
  // A failed engine or upload never cancels a save, so an earlier one is thrown once the save has
  // begun. Nor does anything cancel a call that only saves, which may be the run's last chance.
  auto [earlier, of_a_save] = background_.settle(*group_, progress_in(roll.flags));
  if (const auto failure = saver_.upload_failure(*group_, roll.flags[kSaving]))
    earlier = joined(earlier, *failure);
  const bool saves = due.checkpoint;
  if (earlier && (!saves || (of_a_save && intent.call == Intent::kPublish))) throw Error(*earlier);
  const bool delivers = intent.call == Intent::kPublish && has_engines() && !earlier;

  const bool saves_model = saves && occasion.exports && !occasion.exported;
  Captures captures;
  if (delivers || saves_model || !saves || options_.checkpoints.policy.cadence.final)
    captures = capture(roll, call, delivers, saves_model, *update);
  const auto& seen = captures.sent.captured ? captures.sent.captured : captures.saved.captured;
  Last last{intent.step, due, update, {}, roll.layout_hash};
  if (seen) last.version = {.order = seen->order, .verdict = seen->verdict};
  Roll exported;
  if (saves && occasion.exported) capture_export(call, exported, captures);
  Attempt sent = captures.sent;
  Attempt saved = captures.saved;
  if (!sent.captured && !saved.captured) {
    if (saved.failure) throw joined(earlier, *saved.failure);
    if (sent.failure && is_refusal(*sent.failure) && (!saves || occasion.exports))
      throw Error(*sent.failure);
  }
  update->amend([&](Report& report) { report.step = intent.step; });
  const Background::Job job = background_.identify(update, {intent.step, incarnation_, ++sequence_},
                                                   std::move(captures), !delivers);
  if (saves) start_save(job, std::move(saved), occasion, due.state);
  saver_.note(intent.step, occasion, due);
  last_ = std::move(last);
  update->amend([&](Report& report) {
    const auto connected = report.phases.find("connect");
    report.capture_seconds = update->elapsed();
    report.phases["capture"] = report.capture_seconds - waited -
                               (connected == report.phases.end() ? 0 : connected->second);
    report.phases["wait"] = waited;
  });
  if (earlier) throw Error(*earlier);
  if (delivers) deliver(roll, job, std::move(sent), call.is_queued);
  if (!options_.snapshot || !options_.receivers.empty() || (delivers && !turns_.empty()))
    background_.dispatch().wait();
  const double seconds = update->elapsed();
  update->amend([&](Report& report) { report.capture_seconds = seconds; });
}

void Publisher::hurry() {
  background_.dispatch().hurry();
  if (catch_up_) catch_up_->stop(true);
}

void Publisher::close(bool collective) {
  if (closed_) return;
  if (catch_up_) catch_up_->stop(false);
  background_.wait(0);
  closed_ = true;
  Flags mine = flags();
  mine[kSaving] = saver_.has_uploads() ? 1 : 0;
  last_.reset();
  if (collective) {
    fleet_->leave();
    if (lookout_) lookout_->leave(fleet_->credentials());
    for (const auto& taker : options_.takers) taker->leave(incarnation_);
  }
  fleet_->disconnect();
  turns_.clear();
  options_.takers.clear();
  for (Store* store : {&main_, &recast_}) {
    store->snapshots.clear();
    store->buckets.clear();
  }
  capturers_.on_gpu.release();
  Alone alone;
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
    const Roll roll = call_roll(group, {.call = Intent::kClose}, nullptr, mine);
    waits_together =
        &group != &alone && roll.flags[kSaving] != 0 && (roll.flags[kLost] & kLostCrew) == 0;
    failure = background_.settle(group, progress_in(roll.flags)).failure;
  });
  const auto close_saver = [&] { saver_.close(); };
  note([&] { waits_together ? background_.agree_slowly(close_saver) : close_saver(); });
  if (failure) throw Error(*failure);
}

}  // namespace weightsync::trainer_side
