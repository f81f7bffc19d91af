#include "trainer_side/capture/gpu_capture.h"

#include "sync/collective/deferred_error.h"
#include "sync/gpu/strided_copy.h"
#include "trainer_side/capture/passes.h"

namespace weightsync::trainer_side {
namespace {

constexpr int64_t kScratchBytes = (Kernels::kLargestScratch + Kernels::kScratchSlack) * 4;
constexpr int64_t kNoLimit = int64_t{1} << 60;  // a size limit that no region reaches

std::byte* data_of(const std::shared_ptr<Memory>& memory) {
  return memory ? memory->data() : nullptr;
}

// Captures into the snapshot are batched into shared launches. Every other step is launched alone,
// after all earlier work.
class GpuKernels final : public Kernels {
 public:
  /// `stats` has two entries for each of the plan's output tensors. The second entry is for runs
  /// into scratch memory, and only its peak counts.
  GpuKernels(gpu::Stream& stream, std::byte* scratch, TensorStats* stats, size_t first,
             GpuDeltaEncoder* encoder)
      : stream_(stream), scratch_(scratch), stats_(stats), first_(first), encoder_(encoder) {}

  void select_target(size_t target) override { stat_ = stats_ + 2 * (target - first_); }
  void capture(const Run& run, const LowRank* update) override {
    if (run.is_scratch) return launch_alone([&] { batches_.capture(run, update, stat_ + 1); });
    encoder_ != nullptr ? encoder_->capture(run, update, stat_, batches_)
                        : batches_.capture(run, update, stat_);
  }
  void digest(const Run& run, int64_t index, Gaps gaps) override {
    launch_alone([&] { batches_.digest(run, index, gaps, stat_); });
  }
  void prepare(const Run& run, const LowRank* update) override {
    launch_alone([&] { batches_.capture(run, update, nullptr); });
  }
  void pack(const TensorView& from, int64_t first, int64_t count, std::byte* to) override {
    launch_alone([&] { stream_.launch(gpu::strided_copy(from, first, count, to, true)); });
  }
  void spread(std::byte* from, const TensorView& to) override {
    launch_alone([&] {
      if (to.is_contiguous()) return batches_.move(to.data, from, to.count() * size_of(to.dtype));
      stream_.launch(gpu::strided_copy(to, 0, to.count(), from, false));
    });
  }
  void run(const Step& step) override {
    launch_alone([&] { stream_.launch(step); });
  }
  std::byte* scratch(Scratch which) override { return scratch_ + which * kScratchBytes; }
  int64_t scratch_count() const override { return kLargestScratch; }

  void flush() {
    encoder_ != nullptr ? encoder_->flush(batches_) : stream_.launch(std::exchange(batches_, {}));
  }

 private:
  void launch_alone(const std::function<void()>& queue) {
    flush();
    queue();
    flush();
  }

  gpu::Stream& stream_;
  std::byte* scratch_;
  TensorStats* stats_;
  size_t first_;
  GpuDeltaEncoder* encoder_;
  TensorStats* stat_ = nullptr;
  cuda::Batches batches_;
};

// Returns the bytes that the job writes.
int64_t capture_plain(const Workspace& space, const LoraBatch::Job& job, Kernels& kernels) {
  int64_t bytes = 0;
  for (const CopyRegion& region : job.regions) {
    const Run run = DirectCast(space.batch, job, region).run(space.origin);
    if (run.count == 0) continue;
    kernels.select_target(region.output.tensor);
    kernels.capture(run, nullptr);
    bytes += run.count * size_of(run.to);
  }
  return bytes;
}

void note(GpuCapturer::Queued& queued, const std::exception_ptr& failure) {
  if (!queued.failure) queued.failure = failure;
}

}  // namespace

std::vector<TensorStats> GpuCapturer::Queued::stats() const {
  std::vector<TensorStats> joined;
  for (size_t i = 0; i < pairs.size(); i += 2)
    joined.emplace_back(pairs[i]) += TensorStats{.peak = pairs[i + 1].peak};
  return joined;
}

CpuCapturer::Result GpuCapturer::Queued::result(size_t count, gpu::Stream& stream,
                                                Deadline deadline) const {
  CpuCapturer::Result result{std::vector<TensorStats>(count)};
  attempt(result.failure, [&] {
    stream.drain(deadline);
    std::ranges::copy(stats(), result.stats.begin());
  });
  if (failure) result.failure = failure;
  return result;
}

void GpuCapturer::reserve(std::shared_ptr<Memory>& memory, int64_t bytes, gpu::Stream& stream) {
  if (bytes == 0) return;
  if (!memory || bytes > memory->size()) {
    std::shared_ptr<Memory> larger;
    group_.run_on_all([&] { larger = gpu::allocate(stream.device(), bytes); });
    memory = std::move(larger);
  }
  stream.hold(memory);
}

void GpuCapturer::release() {
  factors_ = reduced_ = scratch_ = nullptr;
  exchange_.release();
}

void GpuCapturer::prepare(const LoraBatch& batch, gpu::Stream& stream, Queued& queued) {
  reserve(factors_, batch.bytes(), stream);
  reserve(reduced_, batch.reduced_bytes(), stream);
  reserve(scratch_, batch.needs_scratch() ? Kernels::kScratches * kScratchBytes : 0, stream);
  cuda::Batches own;
  const ChunkedGather::Parts parts = batch.parts(
      data_of(factors_), [&](const TensorView& view, int64_t first, std::span<std::byte> place) {
        own.move(place.data(), view.data + first * size_of(view.dtype), std::ssize(place));
      });
  attempt(queued.failure, [&] {
    stream.launch(own);
    if (batch.reduced_bytes() > 0) stream.zero(reduced_->data(), batch.reduced_bytes());
  });
  note(queued, exchange_.complete(parts, stream));
}

void GpuCapturer::queue(const Workspace& space, TensorStats* stats, GpuDeltaEncoder* encoder,
                        gpu::Stream& stream, Queued& queued) {
  const LoraBatch& batch = space.batch;
  const CapturePlan& plan = batch.plan();
  GpuKernels kernels(stream, data_of(scratch_), stats, plan.begin.target, encoder);
  const auto end_bucket = [&](size_t next) {
    kernels.flush();
    queued.buckets.emplace_back(next, stream.mark());
  };
  const auto run = [&](Pass pass) {
    int64_t filled = 0;
    for (const LoraBatch::Job& job : batch.jobs()) {
      // FP8 scales are written last, so a batch that has scales is a single bucket.
      if (pass == Pass::kCapture && filled >= bucket_bytes_ && batch.peaks() == 0) {
        end_bucket(job.index);
        filled = 0;
      }
      if (job.is_plain) {
        if (pass == Pass::kCapture) filled += capture_plain(space, job, kernels);
        continue;
      }
      RegionWriter writer(space, job, kernels);
      for (const CopyRegion& region : regions_for(pass, batch, job, kNoLimit)) {
        writer.run(pass, region);
        filled +=
            region.output.count() * size_of(plan.schema->manifest[region.output.tensor].dtype);
      }
    }
    kernels.flush();
  };
  run_passes(
      space,
      {run, [&](const auto& step) { step(kernels); },
       [&](const ChunkedGather::Parts& parts) { note(queued, exchange_.complete(parts, stream)); },
       [&](std::span<int32_t> values) { note(queued, exchange_.max(values, stream)); }},
      queued.failure);
  attempt(queued.failure, [&] { end_bucket(batch.end().source); });
}

CompiledCapture GpuCapturer::compile(const Model& model, const ShardAssignment& assignment,
                                     const CapturePlan& plan) const {
  return {plan, batches_of(model, assignment, group_, plan, batch_bytes_)};
}

GpuCapturer::Queued GpuCapturer::capture(const CompiledCapture& compiled, const std::byte* origin,
                                         gpu::Stream& stream, gpu::StatsBuffer& stats,
                                         GpuDeltaEncoder* encoder) {
  Queued queued;
  TensorStats* on_gpu = nullptr;
  attempt(queued.failure, [&] { on_gpu = stats.clear(stream, 2 * compiled.plan.targets()); });
  for (const LoraBatch& batch : compiled.batches) {
    prepare(batch, stream, queued);
    queue({batch, std::bit_cast<intptr_t>(origin), data_of(factors_), data_of(reduced_)}, on_gpu,
          encoder, stream, queued);
  }
  attempt(queued.failure, [&] {
    queued.pairs = stats.fetch(stream);
    stream.mark();  // recorded now, before the trainer queues more work
  });
  return queued;
}

}  // namespace weightsync::trainer_side
