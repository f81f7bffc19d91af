// The inputs and results of the capture kernels, on any device.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/digest.h"
#include "kernels/dtype.h"
#include "kernels/scalar.h"

namespace weightsync {

/// Elements [first, first + count) of a tensor, in row-major order. `in` and `out` point at element
/// `first`, and need no alignment.
struct Run {
  const std::byte* in = nullptr;
  DType from = DType::kF32;
  std::byte* out = nullptr;
  DType to = DType::kF32;
  int64_t first = 0;
  int64_t count = 0;
  bool is_scratch = false;      // `out` should stay in cache, and is not digested
  bool stays_in_cache = false;  // `out` should stay in cache, but is digested

  /// The part of this run from element `begin` up to element `end` of the tensor.
  Run part(int64_t begin, int64_t end) const {
    const int64_t skipped = begin - first;
    std::byte* rest = out == nullptr ? nullptr : out + skipped * size_of(to);
    return {in + skipped * size_of(from),
            from,
            rest,
            to,
            begin,
            end - begin,
            is_scratch,
            stays_in_cache};
  }
};

/// An fp32, bf16 or fp16 matrix. Strides are in elements.
struct Matrix {
  const std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  float at(int64_t row, int64_t column) const {
    return scalar::load(data, dtype, row * row_stride + column * column_stride);
  }
  Matrix transposed() const { return {data, dtype, column_stride, row_stride}; }
};

/// The update scale * left @ right to a weight with `columns` columns. Each element is an fp32 FMA
/// chain from zero over ascending k, then fma(scale, chain, weight), then one rounding.
struct LowRank {
  Matrix left;   // [rows, rank]
  Matrix right;  // [rank, columns]
  int64_t rank = 0;
  int64_t columns = 0;
  float scale = 0;
};

/// What a kernel learns about the elements that it writes.
struct TensorStats {
  DigestSum sum;      // of the values written
  uint32_t peak = 0;  // the fp32 bits of the largest magnitude, before rounding

  TensorStats& operator+=(const TensorStats& other) {
    sum += other.sum;
    peak = std::max(peak, other.peak);
    return *this;
  }
  bool has_nan() const { return peak > scalar::kInfinity; }
  bool is_finite_in(DType dtype) const { return peak < scalar::overflow_bits(dtype); }
};

}  // namespace weightsync
