// Maps the elements that a rank holds to their places in a version's tensors. Pure functions.
#pragma once

#include "sync/delivery/held_version.h"
#include "sync/model/conversions.h"
#include "trainer_side/model/sharding.h"

namespace weightsync::trainer_side {

/// A 2-D copy: an output range, and the rows of the model's tensor that it is made of.
struct CopyRegion {
  struct Rows {
    int64_t first = 0;
    int64_t pitch = 0;
  };
  OutputRange output;
  Rows source;              // in the whole tensor
  Rows local;               // among the elements that the rank holds
  bool transposed = false;  // the output's lines are the source's columns

  int64_t rows() const { return transposed ? output.length : output.lines; }
  int64_t width() const { return transposed ? output.lines : output.length; }
  bool is_flat() const { return !transposed && output.lines == 1; }
  /// Returns a sub-region. `size` is the bytes per output element.
  CopyRegion part(const Range& rows, const Range& columns, int64_t size) const;
};

/// Returns the regions that `move` copies from `shard` to the version's tensor `target`. With no
/// move, all elements keep their indices. The caller must fill in `at` and `at_pitch`.
std::vector<CopyRegion> regions_of(const Shape& shape, const Shard& shard,
                                   const Move* move = nullptr, size_t target = 0);

/// Whether the move copies the whole tensor as one flat range, so that any range stays contiguous.
bool keeps_order(const Shape& shape, const Move& move);

}  // namespace weightsync::trainer_side
