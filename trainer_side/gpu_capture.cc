#include "trainer_side/gpu_capture.h"

#include "trainer_side/attempt.h"
#include "trainer_side/merger.h"

namespace weightsync::trainer_side {
namespace {

constexpr int64_t kScratchElements = 4 << 20;
constexpr int64_t kScratchBytes = (kScratchElements + Kernels::kScratchSlack) * sizeof(float);

std::byte* data_of(const std::shared_ptr<Memory>& memory) {
  return memory ? memory->data() : nullptr;
}

// Captures share their launches. Every other step waits for all before it.
class GpuKernels final : public Kernels {
 public:
  GpuKernels(gpu::Stream& stream, std::byte* scratch) : stream_(stream), scratch_(scratch) {}

  void capture(const Run& run, const LowRank* update) override {
    batches_.capture(run, update, tally);
  }
  void prepare(const Run& run, const LowRank* update) override {
    flush();
    batches_.capture(run, update, nullptr);
    flush();
  }
  void run(const NormWork& work) override {
    flush();
    stream_.launch(work);
  }
  float* scratch(int which) override {
    return reinterpret_cast<float*>(scratch_ + which * kScratchBytes);
  }
  int64_t scratch_count() const override { return kScratchElements; }

  void flush() { stream_.launch(std::exchange(batches_, {})); }

  Tally* tally = nullptr;

 private:
  gpu::Stream& stream_;
  std::byte* scratch_;
  cuda::Batches batches_;
};

Run run_of(const Window::Job& job) {
  const TensorView& view = job.tensor->view;
  return {view.data,        view.dtype,      job.target.out,
          job.target.dtype, job.piece.first, job.piece.count};
}

void note(GpuCapturer::Queued& queued, const std::exception_ptr& failure) {
  if (!queued.failure) queued.failure = failure;
}

}  // namespace

void GpuCapturer::reserve(std::shared_ptr<Memory>& memory, int64_t bytes, gpu::Stream& stream) {
  if (bytes == 0) return;
  if (!memory || bytes > memory->size()) {
    std::shared_ptr<Memory> larger;
    group_.agree([&] { larger = gpu::allocate(stream.device(), bytes); });
    memory = std::move(larger);
  }
  stream.hold(memory);
}

void GpuCapturer::release() {
  factors_ = norms_ = scratch_ = nullptr;
  exchange_.release();
}

void GpuCapturer::measure(const Window& window, const Norms& norms, gpu::Stream& stream,
                          Queued& queued) {
  GpuKernels kernels(stream, data_of(scratch_));
  const auto merger = [&](const Window::Job& job) {
    return Merger(window, job, data_of(factors_), norms, kernels);
  };
  attempt(queued.failure, [&] {
    stream.zero(norms_->data(), window.norm_bytes());
    for (const Window::Job& job : window.jobs()) merger(job).measure(run_of(job));
  });
  const Norms::Sharing sharing = norms.sharing();
  note(queued, exchange_.complete(sharing.parts, stream));
  attempt(queued.failure, [&] {
    for (const NormWork& addition : sharing.additions) kernels.run(addition);
    for (const Window::Job& job : window.jobs()) merger(job).set_gains();
  });
}

void GpuCapturer::queue(const Window& window, const Norms& norms, Tally* tallies,
                        gpu::Stream& stream, Queued& queued) const {
  GpuKernels kernels(stream, data_of(scratch_));
  int64_t filled = 0;
  for (const Window::Job& job : window.jobs()) {
    const auto& [tensor, out, dtype] = job.target;
    kernels.tally = tallies++;
    Merger(window, job, data_of(factors_), norms, kernels).capture(run_of(job));
    const int64_t size = job.piece.count * size_of(dtype);
    filled += size;
    if (filled < bucket_bytes_ && &job != &window.jobs().back()) continue;
    kernels.flush();
    queued.buckets.emplace_back(out + size, stream.mark());
    filled = 0;
  }
}

GpuCapturer::Queued GpuCapturer::capture(const Model& model, const Deal& deal,
                                         std::span<const Target> targets, gpu::Stream& stream,
                                         gpu::Tallies& tallies) {
  Queued queued;
  Tally* on_card = nullptr;
  attempt(queued.failure, [&] { on_card = tallies.clear(stream, targets.size()); });
  for (size_t done = 0; done < targets.size();) {
    const Window window(model, deal, group_, targets.subspan(done), window_bytes_);
    const bool needs_scratch =
        std::ranges::any_of(window.jobs(), &ModelTensor::needs_scratch, &Window::Job::tensor);
    reserve(factors_, window.bytes(), stream);
    reserve(norms_, window.norm_bytes(), stream);
    reserve(scratch_, needs_scratch ? 2 * kScratchBytes : 0, stream);
    cuda::Batches own;
    const Exchange::Parts parts =
        window.parts(data_of(factors_), [&](const TensorView& view, std::span<std::byte> place) {
          own.move(place.data(), view.data, std::ssize(place));
        });
    attempt(queued.failure, [&] { stream.launch(own); });
    note(queued, exchange_.complete(parts, stream));
    const Norms norms(window, data_of(norms_));
    if (window.norm_bytes() > 0) measure(window, norms, stream, queued);
    attempt(queued.failure, [&] { queue(window, norms, on_card + done, stream, queued); });
    done += window.jobs().size();
  }
  attempt(queued.failure, [&] {
    queued.tallies = tallies.fetch(stream);
    stream.mark();  // now, ahead of the trainer's next work
  });
  return queued;
}

}  // namespace weightsync::trainer_side
