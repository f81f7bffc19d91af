// Where, and by how much, two tensors of one shape differ.
#pragma once

#include "sync/base/json.h"
#include "sync/tensor/tensor_view.h"

namespace weightsync::cli {

struct Difference {
  int64_t elements = 0;
  int64_t changed = 0;
  Shape at;  // of the largest, with the two values there
  double first = 0;
  double second = 0;
  double relative = 0;  // the norm of the difference, over that of the first tensor

  std::string text() const;
  Json json() const;
};

/// Of contiguous views. There is none for dtypes that are not plain numbers.
std::optional<Difference> difference_between(const TensorView& first, const TensorView& second);

}  // namespace weightsync::cli
