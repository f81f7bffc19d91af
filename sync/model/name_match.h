// Which tensor fills which slot. Pure functions, which find every mismatch before a byte moves.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "sync/base/error.h"
#include "sync/model/conversions.h"
#include "sync/model/model_config.h"
#include "sync/tensor/layout.h"

namespace weightsync {

struct NameMatch {
  /// The source of an adapter's tensor, when merged weights are sent. The adapter must be idle.
  static constexpr size_t kNone = SIZE_MAX;

  /// For each of the engine's tensors, the trainer's tensor that fills it.
  std::vector<size_t> sources;
  /// For each of the engine's tensors, whether it takes no data.
  std::vector<bool> kept;
  /// Trainer's tensors that the engine ties: their values must be equal, and only the first
  /// travels.
  std::vector<std::pair<size_t, size_t>> must_equal;
  /// For each of the engine's tensors, the first with the same source. A kept one is its own.
  std::vector<size_t> leaders;

  /// Takes the trainer's tensors and their digests.
  void require_equal_tied(const Manifest& tensors, const std::vector<std::string>& digests) const;
  bool operator==(const NameMatch&) const = default;
};

/// Throws a mismatch unless every tensor has a slot, every slot a tensor, and their shapes agree.
NameMatch match_names(const Manifest& trainer, const Manifest& engine);

struct PlannedEngine {
  std::string name;
  Manifest tensors;
  NameMatch plan;
  Layout layout;
  std::string hash;  // by which the engine knows its tensors and layout
  SharedConversions conversions;
  /// Set for an engine that has a loader of its own: how many of `tensors` it has declared. The
  /// rest are offered by the trainer: all of its own if none are declared, and else its adapter's.
  std::optional<size_t> declared;
  SharedConfig config;

  /// Sets those, and their layout, for a version with these tensors.
  void offer(const Manifest& version);
};

/// As match_names, with the trainer's adapter going to the engine's adapter of the same name if
/// there is one, and else to the active one.
NameMatch match_names(const Manifest& trainer, const SharedConversions& conversions,
                      const PlannedEngine& engine);

/// A plan has failed for the engine with this index.
struct Unfit : Error {
  Unfit(size_t index, const Error& cause) : Error(cause), engine(index) {}
  size_t engine;
};

/// The manifest of the snapshot: the trainer's tensors, each in the one dtype that it is captured
/// in. That is the engines', or else `dtype`, or else its own. `dtype` gives F32 to the tensors
/// whose indices are `in_fp32`. Throws Unfit.
Manifest choose_encodings(const Manifest& trainer, std::span<PlannedEngine* const> engines,
                          std::optional<DType> dtype, const std::set<size_t>& in_fp32 = {});

}  // namespace weightsync
