#include "trainer_side/capture/lora_merger.h"

namespace weightsync::trainer_side {

void LoraMerger::for_each_part(const Run& run, int64_t unit,
                               const std::function<void(const Run&)>& step) {
  for (int64_t at = run.first, end = at + run.count; at < end; at = (at / unit + 1) * unit)
    step(run.part(at, std::min(end, (at / unit + 1) * unit)));
}

// A region is one run if it is contiguous or has nothing to merge. With adapters, a range of
// columns is treated as a narrower matrix, and so is one run too. Other regions go row by row.
void LoraMerger::for_each_run(const CopyRegion& region, Run whole,
                              const std::function<void(const Run&)>& step) {
  const int64_t columns = adapters_.empty() ? 0 : adapters_.front().columns();
  columns_ = {0, columns};
  whole.first = region.source.first;
  if (region.rows() == 1 || region.source.pitch == region.width() ||
      (adapters_.empty() && tensor_.tokens.empty()))
    return step(whole);
  if (region.source.pitch == columns && whole.first % columns + region.width() <= columns) {
    columns_ = {whole.first % columns, region.width()};
    whole.first = whole.first / columns * region.width();
    return step(whole);
  }
  for (int64_t row = 0; row < region.rows(); ++row) {
    const int64_t begin = whole.first + row * region.width();
    Run run = whole.part(begin, begin + region.width());
    run.first = whole.first + row * region.source.pitch;
    step(run);
  }
}

// Returns a run over the region's base weights, packed. They are copied or dequantised into scratch
// memory if necessary.
Run LoraMerger::read(const CopyRegion& region) {
  const TensorView& view = tensor_.view;
  const int64_t size = size_of(view.dtype);
  const bool is_packed = region.rows() == 1 || region.local.pitch == region.width();
  Run run{.from = tensor_.quantised ? DType::kF32 : view.dtype, .count = region.output.count()};
  if (reads_in_place() && is_packed) {
    run.in = view.data + region.local.first * size;
    return run;
  }
  std::byte* scratch = kernels_.scratch(Kernels::kInput);
  run.in = scratch;
  if (reads_in_place()) {
    kernels_.pack({view.data + region.local.first * size,
                   view.dtype,
                   {region.rows(), region.width()},
                   {region.local.pitch, 1}},
                  0, run.count, scratch);
    return run;
  }
  const int64_t length = is_packed ? run.count : region.width();
  for (int64_t row = 0; row < run.count / length; ++row) {
    const int64_t local = region.local.first + row * region.local.pitch;
    std::byte* out = scratch + row * length * size_of(run.from);
    if (!tensor_.quantised) {
      kernels_.pack(view, local, length, out);
      continue;
    }
    Unpacking work = *tensor_.quantised;
    work.codes = view.data + local / work.per_byte();
    work.out = reinterpret_cast<float*>(out);
    work.first = job_.shard.first + local;
    work.count = length;
    kernels_.run(work);
  }
  return run;
}

// Returns how many elements to merge at a time: whole rows, if the scratch memory holds a row.
int64_t LoraMerger::block() const {
  const int64_t capacity = kernels_.scratch_count();
  return columns_.count <= capacity ? capacity / columns_.count * columns_.count : capacity;
}

// Returns the update for the expert that `element` belongs to. An expert's rows of a are
// contiguous, and its columns of b are interleaved with other experts'.
LowRank LoraMerger::update_of(size_t adapter, int64_t element) const {
  const Adapter& own = adapters_[adapter];
  const int64_t expert = element / (own.rows() * columns_.count);
  const Matrix a{factors_.element(own.a, expert * own.rank() * own.inputs()), own.a.info.dtype,
                 own.inputs(), 1};
  const Matrix b{factors_.element(own.b, expert), own.b.info.dtype, own.rank() * own.experts,
                 own.experts};
  Matrix left = own.transposed ? a.transposed() : b;
  // The kernels count rows from the top of the stack.
  left.data = displaced(left.data, -expert * own.rows() * left.row_stride, left.dtype);
  Matrix right = own.transposed ? b.transposed() : a;
  right.data = displaced(right.data, columns_.first * right.column_stride, right.dtype);
  return {left, right, own.rank(), columns_.count, own.scale};
}

// Redirects the run's output to scratch buffer `which`, aligned as it would be in a whole tensor.
Run LoraMerger::into_scratch(const Run& run, int which) const {
  std::byte* out = kernels_.scratch(which == 0 ? Kernels::kEven : Kernels::kOdd) +
                   run.first % Kernels::kScratchSlack * sizeof(float);
  return {run.in, run.from, out, DType::kF32, run.first, run.count, true};
}

void LoraMerger::run_norms(NormWork::Kind kind, size_t adapter, const Run& run) const {
  NormWork work = norms_.work(kind, job_, adapter);
  work.first = run.first;
  work.count = run.count;
  work.in = run.in;
  work.out = reinterpret_cast<float*>(run.out);
  work.columns = columns_.count;
  if (work.by_column) {
    work.sums += columns_.first;
    work.gains += columns_.first;
  }
  kernels_.run(work);
}

// Each adapter's norm is that of the base weight with its own update alone, as in PEFT's forward
// pass.
void LoraMerger::measure(const CopyRegion& region) {
  for_each_run(region, read(region), [&](const Run& run) {
    for (size_t i = 0; i < adapters_.size(); ++i) {
      if (!adapters_[i].magnitude) continue;
      const LowRank update = update_of(i, run.first);
      Run merged = into_scratch(run, 0);
      kernels_.prepare(merged, &update);
      merged.in = merged.out;
      run_norms(NormWork::kSquare, i, merged);
    }
  });
}

void LoraMerger::set_gains() {
  for (size_t i = 0; i < adapters_.size() && job_.shard.count > 0; ++i) {
    const std::optional<LocalTensor>& magnitude = adapters_[i].magnitude;
    if (!magnitude) continue;
    const Range lines = lines_of(adapters_[i], job_.shard);
    NormWork work = norms_.work(NormWork::kGain, job_, i);
    work.first = lines.first;
    work.count = lines.count;
    work.in = factors_.element(*magnitude, lines.first);
    work.dtype = magnitude->info.dtype;
    kernels_.run(work);
  }
}

// Runs the last step. Elements are renumbered first, as the digest uses their indices in the
// version's tensor.
void LoraMerger::finish(Run run, const LowRank* update) {
  run.first += shift_;
  if (update == nullptr) return kernels_.capture(run, nullptr);
  LowRank shifted = *update;
  Matrix& left = shifted.left;
  left.data = displaced(left.data, -shift_ / shifted.columns * left.row_stride, left.dtype);
  kernels_.capture(run, &shifted);
}

// Applies the adapters in order. All steps but the last write fp32 to scratch memory.
void LoraMerger::make_block(const Run& run) {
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
    if (i + 1 == adapters_.size() && !adapters_[i].magnitude) return finish(rest, &update);
    kernels_.prepare(advance(), &update);
    if (adapters_[i].magnitude) run_norms(NormWork::kScale, i, advance());
  }
  finish(rest, nullptr);
}

void LoraMerger::make_with_tokens(const Run& run) {
  const int64_t width = tensor_.info.shape[1];
  const int64_t end = run.first + run.count;
  std::map<int64_t, Run> replaced;
  for (const auto& [rows, indices] : tensor_.tokens) {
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
    finish(run.part(at, row.first), nullptr);
    finish(row, nullptr);
    at = row.first + row.count;
  }
  finish(run.part(at, end), nullptr);
}

void LoraMerger::make(const Run& run) {
  if (!tensor_.tokens.empty()) return make_with_tokens(run);
  if (adapters_.empty()) return finish(run, nullptr);
  for_each_part(run, adapters_.front().rows() * columns_.count, [&](const Run& expert) {
    if (!tensor_.needs_scratch() || expert.count <= kernels_.scratch_count())
      return make_block(expert);
    for_each_part(expert, block(), [&](const Run& part) { make_block(part); });
  });
}

bool LoraMerger::can_capture(const CopyRegion& region) const {
  return region.is_flat() &&
         (adapters_.empty() ||
          (region.output.first - region.source.first) % adapters_.front().columns() == 0);
}

void LoraMerger::capture(const CopyRegion& region, std::byte* out, DType dtype) {
  Run whole = read(region);
  whole.out = out;
  whole.to = dtype;
  shift_ = region.output.first - region.source.first;
  for_each_run(region, whole, [&](const Run& run) { make(run); });
}

std::byte* LoraMerger::produce(const CopyRegion& region, DType dtype) {
  Run whole = read(region);
  whole.out = kernels_.scratch(Kernels::kOutput);
  whole.to = dtype;
  whole.is_scratch = true;
  shift_ = 0;
  for_each_run(region, whole, [&](const Run& run) { make(run); });
  return whole.out;
}

}  // namespace weightsync::trainer_side
