#include "trainer_side/capture/snapshot_capture.h"

#include "sync/collective/deferred_error.h"
#include "trainer_side/report/update.h"

namespace weightsync::trainer_side {
std::optional<Error> refusal_of(const HeldVersion& captured, int64_t step) {
  try {
    captured.digests();
    return std::nullopt;
  } catch (const std::exception& cause) {
    return refused(step, cause);
  }
}

std::shared_ptr<const ShardAssignment> assignment_for(const GlobalModel& global,
                                                      const VersionSchema& schema,
                                                      const Colocation& colocation) {
  if (colocation.shared.empty()) return {std::shared_ptr<void>(), &global.assignment()};
  return std::make_shared<ShardAssignment>(with_copies(global.assignment(), schema, colocation));
}

SnapshotCapture::DeltaBase SnapshotCapture::base_for(const DeltaRequest& delta_request,
                                                     const HeldVersion& captured) {
  const HeldVersion* wanted = delta_request.base.get();
  DeltaBase base = wanted != nullptr && wanted->outputs.get() == &plan_->outputs && wanted->snapshot
                       ? DeltaBase{wanted->snapshot, wanted->pending_digests}
                       : last_;
  if (last_.snapshot.lock() == captured.snapshot) last_ = {};
  if (delta_request.densest == 0 || base.snapshot.expired()) return {};
  std::exception_ptr refusal;
  // Never blocks: its digest check has run, or was dropped.
  attempt(refusal, [&] { base.digests.get(); });
  return refusal ? DeltaBase() : base;
}

void SnapshotCapture::capture_on_host(const DeltaRequest& delta_request, Snapshot& snapshot,
                                      const std::shared_ptr<HeldVersion>& captured,
                                      const EarlyTaker& take_early) {
  const DeltaBase base = base_for(delta_request, *captured);
  const Memory& memory = *snapshot.memory;
  const std::shared_ptr<const Snapshot> before = base.snapshot.lock();
  std::optional<DeltaEncoder> encoder;
  if (before) encoder.emplace(memory, *before->memory, delta_request.densest);
  std::promise<Digests> pending_digests;
  captured->pending_digests = pending_digests.get_future();
  const auto written = take_early ? std::make_shared<Watermark>() : nullptr;
  snapshot.written = written;
  captured->is_early = take_early != nullptr;
  try {
    if (take_early) take_early(captured);
    Digests digests =
        (*digest_reducer_)(socket_group_, captured->manifest(),
                           capturers_.on_host.capture(*compiled_, memory.data(),
                                                      encoder ? &*encoder : nullptr, written.get()),
                           copies_);
    if (encoder) captured->delta = std::make_shared<Delta>(Delta{base.digests, encoder->finish()});
    pending_digests.set_value(std::move(digests));
  } catch (const std::exception&) {
    pending_digests.set_exception(std::current_exception());
    throw;
  }
  last_ = {captured->snapshot, captured->pending_digests};
}

std::function<void(Deadline)> SnapshotCapture::capture_on_gpu(
    const Model& model, const DeltaRequest& delta_request,
    const std::shared_ptr<Snapshot>& snapshot, const std::shared_ptr<HeldVersion>& captured) {
  const DeltaBase base = base_for(delta_request, *captured);
  const int threads = socket_group_.thread_share();
  const auto pending_digests = std::make_shared<std::promise<Digests>>();
  captured->pending_digests = pending_digests->get_future();
  const auto stream = std::make_shared<gpu::Stream>(model.device.index, model.stream);
  stream->hold(snapshot->memory);
  std::exception_ptr failure;
  std::shared_ptr<GpuDeltaEncoder> encoder;
  attempt(failure, [&] {
    const std::shared_ptr<const Snapshot> before = base.snapshot.lock();
    if (!before) return;
    if (!delta_buffers_.on_gpu)
      delta_buffers_ = GpuDeltaEncoder::Buffers::for_plan(*plan_, stream->device());
    if (!delta_buffers_.on_gpu) return;
    encoder = std::make_shared<GpuDeltaEncoder>(delta_buffers_, snapshot->memory, before->memory,
                                                delta_request.densest, *stream);
  });
  auto queued = capturers_.on_gpu.capture(*compiled_, snapshot->memory->data(), *stream, stats_,
                                          encoder.get());
  if (failure) queued.failure = failure;
  snapshot->written.reset();
  snapshot->progress.clear();
  for (const auto& [next, mark] : queued.buckets)
    snapshot->progress.push_back({plan_->min_offsets[next], mark});
  last_ = {snapshot, captured->pending_digests};
  return [this, captured, pending_digests, stream, queued, encoder, threads,
          from = base.digests](Deadline deadline) {
    const Manifest& manifest = captured->manifest();
    CpuCapturer::Result result = queued.result(manifest.size(), *stream, deadline);
    attempt(result.failure, [&] {
      if (!encoder) return;
      captured->delta = std::make_shared<Delta>(Delta{from, encoder->finish(threads, deadline)});
    });
    try {
      pending_digests->set_value((*digest_reducer_)(socket_group_, manifest, result, copies_));
    } catch (const std::exception&) {
      pending_digests->set_exception(std::current_exception());
    }
  };
}

CaptureResult SnapshotCapture::capture(const GlobalModel& global, const SharedSchema& schema,
                                       Placement placement, const DeltaRequest& delta_request,
                                       const Colocation& colocation, const EarlyTaker& take_early) {
  const Model& model = global.model;
  const std::string layout = cat(global.layout_hash, schema->hash, static_cast<int>(placement));
  const bool is_planned = layout == layout_ && colocation == colocation_;
  if (!is_planned || compiled_for_ != global.id) {
    compiled_for_ = 0;
    assignment_ = assignment_for(global, *schema, colocation);
  }
  if (!is_planned) {
    plan_ = std::make_shared<CapturePlan>(plan_for_snapshot(
        model, schema, *assignment_, socket_group_.rank(), placement == Placement::kSharedHost));
    copies_ = ReplicaCopies({plan_.get(), 1});
    pool_.clear();
    last_ = {};
    delta_buffers_ = {};
    layout_ = layout;
    colocation_ = colocation;
  }
  if (compiled_for_ != global.id) {
    compiled_.emplace(capturers_.compile(model, *assignment_, *plan_));
    compiled_for_ = global.id;
  }
  const std::shared_ptr<Snapshot> snapshot =
      pool_.take(plan_->min_offsets.back(), placement, model.device);
  const auto captured = std::make_shared<HeldVersion>(
      HeldVersion{plan_->schema, {plan_, &plan_->outputs}, snapshot, model.device.is_gpu()});
  if (captured->is_early)
    return {captured, capture_on_gpu(model, delta_request, snapshot, captured)};
  capture_on_host(delta_request, *snapshot, captured, take_early);
  return {captured, nullptr};
}

}  // namespace weightsync::trainer_side
