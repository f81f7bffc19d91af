// DoRA's arithmetic, on any device. docs/formats.md specifies it.
#pragma once

#include <cmath>

#include "kernels/run.h"

namespace weightsync {

/// A sum of squares, kept in parts that are multiples of 2^-26 and of 2^-60. Those add up exactly,
/// so the order of the terms, and with it the sharding, makes no difference.
struct SquareSum {
  static constexpr double kHighCut = 0x1.8p26;
  static constexpr double kMiddleCut = 0x1.8p-8;

  double high = 0;
  double middle = 0;
  double low = 0;  // what is left

  constexpr void add(float value) {
    const double square = static_cast<double>(value) * value;
    const double upper = square + kHighCut - kHighCut;
    const double rest = square - upper;
    const double lower = rest + kMiddleCut - kMiddleCut;
    high += upper;
    middle += lower;
    low += rest - lower;
  }
  constexpr double total() const { return high + middle + low; }
};

/// One step of DoRA's normalisation. A line is a row of the weight, or a column if `by_column`.
struct NormWork {
  enum Kind : uint8_t {
    kSquare,  // adds the squares of the elements at `in` to their lines' `sums`
    kAdd,     // adds the sums at `in` to `sums`
    kGain,    // sets `gains` to the magnitudes at `in`, over the roots of `sums`
    kScale    // writes the elements at `in` to `out`, times their lines' `gains`
  };
  Kind kind = kSquare;
  /// A range of the weight's fp32 elements, or of lines for kAdd and kGain. `in` and `out` point at
  /// the start of the range.
  int64_t first = 0;
  int64_t count = 0;
  const std::byte* in = nullptr;
  float* out = nullptr;
  DType dtype = DType::kF32;  // of the magnitudes
  /// `sums` and `gains` have an entry for every line of the weight.
  SquareSum* sums = nullptr;
  float* gains = nullptr;
  int64_t columns = 0;
  bool by_column = false;

  constexpr int64_t first_row() const { return first / columns; }
  constexpr int64_t end_row() const { return (first + count + columns - 1) / columns; }
};

}  // namespace weightsync
