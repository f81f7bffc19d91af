#include "trainer_side/capture/cpu_capture.h"

#include <cstring>
#include <mutex>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "sync/base/mapping.h"
#include "trainer_side/capture/passes.h"

namespace weightsync::trainer_side {
namespace {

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

  void capture(std::span<const DirectCast> runs, intptr_t origin) {
    std::vector<TensorStats> found(runs.size());
    for (size_t i = 0; i < runs.size(); ++i) {
      const Run run = runs[i].run(origin);
      found[i] = encoder_ != nullptr ? encoder_->capture(run, nullptr) : cpu::capture(run, nullptr);
    }
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < runs.size(); ++i) stats_[runs[i].target() - first_] += found[i];
  }

 private:
  std::span<TensorStats> stats_;
  size_t first_;
  DeltaEncoder* encoder_;
  std::mutex mutex_;
};

// Raises a watermark as the tasks of a capture pass end, in whichever order they do.
class TaskProgress {
 public:
  TaskProgress(const CapturePlan& plan, std::span<const CaptureTask> tasks, Watermark* written)
      : plan_(plan), tasks_(tasks), written_(written), is_done_(tasks.size()) {}

  void note_done(size_t task) {
    if (written_ == nullptr) return;
    const std::lock_guard lock(mutex_);
    is_done_[task] = true;
    while (next_ < tasks_.size() && is_done_[next_]) ++next_;
    if (next_ < tasks_.size()) written_->raise_to(plan_.written_before(tasks_[next_].first_tensor));
  }

 private:
  const CapturePlan& plan_;
  std::span<const CaptureTask> tasks_;
  Watermark* written_;
  std::mutex mutex_;
  std::vector<bool> is_done_;
  size_t next_ = 0;  // the first task that has not ended
};

void run(Pass pass, const CpuTasks& tasks, const Workspace& space, int threads, Totals& totals,
         Watermark* written) {
  const auto write = [&](const RegionTask& task) {
    totals.with_kernels(task.scratch, [&](Kernels& kernels) {
      RegionWriter(space, *task.job, kernels).run(pass, task.region);
    });
  };
  if (pass != Pass::kCapture) {
    const std::vector<RegionTask>& regions = pass == Pass::kNorms ? tasks.norms : tasks.peaks;
    return cpu::parallel_for(threads, std::ssize(regions), [&](size_t i) { write(regions[i]); });
  }
  // FP8 scales are written only after this pass.
  TaskProgress progress(space.batch.plan(), tasks.capture,
                        space.batch.peaks() == 0 ? written : nullptr);
  cpu::parallel_for(threads, std::ssize(tasks.capture), [&](size_t i) {
    const auto& work = tasks.capture[i].work;
    if (const auto* casts = std::get_if<std::vector<DirectCast>>(&work)) {
      totals.capture(*casts, space.origin);
    } else {
      write(std::get<RegionTask>(work));
    }
    progress.note_done(i);
  });
}

void put_factor(const TensorView& own, int64_t first, std::span<std::byte> place) {
  own.read(first, std::ssize(place) / size_of(own.dtype), place.data());
}

}  // namespace

// Ranks on one host write their shards of the factors into shared memory. Other ranks all-gather
// them.
void CpuCapturer::gather_factors(const LoraBatch& batch) {
  if (batch.bytes() == 0) return;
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

CompiledCapture CpuCapturer::compile(const Model& model, const ShardAssignment& assignment,
                                     const CapturePlan& plan) const {
  CompiledCapture compiled{plan, batches_of(model, assignment, group_, plan, batch_bytes_)};
  for (const LoraBatch& batch : compiled.batches) compiled.cpu_tasks.emplace_back(batch);
  return compiled;
}

CpuCapturer::Result CpuCapturer::capture(const CompiledCapture& compiled, const std::byte* origin,
                                         DeltaEncoder* encoder, Watermark* written) {
  const int threads = group_.thread_share();
  Result result{std::vector<TensorStats>(compiled.plan.targets()), nullptr};
  Totals totals(result.stats, compiled.plan.begin.target, encoder);
  for (size_t i = 0; i < compiled.batches.size(); ++i) {
    const LoraBatch& batch = compiled.batches[i];
    gather_factors(batch);
    clear_reduced(batch.reduced_bytes());
    const Workspace space{batch, std::bit_cast<intptr_t>(origin), factors_->data(),
                          reduced_->data()};
    run_passes(
        space,
        {[&](Pass pass) { run(pass, compiled.cpu_tasks[i], space, threads, totals, written); },
         [&](const auto& step) { totals.with_kernels(kScratchElements, step); },
         [&](const ChunkedGather::Parts& parts) { exchange_.complete(parts); },
         [&](std::span<int32_t> values) { group_.max(values); }},
        result.failure);
    if (written != nullptr && !result.failure)
      written->raise_to(compiled.plan.written_before(batch.end().source));
  }
  return result;
}

}  // namespace weightsync::trainer_side
