#include "trainer_side/gpu_capture.h"

namespace weightsync::trainer_side {

void GpuCapturer::reserve(int64_t bytes, gpu::Stream& stream) {
  if (bytes == 0) return;
  if (!factors_ || bytes > factors_->size()) {
    std::shared_ptr<Memory> larger;
    group_.agree([&] { larger = gpu::allocate(stream.device(), bytes); });
    factors_ = larger;
  }
  stream.hold(factors_);
}

void GpuCapturer::release() {
  factors_.reset();
  exchange_.release();
}

void GpuCapturer::queue(const Window& window, Tally* tallies, gpu::Stream& stream,
                        Queued& queued) const {
  const std::byte* factors = factors_ ? factors_->data() : nullptr;
  cuda::Batches batches;
  int64_t filled = 0;
  for (const Window::Job& job : window.jobs()) {
    const TensorView& view = job.tensor->view;
    const auto& [tensor, out, dtype] = job.target;
    Window::Copies unused;
    const std::optional<LowRank> update = window.update_of(job, factors, unused);
    batches.capture({view.data, view.dtype, out, dtype, job.piece.first, job.piece.count},
                    update ? &*update : nullptr, tallies++);
    const int64_t size = job.piece.count * size_of(dtype);
    filled += size;
    if (filled < bucket_bytes_ && &job != &window.jobs().back()) continue;
    stream.launch(std::exchange(batches, {}));
    queued.buckets.emplace_back(out + size, stream.mark());
    filled = 0;
  }
}

GpuCapturer::Queued GpuCapturer::capture(const Model& model, const Deal& deal,
                                         std::span<const Target> targets, gpu::Stream& stream,
                                         gpu::Tallies& tallies) {
  Queued queued;
  // After a failure the other ranks still expect this one in their collectives.
  const auto attempt = [&](const std::function<void()>& step) {
    try {
      if (!queued.failure) step();
    } catch (const std::exception&) {
      queued.failure = std::current_exception();
    }
  };
  Tally* on_card = nullptr;
  attempt([&] { on_card = tallies.clear(stream, targets.size()); });
  for (size_t done = 0; done < targets.size();) {
    const Window window(model, deal, group_, targets.subspan(done), window_bytes_);
    reserve(window.bytes(), stream);
    cuda::Batches own;
    const Exchange::Parts parts =
        window.parts(factors_ ? factors_->data() : nullptr,
                     [&](const TensorView& view, std::span<std::byte> place) {
                       own.move(place.data(), view.data, std::ssize(place));
                     });
    attempt([&] { stream.launch(own); });
    if (const auto failure = exchange_.complete(parts, stream); failure && !queued.failure)
      queued.failure = failure;
    attempt([&] { queue(window, on_card + done, stream, queued); });
    done += window.jobs().size();
  }
  attempt([&] {
    queued.tallies = tallies.fetch(stream);
    stream.mark();  // now, ahead of the trainer's next work
  });
  return queued;
}

}  // namespace weightsync::trainer_side
