// From the elements that a rank holds to their places in a version's tensors. Pure functions.
#pragma once

#include "sync/model/conversions.h"
#include "trainer_side/model/sharding.h"

namespace weightsync::trainer_side {

/// Elements of one of a version's tensors: `lines` runs of `length`, which begin `pitch` apart.
struct OutputRange {
  size_t tensor = 0;
  int64_t first = 0;
  int64_t lines = 1;
  int64_t length = 0;
  int64_t pitch = 0;
  /// Where they are captured: the first so many bytes in, and the lines so many elements apart.
  int64_t at = 0;
  int64_t at_pitch = 0;

  int64_t count() const { return lines * length; }
  int64_t end() const { return first + (lines - 1) * pitch + length; }
  Gaps gaps() const { return lines > 1 ? Gaps{length, pitch - length} : Gaps{}; }
  /// Of elements of `size` bytes.
  OutputRange line(int64_t number, int64_t size) const {
    return {tensor, first + number * pitch, 1, length, 0, at + number * at_pitch * size};
  }
};

/// A piece, and the rows of the model's tensor that it is made of.
struct CopyRegion {
  struct Rows {
    int64_t first = 0;
    int64_t pitch = 0;
  };
  OutputRange piece;
  Rows source;              // in the whole tensor
  Rows local;               // among the elements that the rank holds
  bool transposed = false;  // the piece's lines are their columns

  int64_t rows() const { return transposed ? piece.length : piece.lines; }
  int64_t width() const { return transposed ? piece.lines : piece.length; }
  bool is_flat() const { return !transposed && piece.lines == 1; }
  /// Of a piece whose elements have `size` bytes.
  CopyRegion part(const Range& rows, const Range& columns, int64_t size) const;
};

/// Those that `move` makes of a share, for the version's tensor `target`. With no move, all
/// elements keep their places. Where they are captured is still to be filled in.
std::vector<CopyRegion> patches_of(const Shape& shape, const Shard& share,
                                   const Move* move = nullptr, size_t target = 0);

/// Whether a range of the tensor stays one range.
bool keeps_order(const Shape& shape, const Move& move);

}  // namespace weightsync::trainer_side
