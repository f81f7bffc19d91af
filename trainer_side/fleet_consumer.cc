#include "trainer_side/fleet_consumer.h"

#include "sync/base/host_memory.h"
#include "sync/delivery/forecast.h"

namespace weightsync::trainer_side {

FleetConsumer::FleetConsumer(Group& group, const PublisherOptions& options, EngineList list,
                             const std::string& incarnation, bool on_one_host, SnapshotPool& pool)
    : group_(group),
      options_(options),
      pool_(pool),
      list_can_change_(list.can_change),
      has_sinks_(list.others > 0),
      monitor_(list.monitor),
      fleet_(std::move(list.engines),
             {.transport = options.transport,
              .credentials = {.incarnation = incarnation,
                              .run_id = options.run_id,
                              .kind = options.is_push ? SessionKind::kPush : SessionKind::kTrainer,
                              .force = options.force,
                              .rollback = options.rollback,
                              .sender = incarnation,
                              .watches = options.snapshot && !options.is_push},
              .requirement = options.require,
              .on_one_host = on_one_host,
              .others = list.others,
              .health =
                  [this](const std::string& name) {
                    return monitor_ ? monitor_->health(name) : std::nullopt;
                  },
              .delta = options.delta,
              .before_commit = options.before_commit,
              .locality = options.locality,
              .fan_out = options.snapshot ? options.fan_out : false}) {
  queue_.connect(group, options.timeout);
  queue_.on_delivered = [this](Delivery each) {
    const Credentials& ours = fleet_.credentials();
    each.order = {ours.incarnation, ours.started, each.request.version.sequence};
    if (catch_up_) catch_up_->offer(each);
  };
}

void FleetConsumer::add_status(RankStatus& status) const {
  status.is_delivering = queue_.is_busy();
  status.fleet.lost_link = fleet_.has_lost_a_link();
  status.fleet.lost_ranks |= queue_.has_lost_ranks();
  status.fleet.lost_catch_up = catch_up_ && catch_up_->has_ended();
  status.fleet.recovered_engine = fleet_.has_recovered_engine();
}

void FleetConsumer::list_again(RankStatus& status) {
  if (!list_can_change_ || group_.rank() != 0) return;
  listed_ = monitor_->urls();
  status.fleet.relisted = listed_ != fleet_.urls();
}

void FleetConsumer::repair(const RankStatus::FleetChanges& changes) {
  if (changes.lost_ranks) queue_.connect(group_, options_.timeout);
  if (changes.lost_catch_up) begin_catching_up();
  if (changes.relisted) {
    const bool is_rank_zero = group_.rank() == 0;
    std::vector<EngineHandle> engines;
    for (const std::string url :
         group_.broadcast_result([&] { return is_rank_zero ? Json(listed_) : Json(); }))
      engines.push_back(monitor_->engine_at(url, is_rank_zero));
    fleet_.relist(std::move(engines));
  }
  if (!changes.lost_link && !changes.relisted) return;
  for (const uint64_t id : fleet_.drop_lost_links(group_, pool_.ids())) pool_.retire(id);
}

PlanRequest FleetConsumer::plan_request(const GlobalModel& global) const {
  return {global.schema_key,
          [this, &global](std::span<PlannedEngine* const> engines) {
            return schema_for(global.model, engines, options_.encoding);
          },
          global.model.device, global.devices_hash};
}

// The fleet returns only what `plan_request` has made, which is a schema.
SharedSchema FleetConsumer::schema_for_engines(const GlobalModel& global) const {
  return std::static_pointer_cast<const VersionSchema>(fleet_.tensors(plan_request(global)));
}

bool FleetConsumer::is_planned_for(const GlobalModel& global) const {
  return fleet_.is_planned_for(plan_request(global));
}

void FleetConsumer::connect(const GlobalModel& global) {
  const bool was_planned = is_planned_for(global);
  fleet_.connect(group_, plan_request(global), options_.timeout);
  // The engines' tensor lists were parsed on other threads, whose heaps this thread cannot reuse.
  if (!was_planned) trim_heap();
}

void FleetConsumer::plan(PublishCall& call) const {
  call.schema = schema_for_engines(*call.global);
  call.placement = fleet_.placement();
  call.colocation = colocation();
  call.main_pool_is_served = call.placement == Placement::kSharedHost && pool_.has_leases();
}

// A snapshot that all ranks share has room for only one replica of each shard.
Colocation FleetConsumer::colocation() const {
  return fleet_.placement() == Placement::kSharedHost ? Colocation() : fleet_.colocation();
}

CapturePlan FleetConsumer::own_plan(const GlobalModel& global, const SharedSchema& schema) const {
  return plan_for_snapshot(global.model, schema, *assignment_for(global, *schema, colocation()),
                           group_.rank(), false);
}

void FleetConsumer::begin_catching_up() {
  catch_up_.reset();
  if (monitor_ && !options_.is_push)
    catch_up_ = std::make_unique<CatchUp>(group_, monitor_, fleet_.credentials(), options_.timeout,
                                          options_.fan_out, options_.locality);
}

std::optional<Withdrawal> FleetConsumer::withdraw_for(const PublishCall& call) {
  if (!catch_up_ || !options_.snapshot || !call.sends) return std::nullopt;
  return std::optional<Withdrawal>(std::in_place, *catch_up_, pool_);
}

void FleetConsumer::withdraw() {
  if (catch_up_) catch_up_->withdraw();
}

void FleetConsumer::stop(bool cancels) {
  if (cancels) queue_.cancel();
  if (catch_up_) catch_up_->stop(cancels);
}

// A model that nobody takes is checked as the engines would take it.
CaptureRequest FleetConsumer::request(const PublishCall& call) {
  if (!call.sends && !call.only_checks) return {};
  // A version that is queued may be skipped, so the engines will hold the one that is under way.
  return {.global = call.global,
          .schema = call.schema,
          .needs_snapshot =
              (has_receivers() || !has_sinks_) && (call.sends || !call.main_pool_is_served),
          .delta = {call.sends ? fleet_.densest_delta() : 0,
                    call.is_queued ? queue_.under_way() : nullptr}};
}

void FleetConsumer::check(const PublishCall& call, const HeldVersion& captured) const {
  if (call.sends) fleet_.require_equal_tied(captured);
}

// An engine that serves an adapter by its own means needs the adapter as PEFT would save it.
Json FleetConsumer::adapter_for_loaders(const VersionSchema& schema) {
  if (!fleet_.has_a_loader() || std::ranges::find(schema.manifest, Role::kAdapter,
                                                  &TensorInfo::role) == schema.manifest.end())
    return nullptr;
  return group_.broadcast_result([&]() -> Json {
    if (group_.rank() != 0) return nullptr;
    return adapter_for_loader(options_.checkpoints.sidecars(schema));
  });
}

void FleetConsumer::take(const PublishCall& call, std::shared_ptr<const HeldVersion> captured) {
  const int64_t step = call.header.step;
  Json adapter;
  if (const auto failure = failure_of([&] { adapter = adapter_for_loaders(*call.schema); }))
    return call.update->finish(Update::kServing, refused(step, *failure));
  call.update->begin(Update::kServing);
  const bool streams = !captured->snapshot;
  std::optional<std::promise<void>> streaming(std::in_place);
  auto transaction =
      std::make_shared<UpdateTransaction>(fleet_.participants(),
                                          Delivery{std::move(captured),
                                                   {.version = call.label,
                                                    .in_flight = options_.in_flight,
                                                    .drain_timeout = options_.timeouts().drain},
                                                   call.version,
                                                   std::move(adapter),
                                                   streaming->get_future()},
                                          options_.timeout);
  if (!streams) {
    call.is_queued ? queue_.skip_queued() : transaction->start(pool_.ids());
    const std::vector<std::future<void>> kernel_sends = transaction->kernel_sends();
    queue_.send({call.update, step, std::move(transaction),
                 call.is_queued ? std::optional(pool_.ids()) : std::nullopt});
    // NCCL can deadlock if the trainer's next collective runs beside these sends.
    for (const std::future<void>& send : kernel_sends) await(send);
    return;
  }
  queue_.send({call.update, step, transaction});
  const auto failure = failure_of([&] { transaction->stream(); });
  streaming.reset();
  queue_.wait();
  if (failure) call.update->finish(Update::kServing, refused(step, *failure));
}

void FleetConsumer::preview(const GlobalModel& global, Preview& preview) {
  preview.schema = schema_for_engines(global);
  const UpdateTransaction::Participants participants = fleet_.participants();
  const FanOut fan_out(group_, participants.links, participants.fan_out, {}, options_.timeout);
  std::optional<CapturePlan> plan;
  for (const EngineLink* link : participants.links) {
    preview.engines.push_back({link->engine.name, std::string(link->transport.name),
                               payload_of(link->planned), 0, link->notes, link->backend});
    fan_out.add_to_report(*link, preview.engines.back());
    if (link->transport.is_mixed()) {
      if (!plan) plan = own_plan(global, preview.schema);
      preview.bytes_by_transport[link->engine.name] =
          bytes_by_transport(group_, *link, plan->outputs, options_.locality);
    }
    preview.staging[link->engine.name] =
        staging_of(group_, *link, !options_.snapshot, after(options_.timeout));
    const std::string note = not_compared(global.model.config, link->planned.config);
    if (!note.empty()) preview.engines.back().notes.push_back(note);
    if (link->transport.maps_snapshot && options_.snapshot && !global.model.device.is_gpu())
      preview.snapshots = 2;
  }
  for (const auto& [name, cause] : participants.absent) preview.left_behind[name] = cause.what();
}

void FleetConsumer::disconnect(bool leaves) {
  if (leaves) fleet_.leave();
  if (leaves && monitor_) monitor_->leave(fleet_.credentials());
  fleet_.disconnect();
}

}  // namespace weightsync::trainer_side
