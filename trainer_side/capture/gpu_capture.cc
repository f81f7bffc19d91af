#include "trainer_side/capture/gpu_capture.h"

#include "sync/gpu/strided_copy.h"
#include "trainer_side/capture/passes.h"
#include "trainer_side/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

constexpr int64_t kScratchBytes = (Kernels::kLargestScratch + Kernels::kScratchSlack) * 4;
constexpr int64_t kUncut = int64_t{1} << 60;

std::byte* data_of(const std::shared_ptr<Memory>& memory) {
  return memory ? memory->data() : nullptr;
}

// Captures into the snapshot share their launches. Every other step waits for all before it.
class GpuKernels final : public Kernels {
 public:
  /// Each of the order's tensors has two tallies. Of the second, only the peak counts.
  GpuKernels(gpu::Stream& stream, std::byte* scratch, Tally* tallies, size_t first,
             GpuComparer* comparer)
      : stream_(stream), scratch_(scratch), tallies_(tallies), first_(first), comparer_(comparer) {}

  void aim(size_t target) override { tally_ = tallies_ + 2 * (target - first_); }
  void capture(const Run& run, const LowRank* update) override {
    if (run.is_scratch) return alone([&] { batches_.capture(run, update, tally_ + 1); });
    comparer_ != nullptr ? comparer_->capture(run, update, tally_, batches_)
                         : batches_.capture(run, update, tally_);
  }
  void digest(const Run& run, int64_t index, Gaps gaps) override {
    alone([&] { batches_.digest(run, index, gaps, tally_); });
  }
  void prepare(const Run& run, const LowRank* update) override {
    alone([&] { batches_.capture(run, update, nullptr); });
  }
  void pack(const TensorView& from, int64_t first, int64_t count, std::byte* to) override {
    alone([&] { stream_.launch(gpu::strided_copy(from, first, count, to, true)); });
  }
  void spread(std::byte* from, const TensorView& to) override {
    alone([&] {
      if (to.is_contiguous()) return batches_.move(to.data, from, to.count() * size_of(to.dtype));
      stream_.launch(gpu::strided_copy(to, 0, to.count(), from, false));
    });
  }
  void run(const Step& step) override {
    alone([&] { stream_.launch(step); });
  }
  std::byte* scratch(Scratch which) override { return scratch_ + which * kScratchBytes; }
  int64_t scratch_count() const override { return kLargestScratch; }

  void flush() {
    comparer_ != nullptr ? comparer_->flush(batches_) : stream_.launch(std::exchange(batches_, {}));
  }

 private:
  void alone(const std::function<void()>& queue) {
    flush();
    queue();
    flush();
  }

  gpu::Stream& stream_;
  std::byte* scratch_;
  Tally* tallies_;
  size_t first_;
  GpuComparer* comparer_;
  Tally* tally_ = nullptr;
  cuda::Batches batches_;
};

void note(GpuCapturer::Queued& queued, const std::exception_ptr& failure) {
  if (!queued.failure) queued.failure = failure;
}

}  // namespace

std::vector<Tally> GpuCapturer::Queued::tallies() const {
  std::vector<Tally> joined;
  for (size_t i = 0; i < pairs.size(); i += 2)
    joined.emplace_back(pairs[i]) += Tally{.peak = pairs[i + 1].peak};
  return joined;
}

Capturer::Result GpuCapturer::Queued::result(size_t count, gpu::Stream& stream,
                                             Deadline deadline) const {
  Capturer::Result result{std::vector<Tally>(count)};
  attempt(result.failure, [&] {
    stream.drain(deadline);
    std::ranges::copy(tallies(), result.tallies.begin());
  });
  if (failure) result.failure = failure;
  return result;
}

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
  factors_ = reduced_ = scratch_ = nullptr;
  exchange_.release();
}

void GpuCapturer::prepare(const Window& window, gpu::Stream& stream, Queued& queued) {
  reserve(factors_, window.bytes(), stream);
  reserve(reduced_, window.reduced_bytes(), stream);
  reserve(scratch_, window.needs_scratch() ? Kernels::kScratches * kScratchBytes : 0, stream);
  cuda::Batches own;
  const Exchange::Parts parts = window.parts(
      data_of(factors_), [&](const TensorView& view, int64_t first, std::span<std::byte> place) {
        own.move(place.data(), view.data + first * size_of(view.dtype), std::ssize(place));
      });
  attempt(queued.failure, [&] {
    stream.launch(own);
    if (window.reduced_bytes() > 0) stream.zero(reduced_->data(), window.reduced_bytes());
  });
  note(queued, exchange_.complete(parts, stream));
}

void GpuCapturer::queue(const Workspace& space, Tally* tallies, GpuComparer* comparer,
                        gpu::Stream& stream, Queued& queued) {
  const Window& window = space.window;
  const Order& order = window.order();
  GpuKernels kernels(stream, data_of(scratch_), tallies, order.begin.target, comparer);
  const auto end_bucket = [&](size_t next) {
    kernels.flush();
    queued.buckets.emplace_back(next, stream.mark());
  };
  const auto run = [&](Pass pass) {
    int64_t filled = 0;
    for (const Window::Job& job : window.jobs()) {
      // Scales come last, so a window that has some is one bucket.
      if (pass == Pass::kCapture && filled >= bucket_bytes_ && window.peaks() == 0) {
        end_bucket(job.index);
        filled = 0;
      }
      Placer placer(space, job, kernels);
      for (const Patch& patch : patches_for(pass, window, job, kUncut)) {
        placer.run(pass, patch);
        filled += patch.piece.count() * size_of(order.form->manifest[patch.piece.tensor].dtype);
      }
    }
    kernels.flush();
  };
  run_passes(
      space,
      {run, [&](const auto& step) { step(kernels); },
       [&](const Exchange::Parts& parts) { note(queued, exchange_.complete(parts, stream)); }},
      queued.failure);
  attempt(queued.failure, [&] { end_bucket(window.end().source); });
}

GpuCapturer::Queued GpuCapturer::capture(const Model& model, const Deal& deal, const Order& order,
                                         const std::byte* origin, gpu::Stream& stream,
                                         gpu::Tallies& tallies, GpuComparer* comparer) {
  Queued queued;
  Tally* on_card = nullptr;
  attempt(queued.failure, [&] { on_card = tallies.clear(stream, 2 * order.targets()); });
  for (Form::Break done = order.begin; done.source < order.end.source;) {
    const Window window(model, deal, group_, order, done, window_bytes_);
    prepare(window, stream, queued);
    queue({window, std::bit_cast<intptr_t>(origin), data_of(factors_), data_of(reduced_)}, on_card,
          comparer, stream, queued);
    done = window.end();
  }
  attempt(queued.failure, [&] {
    queued.pairs = tallies.fetch(stream);
    stream.mark();  // now, ahead of the trainer's next work
  });
  return queued;
}

}  // namespace weightsync::trainer_side
