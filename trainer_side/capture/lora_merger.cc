#include "trainer_side/capture/lora_merger.h"

namespace weightsync::trainer_side {

void LoraMerger::for_each_part(const Run& run, int64_t unit,
                               const std::function<void(const Run&)>& step) {
  for (int64_t at = run.first, end = at + run.count; at < end; at = (at / unit + 1) * unit)
    step(run.part(at, std::min(end, (at / unit + 1) * unit)));
}

// With adapters, some columns are a matrix of their own. Other patches go row by row.
void LoraMerger::for_each_run(const CopyRegion& patch, Run whole,
                              const std::function<void(const Run&)>& step) {
  const int64_t columns = adapters_.empty() ? 0 : adapters_.front().columns();
  columns_ = {0, columns};
  whole.first = patch.source.first;
  if (patch.rows() == 1 || patch.source.pitch == patch.width() ||
      (adapters_.empty() && tensor_.tokens.empty()))
    return step(whole);
  if (patch.source.pitch == columns && whole.first % columns + patch.width() <= columns) {
    columns_ = {whole.first % columns, patch.width()};
    whole.first = whole.first / columns * patch.width();
    return step(whole);
  }
  for (int64_t row = 0; row < patch.rows(); ++row) {
    const int64_t begin = whole.first + row * patch.width();
    Run run = whole.part(begin, begin + patch.width());
    run.first = whole.first + row * patch.source.pitch;
    step(run);
  }
}

// The weight's elements, packed.
Run LoraMerger::read(const CopyRegion& patch) {
  const TensorView& view = tensor_.view;
  const int64_t size = size_of(view.dtype);
  const bool is_packed = patch.rows() == 1 || patch.local.pitch == patch.width();
  Run run{.from = tensor_.quantised ? DType::kF32 : view.dtype, .count = patch.piece.count()};
  if (reads_in_place() && is_packed) {
    run.in = view.data + patch.local.first * size;
    return run;
  }
  std::byte* aside = kernels_.scratch(Kernels::kInput);
  run.in = aside;
  if (reads_in_place()) {
    kernels_.pack({view.data + patch.local.first * size,
                   view.dtype,
                   {patch.rows(), patch.width()},
                   {patch.local.pitch, 1}},
                  0, run.count, aside);
    return run;
  }
  const int64_t length = is_packed ? run.count : patch.width();
  for (int64_t row = 0; row < run.count / length; ++row) {
    const int64_t local = patch.local.first + row * patch.local.pitch;
    std::byte* out = aside + row * length * size_of(run.from);
    if (!tensor_.quantised) {
      kernels_.pack(view, local, length, out);
      continue;
    }
    Unpacking work = *tensor_.quantised;
    work.codes = view.data + local / work.per_byte();
    work.out = reinterpret_cast<float*>(out);
    work.first = job_.piece.first + local;
    work.count = length;
    kernels_.run(work);
  }
  return run;
}

// Whole rows, if the scratch memory holds one.
int64_t LoraMerger::block() const {
  const int64_t room = kernels_.scratch_count();
  return columns_.count <= room ? room / columns_.count * columns_.count : room;
}

// Of the expert that the element belongs to. Its rows of a lie together, and its columns of b
// apart.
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

// Its elements are aligned there as in a whole tensor.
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
void LoraMerger::measure(const CopyRegion& patch) {
  for_each_run(patch, read(patch), [&](const Run& run) {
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
  for (size_t i = 0; i < adapters_.size() && job_.piece.count > 0; ++i) {
    const std::optional<LocalTensor>& magnitude = adapters_[i].magnitude;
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

// The digest counts elements as the version's tensor does.
void LoraMerger::finish(Run run, const LowRank* update) {
  run.first += shift_;
  if (update == nullptr) return kernels_.capture(run, nullptr);
  LowRank shifted = *update;
  Matrix& left = shifted.left;
  left.data = displaced(left.data, -shift_ / shifted.columns * left.row_stride, left.dtype);
  kernels_.capture(run, &shifted);
}

// All steps but the last go through scratch memory, in fp32.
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

bool LoraMerger::can_capture(const CopyRegion& patch) const {
  return patch.is_flat() &&
         (adapters_.empty() ||
          (patch.piece.first - patch.source.first) % adapters_.front().columns() == 0);
}

void LoraMerger::capture(const CopyRegion& patch, std::byte* out, DType dtype) {
  Run whole = read(patch);
  whole.out = out;
  whole.to = dtype;
  shift_ = patch.piece.first - patch.source.first;
  for_each_run(patch, whole, [&](const Run& run) { make(run); });
}

std::byte* LoraMerger::produce(const CopyRegion& patch, DType dtype) {
  Run whole = read(patch);
  whole.out = kernels_.scratch(Kernels::kOutput);
  whole.to = dtype;
  whole.is_scratch = true;
  shift_ = 0;
  for_each_run(patch, whole, [&](const Run& run) { make(run); });
  return whole.out;
}

}  // namespace weightsync::trainer_side
