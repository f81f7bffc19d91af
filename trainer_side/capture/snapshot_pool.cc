#include "trainer_side/capture/snapshot_pool.h"

#include "kernels/cpu/parallel.h"
#include "sync/collective/deferred_error.h"
#include "sync/transport/snapshot_generation.h"
#include "trainer_side/report/update.h"

namespace weightsync::trainer_side {
namespace {

// Fresh pages are slow to fill, so a spare snapshot, left by a slow save, is kept for a few
// versions.
constexpr int kSpareLifetime = 3;

void allocate(Snapshot& snapshot, int64_t size, Placement placement, Device device) {
  if (placement == Placement::kSharedHost) {
    snapshot.memory = Mapping::shared(snapshot.file);
    if (device.is_gpu()) snapshot.memory = gpu::pin(device.index, snapshot.memory);
  } else if (!device.is_gpu()) {
    snapshot.memory = Mapping::anonymous(size);
  } else if (placement == Placement::kAnywhere) {
    snapshot.memory = gpu::allocate_or_pin(device.index, size);
  } else {
    try {
      snapshot.memory = gpu::allocate(device.index, size, &snapshot.file);
    } catch (const Error& error) {
      throw Error(
          cat(error.what(), ". With the transport shm or tcp, the snapshot can be on the host"));
    }
  }
}

}  // namespace

std::optional<Error> refusal_of(const HeldVersion& captured, int64_t step) {
  try {
    captured.digests();
    return std::nullopt;
  } catch (const std::exception& cause) {
    return refused(step, cause);
  }
}

std::shared_ptr<Snapshot> new_snapshot(SocketGroup& socket_group, uint64_t id, int64_t size,
                                       Placement placement, Device device) {
  auto snapshot = std::make_shared<Snapshot>(Snapshot{.id = id});
  if (placement == Placement::kSharedHost) snapshot->file = socket_group.common_file(size);
  socket_group.run_on_all([&] { allocate(*snapshot, size, placement, device); });
  return snapshot;
}

uint64_t SnapshotPool::leased() const {
  uint64_t bits = 0;
  for (size_t i = 0; i < pool_.size(); ++i) {
    if (pool_[i].snapshot.use_count() > 1) bits |= uint64_t{1} << i;
  }
  return bits;
}

void SnapshotPool::note_leases(uint64_t leased) {
  for (size_t i = 0; i < pool_.size(); ++i) pool_[i].leased = (leased >> i & 1) != 0;
}

void SnapshotPool::count_leases() {
  uint64_t all = 0;
  for (const uint64_t each : socket_group_.gather(leased())) all |= each;
  note_leases(all);
}

bool SnapshotPool::is_written_after(uint64_t id, uint64_t captures) const {
  return std::ranges::any_of(pool_, [&](const Pooled& pooled) {
    return pooled.snapshot->id == id && pooled.written > captures;
  });
}

std::vector<uint64_t> SnapshotPool::ids() const {
  std::vector<uint64_t> ids;
  ids.reserve(pool_.size());
  for (const Pooled& pooled : pool_) ids.push_back(pooled.snapshot->id);
  return ids;
}

void SnapshotPool::retire(uint64_t id) {
  std::erase_if(pool_, [&](const Pooled& pooled) { return pooled.snapshot->id == id; });
}

void SnapshotPool::release() {
  std::erase_if(pool_, [](const Pooled& pooled) { return !pooled.leased; });
  delta_buffers_ = {};
}

// Returns the first snapshot with no lease, or allocates one. Frees spares that have stayed unused.
std::shared_ptr<Snapshot> SnapshotPool::take(int64_t size, Placement placement, Device device) {
  std::shared_ptr<Snapshot> taken;
  for (Pooled& pooled : pool_) {
    pooled.passed_over = pooled.leased || !taken ? 0 : pooled.passed_over + 1;
    if (!pooled.leased && !taken) taken = pooled.snapshot;
  }
  std::erase_if(pool_, [](const Pooled& pooled) { return pooled.passed_over > kSpareLifetime; });
  if (taken) return taken;

  taken = new_snapshot(socket_group_, ++last_id_, size, placement, device);
  pool_.push_back({taken});
  return taken;
}

SnapshotPool::Base SnapshotPool::base_for(const DeltaRequest& delta_request,
                                          const HeldVersion& captured) {
  const HeldVersion* wanted = delta_request.base.get();
  Base base = wanted != nullptr && wanted->outputs.get() == &plan_->outputs && wanted->snapshot
                  ? Base{wanted->snapshot, wanted->pending_digests}
                  : last_;
  if (last_.snapshot.lock() == captured.snapshot) last_ = {};
  if (delta_request.densest == 0 || base.snapshot.expired()) return {};
  std::exception_ptr refusal;
  // Never blocks: its digest check has run, or was dropped.
  attempt(refusal, [&] { base.digests.get(); });
  return refusal ? Base() : base;
}

void SnapshotPool::capture_on_host(const Model& model, const ShardAssignment& assignment,
                                   const DeltaRequest& delta_request, HeldVersion& captured) {
  const Base base = base_for(delta_request, captured);
  const Memory& memory = *captured.snapshot->memory;
  const std::shared_ptr<const Snapshot> before = base.snapshot.lock();
  std::optional<DeltaEncoder> encoder;
  if (before) encoder.emplace(memory, *before->memory, delta_request.densest);
  std::promise<std::vector<std::string>> pending_digests;
  pending_digests.set_value(
      (*digest_reducer_)(socket_group_, captured.manifest(),
                         capturers_.on_host.capture(model, assignment, *plan_, memory.data(),
                                                    encoder ? &*encoder : nullptr)));
  captured.pending_digests = pending_digests.get_future();
  if (encoder) captured.delta = std::make_shared<Delta>(Delta{base.digests, encoder->finish()});
  last_ = {captured.snapshot, captured.pending_digests};
}

std::function<void(Deadline)> SnapshotPool::capture_on_gpu(
    const Model& model, const ShardAssignment& assignment, const DeltaRequest& delta_request,
    const std::shared_ptr<Snapshot>& snapshot, const std::shared_ptr<HeldVersion>& captured) {
  const Base base = base_for(delta_request, *captured);
  const auto pending_digests = std::make_shared<std::promise<std::vector<std::string>>>();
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
  auto queued = capturers_.on_gpu.capture(model, assignment, *plan_, snapshot->memory->data(),
                                          *stream, stats_, encoder.get());
  if (failure) queued.failure = failure;
  snapshot->progress.clear();
  for (const auto& [next, mark] : queued.buckets)
    snapshot->progress.push_back({plan_->min_offsets[next], mark});
  last_ = {snapshot, captured->pending_digests};
  return [this, captured, pending_digests, stream, queued, encoder,
          from = base.digests](Deadline deadline) {
    const Manifest& manifest = captured->manifest();
    CpuCapturer::Result result = queued.result(manifest.size(), *stream, deadline);
    attempt(result.failure, [&] {
      if (!encoder) return;
      captured->delta = std::make_shared<Delta>(
          Delta{from, encoder->finish(cpu::thread_share(socket_group_.size()), deadline)});
    });
    try {
      pending_digests->set_value((*digest_reducer_)(socket_group_, manifest, result));
    } catch (const std::exception&) {
      pending_digests->set_exception(std::current_exception());
    }
  };
}

SnapshotPool::Capture SnapshotPool::capture(const GlobalModel& global, const SharedSchema& schema,
                                            Placement placement,
                                            const DeltaRequest& delta_request) {
  const Model& model = global.model;
  const ShardAssignment assignment(model, global.positions, ShardAssignment::kSpreadOverRanks);
  const std::string layout = cat(global.layout_hash, schema->hash, static_cast<int>(placement));
  if (layout != layout_) {
    plan_ = std::make_shared<CapturePlan>(plan_for_snapshot(
        model, schema, assignment, socket_group_.rank(), placement == Placement::kSharedHost));
    pool_.clear();
    last_ = {};
    delta_buffers_ = {};
    layout_ = layout;
  }
  const std::shared_ptr<Snapshot> snapshot =
      take(plan_->min_offsets.back(), placement, model.device);
  std::ranges::find(pool_, snapshot, &Pooled::snapshot)->written = ++captures_;
  if (placement == Placement::kSharedHost) begin_generation(snapshot->file);
  const auto captured = std::make_shared<HeldVersion>(
      HeldVersion{plan_->schema, {plan_, &plan_->outputs}, snapshot, model.device.is_gpu()});
  if (captured->is_early)
    return {captured, capture_on_gpu(model, assignment, delta_request, snapshot, captured)};
  capture_on_host(model, assignment, delta_request, *captured);
  return {captured, nullptr};
}

}  // namespace weightsync::trainer_side
