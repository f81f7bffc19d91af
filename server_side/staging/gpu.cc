// Staging for an engine on a GPU.
#include "server_side/memory/h2d_copier.h"
#include "server_side/staging/staging.h"

namespace weightsync::server_side {
namespace {

class GpuStaging final : public Staging {
 public:
  GpuStaging(const Manifest& slots, std::vector<size_t> leaders, Targets to, GpuOps& gpu_ops,
             H2DCopier& copier, GpuEdits::Workspace& workspace)
      : Staging(slots, std::move(leaders), std::move(to)),
        gpu_(gpu_ops),
        copier_(copier),
        workspace_(workspace) {
    gpu_.settle();  // a failed version's kernels may still use the same memory
    copier_.begin(memory());
  }
  ~GpuStaging() override {
    try {
      copier_.end(after(10));
    } catch (const std::exception&) {
      return;  // the copier keeps alive the memory that its copies use
    }
  }

  // Each trainer rank shares a snapshot of its own, so one slot may be spread over several.
  bool adopt(const Chunk& chunk, const std::shared_ptr<MappedSnapshot>& mapped) override {
    if (!adopts()) return false;
    received().record(chunk);
    const ElementRange slot_range = slot_range_of(chunk, *mapped->pages);
    const std::lock_guard lock(mutex_);
    adopted_.push_back(slot_range);
    mapped_snapshots_->insert(mapped->pages);
    return true;
  }

  std::byte* reserve(const Chunk& chunk) override {
    if (chunk.size > kLargestReservation)
      throw Error("a chunk is larger than any sender makes them");
    std::byte* destination = destination_of(chunk);
    return destinations()[chunk.slot].device.is_gpu() ? copier_.borrow() : destination;
  }

  void mark_written(const Chunk& chunk) override {
    const TensorView& view = destinations()[chunk.slot];
    if (view.device.is_gpu()) copier_.upload(view.data + chunk.offset, chunk.size);
  }

  bool copies_on_gpu() const override { return true; }

  gpu::SharedEvent copy(std::span<const Chunk> chunks, const std::shared_ptr<Memory>& from,
                        const gpu::Event* ready) override {
    cuda::Batches batches;
    for (const Chunk& chunk : chunks) {
      std::byte* destination = destination_of(chunk);
      batches.pack(destination, slot_range_of(chunk, *from).data, chunk.offset, chunk.size,
                   chunk.gaps);
    }
    return copier_.copy(batches, from, ready);
  }

  void settle(Deadline deadline) override { copier_.settle(deadline); }

 protected:
  void complete(Staged& staged) override {
    if (adopts()) {
      staged = {adopted_, mapped_snapshots_, nullptr,
                gpu_.sum(slots(), adopted_, mapped_snapshots_)};
      return;
    }
    if (!base().empty()) {
      GpuEdits deltas(slots(), edits().take(), gpu_, copier_, workspace_);
      deltas.rebuild(base(), destinations(), staged.keep);
    }
    gpu_.write(destinations(), followers(), staged.keep);
    staged.sums = gpu_.sum(destinations(), staged.keep);
  }

 private:
  // Checks the alignment, because a misaligned access would abort all of the engine's GPU work.
  ElementRange slot_range_of(const Chunk& chunk, const Memory& from) const {
    const TensorInfo& slot = slots()[chunk.slot];
    const int64_t size = size_of(slot.dtype);
    if (chunk.at % size != 0) throw Error(cat("a chunk of ", slot.name(), " is misaligned"));
    return {chunk.slot, chunk.offset / size, chunk.size / size, from.data() + chunk.at};
  }

  using SnapshotSet = std::set<std::shared_ptr<Memory>>;
  GpuOps& gpu_;
  H2DCopier& copier_;
  GpuEdits::Workspace& workspace_;
  std::mutex mutex_;
  std::vector<ElementRange> adopted_;
  std::shared_ptr<SnapshotSet> mapped_snapshots_ = std::make_shared<SnapshotSet>();
};

}  // namespace

std::unique_ptr<Staging> stage_with_gpu(const Manifest& slots, std::vector<size_t> leaders,
                                        Staging::Targets to, GpuOps& gpu_ops, H2DCopier& copier,
                                        GpuEdits::Workspace& workspace) {
  return std::make_unique<GpuStaging>(slots, std::move(leaders), std::move(to), gpu_ops, copier,
                                      workspace);
}

}  // namespace weightsync::server_side
