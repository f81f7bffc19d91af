#include "trainer_side/merger.h"

namespace weightsync::trainer_side {

void Merger::for_each_part(const Run& run, int64_t unit,
                           const std::function<void(const Run&)>& step) {
  for (int64_t at = run.first, end = at + run.count; at < end; at = (at / unit + 1) * unit)
    step(run.part(at, std::min(end, (at / unit + 1) * unit)));
}

// Whole rows, if the scratch memory holds one.
int64_t Merger::block() const {
  const int64_t room = kernels_.scratch_count();
  const int64_t columns = adapters_.front().columns();
  return columns <= room ? room / columns * columns : room;
}

// Of the expert that the element belongs to. Its rows of a lie together, and its columns of b
// apart.
LowRank Merger::update_of(size_t adapter, int64_t element) const {
  const Adapter& own = adapters_[adapter];
  const int64_t expert = element / (own.inputs() * own.outputs());
  const Matrix a{factors_.element(own.a, expert * own.rank() * own.inputs()), own.a.info.dtype,
                 own.inputs(), 1};
  const Matrix b{factors_.element(own.b, expert), own.b.info.dtype, own.rank() * own.experts,
                 own.experts};
  Matrix left = own.transposed ? a.transposed() : b;
  // The kernels count rows from the top of the stack.
  left.data = displaced(left.data, -expert * own.rows() * left.row_stride, left.dtype);
  return {left, own.transposed ? b.transposed() : a, own.rank(), own.columns(), own.scale};
}

// Its elements are aligned there as in a whole tensor.
Run Merger::into_scratch(const Run& run, int which) const {
  auto* out =
      reinterpret_cast<std::byte*>(kernels_.scratch(which) + run.first % Kernels::kScratchSlack);
  return {run.in, run.from, out, DType::kF32, run.first, run.count, true};
}

void Merger::run_norms(NormWork::Kind kind, size_t adapter, const Run& run) const {
  NormWork work = norms_.work(kind, job_, adapter);
  work.first = run.first;
  work.count = run.count;
  work.in = run.in;
  work.out = reinterpret_cast<float*>(run.out);
  kernels_.run(work);
}

// Each adapter's norm is that of the base weight with its own update alone, as in PEFT's forward
// pass.
void Merger::measure(const Run& run) {
  for (size_t i = 0; i < adapters_.size(); ++i) {
    if (!adapters_[i].magnitude) continue;
    for_each_part(run, block(), [&](const Run& part) {
      const LowRank update = update_of(i, part.first);
      Run merged = into_scratch(part, 0);
      kernels_.prepare(merged, &update);
      merged.in = merged.out;
      run_norms(NormWork::kSquare, i, merged);
    });
  }
}

void Merger::set_gains() {
  for (size_t i = 0; i < adapters_.size() && job_.piece.count > 0; ++i) {
    const std::optional<Holding>& magnitude = adapters_[i].magnitude;
    if (!magnitude) continue;
    const Range lines = lines_of(adapters_[i], job_.piece);
    NormWork work = norms_.work(NormWork::kGain, job_, i);
    work.first = lines.first;
    work.count = lines.count;
    work.in = factors_.element(*magnitude, lines.first);
    work.dtype = magnitude->info.dtype;
    kernels_.run(work);
  }
}

// All steps but the last go through scratch memory, in fp32.
void Merger::capture_block(const Run& run) {
  Run rest = run;
  int steps = 0;
  const auto advance = [&] {
    const Run step = into_scratch(rest, steps++ % 2);
    rest.in = step.out;
    rest.from = DType::kF32;
    return step;
  };
  for (size_t i = 0; i < adapters_.size(); ++i) {
    const LowRank update = update_of(i, run.first);
    if (i + 1 == adapters_.size() && !adapters_[i].magnitude)
      return kernels_.capture(rest, &update);
    kernels_.prepare(advance(), &update);
    if (adapters_[i].magnitude) run_norms(NormWork::kScale, i, advance());
  }
  kernels_.capture(rest, nullptr);
}

void Merger::capture_with_tokens(const Run& run) {
  const int64_t width = job_.tensor->info.shape[1];
  const int64_t end = run.first + run.count;
  std::map<int64_t, Run> replaced;
  for (const auto& [rows, indices] : job_.tensor->tokens) {
    for (int64_t i = 0; i < std::ssize(indices); ++i) {
      const int64_t start = indices[i] * width;
      if (start >= end || start + width <= run.first) continue;
      Run& row = replaced[start] =
          run.part(std::max(start, run.first), std::min(start + width, end));
      row.in = factors_.element(rows, i * width + row.first - start);
      row.from = rows.info.dtype;
    }
  }
  int64_t at = run.first;
  for (const auto& [start, row] : replaced) {
    kernels_.capture(run.part(at, row.first), nullptr);
    kernels_.capture(row, nullptr);
    at = row.first + row.count;
  }
  kernels_.capture(run.part(at, end), nullptr);
}

void Merger::capture(const Run& run) {
  if (run.count == 0) return;
  if (!job_.tensor->tokens.empty()) return capture_with_tokens(run);
  if (adapters_.empty()) return kernels_.capture(run, nullptr);
  const Adapter& first = adapters_.front();
  for_each_part(run, first.inputs() * first.outputs(), [&](const Run& expert) {
    if (!job_.tensor->needs_scratch()) return capture_block(expert);
    for_each_part(expert, block(), [&](const Run& part) { capture_block(part); });
  });
}

}  // namespace weightsync::trainer_side
