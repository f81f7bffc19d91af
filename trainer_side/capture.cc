#include "trainer_side/capture.h"

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "sync/mapping.h"

namespace weightsync::trainer_side {
namespace {

constexpr int64_t kTaskElements = 1 << 20;
constexpr int64_t kStridedElements = 64 << 10;  // copied aside at a time, to stay in cache

Tally run_task(const Window& window, const Window::Job& job, const Range& range,
               const std::byte* factors) {
  Window::Copies copies;
  const std::optional<LowRank> update = window.update_of(job, factors, copies);
  const TensorView& view = job.tensor->view;
  const bool contiguous = view.is_contiguous();
  const int64_t step = contiguous ? range.count : std::min(range.count, kStridedElements);
  std::vector<std::byte> aside(contiguous ? 0 : step * size_of(view.dtype));
  Tally tally;
  for (int64_t at = range.first; at < range.end(); at += step) {
    const int64_t skipped = at - job.piece.first;
    const int64_t count = std::min(step, range.end() - at);
    if (!contiguous) view.read(skipped, count, aside.data());
    tally += cpu::capture(
        {contiguous ? view.data + skipped * size_of(view.dtype) : aside.data(), view.dtype,
         job.target.out + skipped * size_of(job.target.dtype), job.target.dtype, at, count},
        update ? &*update : nullptr);
  }
  return tally;
}

void run(const Window& window, const std::byte* factors, std::span<Tally> tallies, int ranks) {
  const std::vector<Window::Job>& jobs = window.jobs();
  std::vector<std::pair<size_t, Range>> tasks;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Range& piece = jobs[i].piece;
    for (int64_t at = piece.first; at < piece.end(); at += tasks.back().second.count)
      tasks.emplace_back(i,
                         Range{at, std::min(kTaskElements - at % kTaskElements, piece.end() - at)});
  }
  std::vector<Tally> found(tasks.size());
  cpu::parallel_for(cpu::thread_share(ranks), std::ssize(tasks), [&](int64_t i) {
    found[i] = run_task(window, jobs[tasks[i].first], tasks[i].second, factors);
  });
  for (size_t i = 0; i < tasks.size(); ++i) tallies[tasks[i].first] += found[i];
}

void put_factor(const TensorView& own, std::span<std::byte> place) {
  own.read(0, own.count(), place.data());
}

}  // namespace

void Capturer::reserve(int64_t bytes) {
  if (bytes <= factors_->size()) return;
  std::shared_ptr<Mapping> memory = group_.common_memory(bytes);
  const bool is_common = memory != nullptr;
  if (!is_common) group_.agree([&] { memory = Mapping::anonymous(bytes); });
  factors_ = memory;
  factors_are_common_ = is_common;
}

Capturer::Result Capturer::capture(const Model& model, const Deal& deal,
                                   std::span<const Target> targets) {
  Result result{std::vector<Tally>(targets.size()), nullptr};
  for (size_t done = 0; done < targets.size();) {
    const Window window(model, deal, group_, targets.subspan(done), window_bytes_);
    reserve(window.bytes());
    if (factors_are_common_) {
      group_.barrier();  // no rank still reads the window before
      window.parts(factors_->data(), put_factor);
      group_.barrier();
    } else {
      exchange_.complete(window.parts(factors_->data(), put_factor));
    }
    try {
      run(window, factors_->data(), std::span(result.tallies).subspan(done), group_.size());
    } catch (const std::exception&) {
      result.failure = std::current_exception();  // the other ranks still expect our factors
    }
    done += window.jobs().size();
  }
  return result;
}

}  // namespace weightsync::trainer_side
