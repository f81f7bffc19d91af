// Matches the trainer's tensors to an engine's by name. The functions are pure, and find every
// mismatch before any data is sent.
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
  /// The source of an engine's adapter tensor when merged weights are sent. That adapter must be
  /// idle.
  static constexpr size_t kNone = SIZE_MAX;

  /// For each of the engine's tensors, the trainer's tensor that fills it.
  std::vector<size_t> sources;
  /// For each of the engine's tensors, whether it keeps its values and receives no data.
  std::vector<bool> kept;
  /// Pairs of the trainer's tensors that the engine ties. Their values must be equal, and only the
  /// first of each pair is sent.
  std::vector<std::pair<size_t, size_t>> must_equal;
  /// For each of the engine's tensors, the first engine tensor with the same source. A kept tensor
  /// is its own leader.
  std::vector<size_t> leaders;

  /// Throws unless each `must_equal` pair has equal digests. `tensors` and `digests` are the
  /// trainer's.
  void require_equal_tied(const Manifest& tensors, const Digests& digests) const;
  bool operator==(const NameMatch&) const = default;
};

/// Throws a mismatch error unless every tensor has a slot, every slot has a tensor, and their
/// shapes agree.
NameMatch match_names(const Manifest& trainer, const Manifest& engine);

/// What a trainer knows of one engine's tensors, and how they match its own.
struct PlannedEngine {
  std::string name;
  Manifest tensors;
  NameMatch match;
  Layout layout;
  std::string hash;  // the engine's hash of its tensors and layout
  SharedConversions conversions;
  /// Set for an engine that has its own loader: how many of `tensors` the engine has declared. The
  /// trainer offers the rest. It offers all its tensors if none are declared, and otherwise its
  /// adapter's tensors.
  std::optional<size_t> declared;
  SharedConfig config;

  /// Replaces the offered tensors with those of `version`, and updates the layout.
  void offer(const Manifest& version);
};

/// Like the overload above. The trainer's adapter goes to the engine's adapter of the same name if
/// there is one, and otherwise to the active adapter.
NameMatch match_names(const Manifest& trainer, const SharedConversions& conversions,
                      const PlannedEngine& engine);

/// Thrown if the trainer's tensors do not suit the engine with this index.
struct EngineMismatch : Error {
  EngineMismatch(size_t index, const Error& cause) : Error(cause), engine(index) {}
  size_t engine;
};

/// Returns the snapshot's manifest: the trainer's tensors, each with the one dtype in which it is
/// captured. That is the engines' dtype, or else `dtype`, or else the tensor's own. Where `dtype`
/// applies, the tensors whose indices are in `in_fp32` get F32 instead. Throws EngineMismatch.
Manifest choose_dtypes(const Manifest& trainer, std::span<PlannedEngine* const> engines,
                       std::optional<DType> dtype, const std::set<size_t>& in_fp32 = {});

}  // namespace weightsync
