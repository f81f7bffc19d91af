// Measures where, and by how much, two tensors of the same shape differ.
#pragma once

#include "sync/base/json.h"
#include "sync/tensor/tensor_view.h"

namespace weightsync::cli {

struct Difference {
  int64_t elements = 0;
  int64_t changed = 0;
  Shape at;  // the index of the largest difference; `first` and `second` are the values there
  double first = 0;
  double second = 0;
  double relative = 0;  // the norm of the difference, divided by the first tensor's norm

  std::string text() const;
  Json json() const;
};

/// The views must be contiguous. Returns nullopt for dtypes that are not plain numbers.
std::optional<Difference> difference_between(const TensorView& first, const TensorView& second);

}  // namespace weightsync::cli
