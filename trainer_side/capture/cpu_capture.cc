#include "trainer_side/capture/cpu_capture.h"

#include <cstring>
#include <mutex>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "sync/base/mapping.h"
#include "trainer_side/capture/passes.h"

namespace weightsync::trainer_side {
namespace {

constexpr int64_t kTaskElements = 1 << 20;
constexpr int64_t kScratchElements = 64 << 10;  // small enough to stay in cache

class CpuKernels final : public Kernels {
 public:
  CpuKernels(int64_t scratch_count, DeltaEncoder* encoder)
      : count_(scratch_count), encoder_(encoder) {}

  void select_target(size_t target) override { stat_ = &stats[target]; }
  void capture(const Run& run, const LowRank* update) override {
    const TensorStats found =
        encoder_ != nullptr ? encoder_->capture(run, update) : cpu::capture(run, update);
    *stat_ += run.is_scratch ? TensorStats{.peak = found.peak} : found;
  }
  void digest(const Run& run, int64_t index, Gaps gaps) override {
    gaps.for_each_run(0, run.count, [&](int64_t done, int64_t at, int64_t count) {
      stat_->sum += cpu::digest(run.in + done * size_of(run.from), run.from, index + at, count);
    });
  }
  void prepare(const Run& run, const LowRank* update) override { cpu::capture(run, update); }
  void pack(const TensorView& from, int64_t first, int64_t count, std::byte* to) override {
    from.read(first, count, to);
  }
  void spread(std::byte* from, const TensorView& to) override { to.write(0, to.count(), from); }
  void run(const Step& step) override {
    std::visit([](const auto& work) { cpu::run(work); }, step);
  }
  std::byte* scratch(Scratch which) override {
    const int64_t each = align_up((count_ + kScratchSlack) * 4);
    if (!scratch_)
      scratch_.reset(static_cast<std::byte*>(std::aligned_alloc(kAlignment, kScratches * each)));
    if (!scratch_) throw std::bad_alloc();
    return scratch_.get() + which * each;
  }
  int64_t scratch_count() const override { return count_; }

  std::map<size_t, TensorStats> stats;

 private:
  int64_t count_;
  DeltaEncoder* encoder_;
  TensorStats* stat_ = nullptr;
  std::unique_ptr<std::byte, decltype(&std::free)> scratch_{nullptr, std::free};
};

// Returns the scratch size in elements. It holds a row of FP8 blocks, which is then merged only
// once.
int64_t scratch_for(const LoraBatch& batch, const LoraBatch::Job& job) {
  int64_t count = kScratchElements;
  for (const VersionSchema::Use& use : batch.plan().schema->uses[job.index]) {
    const Blocks& blocks = batch.plan().schema->blocks[use.target];
    const int64_t band = blocks.height * blocks.columns;
    if (band <= Kernels::kLargestScratch) count = std::max(count, band);
  }
  return count;
}

// The stats of a plan's tensors. Any thread may add to them.
class Totals {
 public:
  Totals(std::span<TensorStats> stats, size_t first, DeltaEncoder* encoder)
      : stats_(stats), first_(first), encoder_(encoder) {}

  void with_kernels(int64_t scratch_count, const std::function<void(Kernels&)>& step) {
    CpuKernels kernels(scratch_count, encoder_);
    step(kernels);
    const std::lock_guard lock(mutex_);
    for (const auto& [target, stat] : kernels.stats) stats_[target - first_] += stat;
  }

 private:
  std::span<TensorStats> stats_;
  size_t first_;
  DeltaEncoder* encoder_;
  std::mutex mutex_;
};

void run(Pass pass, const Workspace& space, Totals& totals) {
  struct Task {
    const LoraBatch::Job* job;
    int64_t scratch;
    CopyRegion region;
  };
  std::vector<Task> tasks;
  for (const LoraBatch::Job& job : space.batch.jobs()) {
    const int64_t scratch = scratch_for(space.batch, job);
    for (const CopyRegion& region :
         regions_for(pass, space.batch, job, std::max(kTaskElements, scratch)))
      tasks.push_back({&job, scratch, region});
  }
  cpu::parallel_for(cpu::thread_share(space.batch.ranks()), std::ssize(tasks), [&](int64_t i) {
    totals.with_kernels(tasks[i].scratch, [&](Kernels& kernels) {
      RegionWriter(space, *tasks[i].job, kernels).run(pass, tasks[i].region);
    });
  });
}

void put_factor(const TensorView& own, int64_t first, std::span<std::byte> place) {
  own.read(first, std::ssize(place) / size_of(own.dtype), place.data());
}

}  // namespace

// Ranks on one host write their shards of the factors into shared memory. Other ranks all-gather
// them.
void CpuCapturer::gather_factors(const LoraBatch& batch) {
  if (batch.bytes() > factors_->size()) {
    std::shared_ptr<Mapping> memory = group_.common_memory(batch.bytes());
    const bool is_common = memory != nullptr;
    if (!is_common) group_.run_on_all([&] { memory = Mapping::anonymous(batch.bytes()); });
    factors_ = std::move(memory);
    factors_are_common_ = is_common;
  }
  if (!factors_are_common_) return exchange_.complete(batch.parts(factors_->data(), put_factor));
  group_.barrier();  // waits until no rank still reads the previous batch
  batch.parts(factors_->data(), put_factor);
  group_.barrier();
}

void CpuCapturer::clear_reduced(int64_t bytes) {
  if (bytes > reduced_->size()) {
    std::shared_ptr<Mapping> larger;
    group_.run_on_all([&] { larger = Mapping::anonymous(bytes); });
    reduced_ = std::move(larger);
  }
  if (bytes > 0) std::memset(reduced_->data(), 0, bytes);
}

void CpuCapturer::release() {
  factors_ = reduced_ = Mapping::anonymous(0);
  factors_are_common_ = false;
  exchange_.release();
}

CpuCapturer::Result CpuCapturer::capture(const Model& model, const ShardAssignment& assignment,
                                         const CapturePlan& plan, const std::byte* origin,
                                         DeltaEncoder* encoder) {
  Result result{std::vector<TensorStats>(plan.targets()), nullptr};
  Totals totals(result.stats, plan.begin.target, encoder);
  for (VersionSchema::Boundary done = plan.begin; done.source < plan.end.source;) {
    const LoraBatch batch(model, assignment, group_, plan, done, batch_bytes_);
    gather_factors(batch);
    clear_reduced(batch.reduced_bytes());
    const Workspace space{batch, std::bit_cast<intptr_t>(origin), factors_->data(),
                          reduced_->data()};
    run_passes(space,
               {[&](Pass pass) { run(pass, space, totals); },
                [&](const auto& step) { totals.with_kernels(kScratchElements, step); },
                [&](const ChunkedGather::Parts& parts) { exchange_.complete(parts); }},
               result.failure);
    done = batch.end();
  }
  return result;
}

}  // namespace weightsync::trainer_side
