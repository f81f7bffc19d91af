#include "trainer_side/gathered/delivery.h"

#include "sync/base/host_memory.h"
#include "sync/collective/deferred_error.h"
#include "trainer_side/report/update.h"

namespace weightsync {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(EngineReport, name, transport, bytes_sent, pause_seconds, notes)

}  // namespace weightsync

namespace weightsync::trainer_side {
namespace {

// Collective. Returns the reports of all ranks, in rank order.
std::vector<EngineReport> reports_of_all(Group& group, const std::vector<EngineReport>& own) {
  std::vector<EngineReport> all;
  for (const Json& of_rank : group.all_gather_json([&] { return Json(own); }))
    all.insert(all.end(), of_rank.begin(), of_rank.end());
  return all;
}

}  // namespace

void GatheredDelivery::add(std::shared_ptr<FullTensorSink> own, const Encoding& encoding,
                           const FullTensors::BucketLimits& limits) {
  turns_.push_back({std::move(own), encoding, limits});
}

void GatheredDelivery::require_fit(const GlobalModel& global) {
  const Model& model = global.model;
  if (empty() || global.schema_key == checked_for_) return;
  checked_for_.clear();
  const auto is_adapter = [](const ModelTensor& tensor) {
    return tensor.info.role == Role::kAdapter;
  };
  if (std::ranges::any_of(model.tensors, is_adapter)) {
    throw Error(Error::kMismatch,
                "a stock engine, a client or a loader with merge=False: only a receiver around a "
                "PEFT model, or vLLM's plugin, can compare its base with the trainer's");
  }
  socket_group_.run_on_all([&] {
    for (Turn& turn : turns_) {
      turn.schema = own_schema(model, turn.encoding);
      if (turn.own) turn.own->check(*turn.schema, model.device);
    }
  });
  checked_for_ = global.schema_key;
}

void GatheredDelivery::connect(const std::string& incarnation, Device device) {
  incarnation_ = incarnation;
  const Deadline deadline = after(timeouts_.stall);
  for (const Turn& turn : turns_) {
    socket_group_.run_on_all([&] {
      if (turn.own) turn.own->connect(incarnation, device, deadline);
    });
  }
}

void GatheredDelivery::preview(const GlobalModel& /*global*/, Preview& preview) {
  std::vector<EngineReport> own;
  for (const Turn& turn : turns_) {
    const int64_t bytes = total_bytes(turn.schema->manifest);
    if (turn.own) std::ranges::move(turn.own->routes(*turn.schema, bytes), std::back_inserter(own));
  }
  std::ranges::move(reports_of_all(socket_group_, own), std::back_inserter(preview.engines));
}

CaptureRequest GatheredDelivery::request(const PublishCall& call) {
  return call.sends && !empty() ? CaptureRequest{call.global, call.schema} : CaptureRequest();
}

void GatheredDelivery::take_turn(const Turn& turn, const PublishCall& call,
                                 const HeldVersion& checked) {
  // The other ranks wait for this rank while its sink drains and loads.
  double longest_wait = timeouts_.stall;
  if (socket_group_.any(turn.own && turn.own->drains()))
    longest_wait +=
        timeouts_.drain + timeouts_.stall + seconds_to_load(total_bytes(turn.schema->manifest));
  socket_group_.set_timeout(longest_wait + kGraceSeconds);
  // The group has only one GPU buffer, and the stream needs it now.
  capturers_.on_gpu.exchange().release();
  TensorStream tensor_stream(socket_group_, trainer_, *call.global, turn.schema, checked,
                             turn.limits, timeouts_.stall);
  std::vector<EngineReport> reports;
  std::exception_ptr failure;
  attempt(failure, [&] {
    if (turn.own) reports = turn.own->take(call.version.get(), tensor_stream, timeouts_);
  });
  const std::optional<Error> gather_failure = failure_of([&] { tensor_stream.finish(); });
  socket_group_.run_on_all([&] {
    if (failure) std::rethrow_exception(failure);
  });
  if (gather_failure) throw Error(*gather_failure);
  reports = reports_of_all(socket_group_, reports);
  call.update->amend(
      [&](Report& report) { std::ranges::move(reports, std::back_inserter(report.engines)); });
}

void GatheredDelivery::take(const PublishCall& call, std::shared_ptr<const HeldVersion> captured) {
  if (empty()) return;
  const std::optional<Error> earlier = call.update->outcome(Update::kServing);
  call.version.wait();
  std::optional<Error> failures = failure_of([&] {
    socket_group_.run_on_all([&] {
      if (const auto failure = earlier ? earlier : refusal_of(*captured, call.header.step))
        throw Error(*failure);
    });
  });
  if (failures) return call.update->finish(Update::kServing, failures);
  if (trims_heap) trim_heap();
  for (const Turn& turn : turns_) {
    std::shared_ptr<const HeldVersion> checked = captured;
    const auto once = [&] {
      if (turn.schema->hash != checked->tensors->hash)
        checked = buckets_.check(*call.global, turn.schema, Placement::kAnywhere);
      take_turn(turn, call, *checked);
    };
    std::optional<Error> failure = failure_of(once);
    const auto wants_more = [&] {
      return turn.own && turn.own->wants_another_pass() ? Json(true) : Json();
    };
    while (socket_group_.broadcast_result(wants_more) == true) failure = failure_of(once);
    failures = joined(failures, failure);
  }
  socket_group_.set_timeout(timeouts_.stall + kGraceSeconds);
  if (failures) failures = cannot_publish(call.header.step, *failures);
  call.update->finish(Update::kServing, failures);
}

void GatheredDelivery::release() {
  buckets_.clear();
  for (const Turn& turn : turns_) {
    if (turn.own) turn.own->release();
  }
}

void GatheredDelivery::disconnect(bool leaves) {
  for (const Turn& turn : turns_) {
    if (leaves && turn.own) turn.own->leave(incarnation_);
  }
  buckets_.clear();
  turns_.clear();
}

}  // namespace weightsync::trainer_side
