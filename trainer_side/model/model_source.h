// How the core asks a framework for its model.
#pragma once

#include <functional>

#include "trainer_side/model/model.h"
#include "trainer_side/model/relocations.h"

namespace weightsync::trainer_side {

/// All that may differ in a model whose structure has not changed.
struct AddressUpdate {
  void* stream = nullptr;
  std::vector<Relocation> relocations;  // sorted and disjoint
};

/// The model's memory must not move during a call of the publisher.
struct ModelSource {
  ModelSource() = default;
  template <std::invocable Walk>
  ModelSource(Walk walk_model) : walk(std::move(walk_model)) {}  // NOLINT(*-explicit-*)

  /// Returns the model as it is now.
  std::function<Model()> walk;
  /// Set only if the last walk can be reused. Returns how the model differs from what the last
  /// `walk` or `refresh` has said, or nothing if it has to be walked again. It must not be
  /// collective.
  std::function<std::optional<AddressUpdate>()> refresh;
};

}  // namespace weightsync::trainer_side
