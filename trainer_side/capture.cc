#include "trainer_side/capture.h"

#include <cstring>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "sync/mapping.h"
#include "trainer_side/attempt.h"
#include "trainer_side/merger.h"

namespace weightsync::trainer_side {
namespace {

constexpr int64_t kTaskElements = 1 << 20;
constexpr int64_t kStridedElements = 64 << 10;  // copied aside at a time, to stay in cache

// For one task.
class CpuKernels final : public Kernels {
 public:
  void capture(const Run& run, const LowRank* update) override {
    tally += cpu::capture(run, update);
  }
  void prepare(const Run& run, const LowRank* update) override { cpu::capture(run, update); }
  void run(const NormWork& work) override { cpu::run(work); }
  float* scratch(int which) override {
    constexpr int64_t kEach = kScratchElements + kScratchSlack;
    if (!scratch_)
      scratch_ = std::make_unique_for_overwrite<std::array<float, 2 * kEach + kScratchSlack>>();
    return std::bit_cast<float*>(align_up(reinterpret_cast<intptr_t>(scratch_->data()))) +
           which * kEach;
  }
  int64_t scratch_count() const override { return kScratchElements; }

  Tally tally;

 private:
  static constexpr int64_t kScratchElements = 64 << 10;
  std::unique_ptr<std::array<float, 2 * (kScratchElements + kScratchSlack) + kScratchSlack>>
      scratch_;
};

struct Pass {
  const Window& window;
  const std::byte* factors;
  const Norms& norms;
  void (Merger::*step)(const Run&);
};

Tally run_task(const Pass& pass, const Window::Job& job, const Range& range) {
  CpuKernels kernels;
  Merger merger(pass.window, job, pass.factors, pass.norms, kernels);
  const TensorView& view = job.tensor->view;
  const bool contiguous = view.is_contiguous();
  const int64_t step = contiguous ? range.count : std::min(range.count, kStridedElements);
  std::vector<std::byte> aside(contiguous ? 0 : step * size_of(view.dtype));
  for (int64_t at = range.first; at < range.end(); at += step) {
    const int64_t skipped = at - job.piece.first;
    const int64_t count = std::min(step, range.end() - at);
    if (!contiguous) view.read(skipped, count, aside.data());
    (merger.*pass.step)({contiguous ? view.data + skipped * size_of(view.dtype) : aside.data(),
                         view.dtype, job.target.out + skipped * size_of(job.target.dtype),
                         job.target.dtype, at, count});
  }
  return kernels.tally;
}

void run(const Pass& pass, std::span<Tally> tallies) {
  const std::vector<Window::Job>& jobs = pass.window.jobs();
  std::vector<std::pair<size_t, Range>> tasks;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Range& piece = jobs[i].piece;
    for (int64_t at = piece.first; at < piece.end(); at += tasks.back().second.count)
      tasks.emplace_back(i,
                         Range{at, std::min(kTaskElements - at % kTaskElements, piece.end() - at)});
  }
  std::vector<Tally> found(tasks.size());
  cpu::parallel_for(cpu::thread_share(pass.window.ranks()), std::ssize(tasks), [&](int64_t i) {
    found[i] = run_task(pass, jobs[tasks[i].first], tasks[i].second);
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
  factors_ = std::move(memory);
  factors_are_common_ = is_common;
}

void Capturer::capture(const Window& window, std::span<Tally> tallies,
                       std::exception_ptr& failure) {
  if (window.norm_bytes() > norms_->size()) {
    std::shared_ptr<Mapping> larger;
    group_.agree([&] { larger = Mapping::anonymous(window.norm_bytes()); });
    norms_ = std::move(larger);
  }
  const Norms norms(window, norms_->data());
  if (window.norm_bytes() > 0) {
    std::memset(norms_->data(), 0, window.norm_bytes());
    attempt(failure, [&] { run({window, factors_->data(), norms, &Merger::measure}, tallies); });
    const Norms::Sharing sharing = norms.sharing();
    exchange_.complete(sharing.parts);
    attempt(failure, [&] {
      CpuKernels kernels;
      for (const NormWork& addition : sharing.additions) kernels.run(addition);
      for (const Window::Job& job : window.jobs())
        Merger(window, job, factors_->data(), norms, kernels).set_gains();
    });
  }
  attempt(failure, [&] { run({window, factors_->data(), norms, &Merger::capture}, tallies); });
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
    capture(window, std::span(result.tallies).subspan(done), result.failure);
    done += window.jobs().size();
  }
  return result;
}

}  // namespace weightsync::trainer_side
