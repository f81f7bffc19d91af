#include "trainer_side/capture.h"

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "sync/mapping.h"

namespace weightsync {
namespace {

constexpr int64_t kTaskElements = 1 << 20;
constexpr int64_t kStridedElements = 64 << 10;  // copied aside at a time, to stay in cache
constexpr int64_t kLocal = -1;

// One target, with where its adapter's factors are gathered in the window, unless they are kLocal.
struct Job {
  const ModelTensor* tensor = nullptr;
  Target target;
  Range piece;
  int64_t a_at = kLocal;
  int64_t b_at = kLocal;
};

// The elements of a factor that merging `piece` of the weight reads.
Range needed(const Adapter& adapter, const Holding& factor, const Range& piece) {
  if (piece.count == 0) return {};
  if (adapter.transposed || &factor == &adapter.a) return {0, factor.info.count()};
  const int64_t rank = adapter.a.info.shape[0];
  const int64_t columns = adapter.a.info.shape[1];
  const int64_t row = piece.first / columns;
  return {row * rank, ((piece.end() + columns - 1) / columns - row) * rank};
}

// Most factors need no gathering: FSDP1 lays them next to their weight, and FSDP2 cuts b as it cuts
// the weight.
bool is_everywhere_needed(const Deal& deal, size_t tensor, const Adapter& adapter,
                          const Holding& factor, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    if (!deal.held(factor, rank).contains(needed(adapter, factor, deal.piece(tensor, rank))))
      return false;
  }
  return true;
}

// `first` is the element of the factor that `data` points at.
Matrix row_major(const Holding& factor, const std::byte* data, int64_t first) {
  const auto origin = reinterpret_cast<uintptr_t>(data) - first * size_of(factor.info.dtype);
  return {std::bit_cast<const std::byte*>(origin), factor.info.dtype, factor.info.shape[1], 1};
}

// The jobs whose factors are gathered together.
class Window {
 public:
  Window(const Deal& deal, const Group& group) : deal_(deal), group_(group) {}

  int64_t bytes() const { return bytes_; }
  size_t size() const { return jobs_.size(); }

  void add(const ModelTensor& tensor, const Target& target) {
    Job& job = jobs_.emplace_back(Job{&tensor, target, deal_.piece(target.tensor, group_.rank())});
    if (!tensor.adapter) return;
    const auto place = [&](const Holding& factor) {
      if (is_everywhere_needed(deal_, target.tensor, *tensor.adapter, factor, group_.size()))
        return kLocal;
      gathered_.emplace_back(&factor, bytes_);
      return std::exchange(bytes_, align_up(bytes_ + factor.info.bytes()));
    };
    job.a_at = place(tensor.adapter->a);
    job.b_at = place(tensor.adapter->b);
  }

  /// Writes this rank's parts of the factors, and returns where all ranks' go.
  Exchange::Parts contribute(std::byte* factors) const {
    Exchange::Parts parts(group_.size());
    for (const auto& [factor, at] : gathered_) {
      const int64_t size = size_of(factor->info.dtype);
      for (int rank = 0; rank < group_.size(); ++rank) {
        const Range part = deal_.held_first(*factor, rank);
        if (part.count == 0) continue;
        parts[rank].emplace_back(factors + at + part.first * size, part.count * size);
        if (rank == group_.rank()) factor->view.read(0, part.count, parts[rank].back().data());
      }
    }
    return parts;
  }

  void run(const std::byte* factors, std::span<Tally> tallies) const {
    std::vector<std::pair<size_t, Range>> tasks;
    for (size_t i = 0; i < jobs_.size(); ++i) {
      const Range& piece = jobs_[i].piece;
      for (int64_t at = piece.first; at < piece.end(); at += tasks.back().second.count)
        tasks.emplace_back(
            i, Range{at, std::min(kTaskElements - at % kTaskElements, piece.end() - at)});
    }
    std::vector<Tally> found(tasks.size());
    cpu::parallel_for(cpu::thread_share(group_.size()), std::ssize(tasks), [&](int64_t i) {
      found[i] = run_task(jobs_[tasks[i].first], tasks[i].second, factors);
    });
    for (size_t i = 0; i < tasks.size(); ++i) tallies[tasks[i].first] += found[i];
  }

 private:
  Matrix matrix_of(const Holding& factor, int64_t at, const std::byte* factors,
                   std::vector<std::byte>& copy) const {
    if (at != kLocal) return row_major(factor, factors + at, 0);
    const Range held = deal_.held(factor, group_.rank());
    if (factor.view.is_contiguous()) return row_major(factor, factor.view.data, held.first);
    copy.resize(held.count * size_of(factor.info.dtype));
    factor.view.read(0, held.count, copy.data());
    return row_major(factor, copy.data(), held.first);
  }

  Tally run_task(const Job& job, const Range& range, const std::byte* factors) const {
    std::optional<LowRank> update;
    std::vector<std::byte> a_copy;
    std::vector<std::byte> b_copy;
    if (const auto& adapter = job.tensor->adapter) {
      const Matrix a = matrix_of(adapter->a, job.a_at, factors, a_copy);
      const Matrix b = matrix_of(adapter->b, job.b_at, factors, b_copy);
      update = {adapter->transposed ? a.transposed() : b, adapter->transposed ? b.transposed() : a,
                adapter->a.info.shape[0], job.tensor->info.shape[1], adapter->scale};
    }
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

  const Deal& deal_;
  const Group& group_;
  std::vector<Job> jobs_;
  std::vector<std::pair<const Holding*, int64_t>> gathered_;
  int64_t bytes_ = 0;
};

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
    Window window(deal, group_);
    for (const Target& target : targets.subspan(done)) {
      window.add(model.tensors[target.tensor], target);
      if (window.bytes() >= window_bytes_) break;
    }
    reserve(window.bytes());
    if (factors_are_common_) {
      group_.barrier();  // no rank still reads the window before
      window.contribute(factors_->data());
      group_.barrier();
    } else {
      exchange_.complete(window.contribute(factors_->data()));
    }
    try {
      window.run(factors_->data(), std::span(result.tallies).subspan(done));
    } catch (const std::exception&) {
      result.failure = std::current_exception();  // the other ranks still expect our factors
    }
    done += window.size();
  }
  return result;
}

}  // namespace weightsync
