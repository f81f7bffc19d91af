#include <atomic>

#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/kernels.h"

namespace weightsync::cpu {
namespace {

constexpr int64_t kRowsAtOnce = 16;  // few enough to stay in cache while columns are summed

// Adds atomically, because other threads may sum other parts of the line.
void add_sum(SquareSum& total, const SquareSum& part) {
  std::atomic_ref(total.high).fetch_add(part.high, std::memory_order_relaxed);
  std::atomic_ref(total.middle).fetch_add(part.middle, std::memory_order_relaxed);
  std::atomic_ref(total.low).fetch_add(part.low, std::memory_order_relaxed);
}

void square(const NormWork& work, const InstructionSet& set) {
  std::vector<SquareSum> sums(work.by_column ? work.columns : 1);
  for (int64_t done = 0; done < work.count;) {
    const float* values = reinterpret_cast<const float*>(work.in) + done;
    const int64_t column = (work.first + done) % work.columns;
    const int64_t width = std::min(work.columns - column, work.count - done);
    const bool takes_rows = work.by_column && width == work.columns;
    const int64_t rows = takes_rows ? std::min(kRowsAtOnce, (work.count - done) / width) : 1;
    set.add_squares(values, rows, width, work.by_column ? 1 : 0,
                    &sums[work.by_column ? column : 0]);
    if (!work.by_column) {
      add_sum(work.sums[(work.first + done) / work.columns], sums[0]);
      sums[0] = {};
    }
    done += rows * width;
  }
  for (int64_t i = 0; work.by_column && i < work.columns; ++i) add_sum(work.sums[i], sums[i]);
}

void scale(const NormWork& work) {
  for (int64_t done = 0; done < work.count;) {
    const float* in = reinterpret_cast<const float*>(work.in) + done;
    float* out = work.out + done;
    const int64_t column = (work.first + done) % work.columns;
    const int64_t width = std::min(work.columns - column, work.count - done);
    if (work.by_column) {
      for (int64_t i = 0; i < width; ++i) out[i] = in[i] * work.gains[column + i];
    } else {
      const float gain = work.gains[(work.first + done) / work.columns];
      for (int64_t i = 0; i < width; ++i) out[i] = in[i] * gain;
    }
    done += width;
  }
}

}  // namespace

void run(const NormWork& work, const InstructionSet& set) {
  const DefaultFloatMode mode;
  if (work.kind == NormWork::kSquare) return square(work, set);
  if (work.kind == NormWork::kScale) return scale(work);
  for (int64_t i = 0; i < work.count; ++i) {
    SquareSum& sum = work.sums[work.first + i];
    if (work.kind == NormWork::kAdd) {
      add_sum(sum, reinterpret_cast<const SquareSum*>(work.in)[i]);
    } else {
      work.gains[work.first + i] =
          static_cast<float>(scalar::load(work.in, work.dtype, i) / std::sqrt(sum.total()));
    }
  }
}

}  // namespace weightsync::cpu
