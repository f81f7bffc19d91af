// How a checkpoint's tensors may differ from an engine's, as from_pretrained allows it.
#pragma once

#include <string>
#include <vector>

#include "sync/conversions.h"

namespace weightsync {

struct LoadRules {
  /// Turns a name that older checkpoints have into the name that the model has now.
  struct Rename {
    std::string scope;  // the start of the names that it applies to, which `pattern` does not see
    std::string pattern;
    std::string replacement;  // as std::regex_replace takes it
  };

  std::string prefix;                // a segment that the checkpoint may lack, or have in addition
  std::vector<std::string> ignored;  // patterns for tensors that the model has no use for
  SharedConversions conversions;
  std::vector<Rename> renames;  // in the order in which they apply
};

/// The fields of an engine's answer to the `slots` call that hold its rules.
nlohmann::json load_rules_json(const LoadRules& rules);
LoadRules load_rules_in(const nlohmann::json& slots);

/// Renames a checkpoint's tensors to the engine's names, and returns the indices of those that the
/// engine does not declare useless.
std::vector<size_t> apply_load_rules(Manifest& checkpoint, const Manifest& engine,
                                     const LoadRules& rules);

}  // namespace weightsync
