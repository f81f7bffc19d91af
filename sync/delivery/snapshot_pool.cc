#include "sync/delivery/snapshot_pool.h"

#include "sync/gpu/memory.h"
#include "sync/transport/snapshot_generation.h"

namespace weightsync {
namespace {

// Fresh pages are slow to fill, so a spare snapshot, left by a slow save, is kept for a few
// versions.
constexpr int kSpareLifetime = 3;

void allocate_memory(Snapshot& snapshot, int64_t size, Placement placement, Device device) {
  if (placement == Placement::kMappable)
    snapshot.file = create_memory_file(std::max<int64_t>(size, 1));
  if (placement == Placement::kSharedHost || placement == Placement::kMappable) {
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

std::shared_ptr<Snapshot> new_snapshot(SocketGroup& socket_group, uint64_t id, int64_t size,
                                       Placement placement, Device device) {
  auto snapshot = std::make_shared<Snapshot>(Snapshot{.id = id});
  if (placement == Placement::kSharedHost) snapshot->file = socket_group.common_file(size);
  socket_group.run_on_all([&] { allocate_memory(*snapshot, size, placement, device); });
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
  note_leases(socket_group_.bitwise_or(leased()));
}

bool SnapshotPool::is_written_after(uint64_t id, uint64_t captures) const {
  return std::ranges::any_of(pool_, [&](const PooledSnapshot& pooled) {
    return pooled.snapshot->id == id && pooled.written > captures;
  });
}

std::vector<uint64_t> SnapshotPool::ids() const {
  std::vector<uint64_t> ids;
  ids.reserve(pool_.size());
  for (const PooledSnapshot& pooled : pool_) ids.push_back(pooled.snapshot->id);
  return ids;
}

void SnapshotPool::retire(uint64_t id) {
  std::erase_if(pool_, [&](const PooledSnapshot& pooled) { return pooled.snapshot->id == id; });
}

void SnapshotPool::release() {
  std::erase_if(pool_, [](const PooledSnapshot& pooled) { return !pooled.leased; });
}

std::shared_ptr<Snapshot> SnapshotPool::take(int64_t size, Placement placement, Device device) {
  std::shared_ptr<Snapshot> taken;
  for (PooledSnapshot& pooled : pool_) {
    pooled.passed_over = pooled.leased || !taken ? 0 : pooled.passed_over + 1;
    if (!pooled.leased && !taken) taken = pooled.snapshot;
  }
  std::erase_if(pool_,
                [](const PooledSnapshot& pooled) { return pooled.passed_over > kSpareLifetime; });
  if (!taken) {
    taken = new_snapshot(socket_group_, ++last_id_, size, placement, device);
    pool_.push_back({taken});
  }
  std::ranges::find(pool_, taken, &PooledSnapshot::snapshot)->written = ++captures_;
  if (placement == Placement::kSharedHost) begin_generation(taken->file);
  return taken;
}

}  // namespace weightsync
