// A model's config, and the check that two configs give the same forward pass.
//
// A config is the content of a Hugging Face config.json. A framework that holds the model can add
// these optional keys:
// - _defaults: the value of each setting if a file omits it
// - _derived: the settings that are computed from others if they are null
// - _aliases: alternative names of settings, each mapped to the canonical name
// - _state: what the modules hold besides their weights, as a summary of each value by its name
// - _ignored: the settings that the user allows to differ
// - _has_sources: set if, for some weights, a trainer sends the tensors that they are computed from
//
// Each nested config has its own _defaults, _derived and _aliases.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace weightsync {

struct ModelConfig;
/// Null means that the config is unknown.
using SharedConfig = std::shared_ptr<const ModelConfig>;

/// Returns null unless `json` is an object.
SharedConfig config_from(const nlohmann::json& json);
/// Returns the config with `names` as the settings that may differ. A name covers that setting at
/// any depth, and everything nested in it.
SharedConfig ignoring(const SharedConfig& config, const std::vector<std::string>& names);
/// Merges the configs into one. Where they differ, the earliest wins.
SharedConfig merged_config(const std::vector<nlohmann::json>& configs);

nlohmann::json config_json(const SharedConfig& config);
std::string config_hash(const SharedConfig& config);

/// A config, and the name of its holder for messages: "the trainer", or a folder's path.
struct NamedConfig {
  SharedConfig config;
  std::string holder;
};

struct ConfigComparison {
  /// One clause for each setting that differs, which names the setting and both values.
  std::vector<std::string> differences;
  /// A sentence that says what could not be compared. It is empty if everything could be.
  std::string not_compared;
};
ConfigComparison compare_configs(const NamedConfig& first, const NamedConfig& second);

/// Throws a mismatch error that names the settings that differ, and says what to do.
void require_same_config(const SharedConfig& trainer, const SharedConfig& engine);
/// Returns the sentence for `explain` on what could not be compared, or "" if everything could be.
std::string not_compared(const SharedConfig& trainer, const SharedConfig& engine);

}  // namespace weightsync
