// The weights of a folder or an engine with freshly computed digests, for `weightsync verify`.
#pragma once

#include "cli/source.h"
#include "sync/model/load_rules.h"

namespace weightsync::cli {

struct Weights {
  std::string name;
  Manifest tensors;
  Digests digests;
  std::vector<TensorView> views;       // for an engine, empty until `fetch_values`
  std::shared_ptr<const void> memory;  // keeps the views' memory alive
  std::optional<LoadRules> rules;      // set only for an engine
  std::optional<int64_t> step;         // set if there are stored digests to check against
  std::vector<std::string> damage;
  std::string unit = "tensors";
  Json config;  // null if it has none
};

Weights hash(const std::string& subject, const CallOptions& access);

/// Returns the config of a folder or an engine, or null if it has none. It works even for an engine
/// whose weights cannot be hashed.
Json config_of(const std::string& subject, const CallOptions& access);

/// Reduces `folder` to the tensors that the engine would load, under the engine's names. Returns
/// the names of the dropped tensors, except for those that the model declares it ignores.
std::vector<std::string> load_as(Weights& folder, const Weights& engine);

/// Downloads up to 4 GiB of the `wanted` tensors, and sets `engine.views`. The views of all other
/// tensors have no data. Throws if the download fails or the weights have changed.
void fetch_values(Weights& engine, const std::vector<size_t>& wanted, const CallOptions& access);

}  // namespace weightsync::cli
