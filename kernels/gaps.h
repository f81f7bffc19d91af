// Index arithmetic for strided data, such as some columns of a matrix.
#pragma once

#include <algorithm>
#include <cstdint>

namespace weightsync {

/// Describes how packed items, counted from 0, lie in a larger array: after every `run` items,
/// `gap` places are skipped. If `gap` is 0, `run` does not matter.
struct Gaps {
  int64_t run = 0;
  int64_t gap = 0;

  /// How many places lie between item `first` and item `first + n`.
  constexpr int64_t distance(int64_t first, int64_t n) const {
    return gap == 0 ? n : n + (first % run + n) / run * gap;
  }
  /// How many of items [first, first + n) follow `first` with no gap.
  constexpr int64_t unbroken(int64_t first, int64_t n) const {
    return gap == 0 ? n : std::min(n, run - first % run);
  }
  /// Returns the same layout in smaller units, such as bytes, of which each item has `parts`.
  constexpr Gaps times(int64_t parts) const { return {run * parts, gap * parts}; }

  /// Calls step(items before it, places before it, its length) for each unbroken run among items
  /// [first, first + n).
  template <typename Step>
  void for_each_run(int64_t first, int64_t n, const Step& step) const {
    int64_t length = unbroken(first, n);
    for (int64_t done = 0, places = 0; done < n; length = std::min(run, n - done)) {
      step(done, places, length);
      done += length;
      places += length + gap;
    }
  }
};

}  // namespace weightsync
