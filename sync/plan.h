// Which tensor fills which slot. Pure functions, which find every mismatch before a byte moves.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "sync/layout.h"

namespace weightsync {

struct Plan {
  /// For each of the engine's tensors, the trainer's tensor that fills it.
  std::vector<size_t> sources;
  /// Trainer's tensors that the engine ties: their values must be equal, and only the first
  /// travels.
  std::vector<std::pair<size_t, size_t>> must_equal;

  /// For each of the engine's tensors, the first with the same source.
  std::vector<size_t> leaders() const;
};

/// Throws a mismatch unless every tensor has a slot, every slot a tensor, and their shapes agree.
Plan make_plan(const Manifest& trainer, const Manifest& engine);

struct PlannedEngine {
  std::string name;
  Manifest tensors;
  Plan plan;
  Layout layout;
  std::string hash;  // by which the engine knows its tensors and layout
};

/// The manifest of the snapshot: the trainer's tensors, each in the one dtype that it is captured
/// in. That is the engines', or else `dtype`, or else its own.
Manifest choose_encodings(const Manifest& trainer, const std::vector<PlannedEngine>& engines,
                          std::optional<DType> dtype);

/// How a model says that a checkpoint may differ from it.
struct LoadRules {
  std::string prefix;                // a segment that the checkpoint may lack, or have in addition
  std::vector<std::string> ignored;  // patterns for tensors that the model has no use for
};

/// Renames a checkpoint's tensors to the engine's names, and returns the indices of those that the
/// engine does not declare useless.
std::vector<size_t> apply_load_rules(Manifest& checkpoint, const Manifest& engine,
                                     const LoadRules& rules);

}  // namespace weightsync
