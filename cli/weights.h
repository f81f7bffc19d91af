// A folder or an engine, hashed anew.
#pragma once

#include "cli/source.h"
#include "sync/model/load_rules.h"

namespace weightsync::cli {

struct Weights {
  std::string name;
  Manifest tensors;
  std::vector<std::string> digests;
  std::vector<TensorView> views;       // of a folder's tensors
  std::shared_ptr<const void> memory;  // of those
  std::optional<LoadRules> rules;      // of an engine
  std::optional<int64_t> step;         // if there are digests to check against
  std::vector<std::string> damage;
  std::string unit = "tensors";
  Json config;  // null if it has none
};

Weights hash(const std::string& subject, const Access& access);

/// The config of a folder or an engine, also of one whose weights cannot be hashed. It is null if
/// there is none.
Json config_of(const std::string& subject, const Access& access);

/// Leaves what the engine would load of a folder, under the engine's names. Returns the
/// tensors that it left out and that the model does not declare it ignores.
std::vector<std::string> load_as(Weights& folder, const Weights& engine);

/// Gives an engine's weights the views of those that are wanted, as far as memory is spared for
/// that. The others' have no data. Throws why it cannot.
void fetch_values(Weights& engine, const std::vector<size_t>& wanted, const Access& access);

}  // namespace weightsync::cli
