// The ways in which a checkpoint's tensors may differ from an engine's, following from_pretrained.
#pragma once

#include <string>
#include <vector>

#include "sync/model/conversions.h"

namespace weightsync {

struct LoadRules {
  /// Turns a name that older checkpoints have into the name that the model has now.
  struct Rename {
    std::string scope;  // the prefix of the names to rename; `pattern` does not see the prefix
    std::string pattern;
    std::string replacement;  // as std::regex_replace takes it
  };

  std::string prefix;                // a segment that the checkpoint may lack, or have in addition
  std::vector<std::string> ignored;  // patterns for tensors that the model has no use for
  SharedConversions conversions;
  std::vector<Rename> renames;  // in the order in which they apply
  /// The in-memory names of the embeddings. A checkpoint whose config ties them may store only one.
  std::vector<std::string> embeddings;
  /// Whether the engine's model comes from from_pretrained, which skips unexpected tensors.
  bool skips_unexpected = false;
};

/// Write and read the fields that hold the rules in an engine's answer to the `slots` call.
nlohmann::json load_rules_json(const LoadRules& rules);
LoadRules load_rules_in(const nlohmann::json& slots);

/// Says which of a checkpoint's tensors an engine loads.
struct LoadSelection {
  std::vector<size_t> kept;  // indices of the checkpoint's tensors
  /// Tensors that were left out, although the model does not declare that it ignores them.
  std::vector<std::string> unexpected;
  /// False if the kept tensors have the names and layouts that the model has in memory.
  bool is_in_stored_form = true;
};

/// Renames a checkpoint's tensors to the engine's names, and selects those that the engine loads.
/// `config` is the checkpoint's config.json, or null. Without a config, nothing shows that the
/// checkpoint is of the engine's model, so unexpected tensors are kept, and name matching later
/// refuses them.
LoadSelection apply_load_rules(Manifest& checkpoint, const nlohmann::json& config,
                               const Manifest& engine, const LoadRules& rules);

}  // namespace weightsync
