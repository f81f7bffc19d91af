// A model's config, and whether two configs give the same forward pass.
//
// A config is the content of a Hugging Face config.json. A framework that holds the model can say
// more in these keys, which are all optional:
//   _defaults  what each setting is if a file leaves it out
//   _derived   the settings that are computed from others if they are null
//   _aliases   other names of settings, each with the setting's own name
//   _state     what the modules hold beside their weights: a summary of each value, by its name
//   _ignored   the settings that the user allows to differ
//   _has_sources  is set if a trainer sends, for some weights, the tensors that they are computed
//   from
// Each nested config has its own _defaults, _derived and _aliases.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace weightsync {

struct ModelConfig;
/// Null stands for a config that is not known.
using SharedConfig = std::shared_ptr<const ModelConfig>;

/// Anything but a JSON object gives null.
SharedConfig config_from(const nlohmann::json& json);
/// A name covers that setting at any depth, and all that is nested in it.
SharedConfig ignoring(const SharedConfig& config, const std::vector<std::string>& names);
/// One config with all that these have. Where they differ, the first counts.
SharedConfig merged_config(const std::vector<nlohmann::json>& configs);

nlohmann::json config_json(const SharedConfig& config);
std::string config_hash(const SharedConfig& config);

/// A config, and who has it, as a sentence would say: "the trainer", or a folder's path.
struct NamedConfig {
  SharedConfig config;
  std::string holder;
};

struct ConfigComparison {
  /// Each is a clause that names a setting and both values.
  std::vector<std::string> differences;
  /// A sentence that says what could not be compared. It is empty if everything could be.
  std::string not_compared;
};
ConfigComparison compare_configs(const NamedConfig& first, const NamedConfig& second);

/// Throws a mismatch that names the settings that differ, and says what to do.
void require_same_config(const SharedConfig& trainer, const SharedConfig& engine);
/// The note for `explain`, or an empty one.
std::string not_compared(const SharedConfig& trainer, const SharedConfig& engine);

}  // namespace weightsync
