// The tensors that a version has, and whether engines can take them. Pure functions.
#pragma once

#include "sync/base/lazy.h"
#include "sync/model/name_match.h"

namespace weightsync {

/// What an engine must fit to take a version.
struct VersionTensors {
  Manifest manifest;
  SharedConversions conversions;
  std::string hash;     // of the manifest and the conversions
  SharedConfig config;  // the model's
  Lazy<SortedNames> names;

  /// Returns the digest of a version of these tensors.
  std::string digest_of(const Digests& digests) const {
    return version_digest(names.get([&] { return sorted_names(manifest); }), digests);
  }
};
using SharedTensors = std::shared_ptr<const VersionTensors>;

/// Sets each engine's name match. Throws EngineMismatch.
void match_engines(const Manifest& manifest, const SharedConversions& conversions,
                   std::span<PlannedEngine* const> engines);
/// Throws EngineMismatch for an engine whose config would make it compute something else.
void require_same_configs(const SharedConfig& config, std::span<PlannedEngine* const> engines);

/// Does both for a version whose dtypes are settled, and also refuses an engine with other dtypes.
void plan_for(const VersionTensors& version, std::span<PlannedEngine* const> engines);

}  // namespace weightsync
