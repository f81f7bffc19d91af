#include "sync/engines/engine_config.h"

#include <map>

#include "sync/engines/engine_api.h"
#include "sync/model/config_settings.h"

namespace weightsync {
namespace {

bool names_rope(const std::string& name) {
  return name == kRope || name == "rope_scaling";
}

bool is_nested_config(const std::string& name, const Json& value) {
  return name.ends_with("_config") && value.is_object();
}

// Returns the rope_theta that vLLM's model uses if an override replaces the RoPE parameters and
// omits it.
double vllm_default_theta(const std::string& model_type) {
  static const std::map<std::string, double> kOthers{
      {"qwen3", 1e6},        {"exaone4", 1e6},         {"exaone_moe", 1e6},
      {"ernie4_5_moe", 5e5}, {"ernie4_5_moe_vl", 5e5}, {"falcon_h1", 1e11}};
  const auto found = kOthers.find(model_type);
  return found == kOthers.end() ? 1e4 : found->second;
}

// Overrides apply to a loaded config, in which the RoPE settings have moved into one object. So an
// override of a top-level rope_theta changes nothing.
void override_in_vllm(Json& config, const Json& overrides, bool is_nested) {
  normalise_spelling(config);
  for (const auto& [name, value] : overrides.items()) {
    Json& current = config[names_rope(name) ? kRope : name];
    if (value.is_object() && is_nested_config(name, current)) {
      override_in_vllm(current, value, true);
    } else if (is_nested && value.is_object() && current.is_object()) {
      current.update(value, true);
    } else if (names_rope(name)) {
      current = value.is_object() ? value : Json{{"rope_type", "default"}};
      if (!current.contains("full_attention"))
        current.emplace("rope_theta", vllm_default_theta(text_at(config, "/model_type")));
    } else {
      current = value;
    }
  }
}

// Applies --disable-sliding-window. The flag also lowers max_model_len to the window, so it changes
// the forward pass only if the user has set a longer max_model_len.
void disable_vllm_window(Json& config, const Json& max_model_len) {
  Json& text = config.contains("text_config") ? config["text_config"] : config;
  if (const Json window = text.value("sliding_window", Json());
      window > 0 && max_model_len > window)
    text["sliding_window"] = nullptr;
}

void override_in_sglang(Json& config, const Json& overrides, bool is_nested) {
  normalise_spelling(config);
  for (const auto& [name, value] : overrides.items()) {
    Json& current = config[names_rope(name) ? kRope : name];
    if (!is_nested && value.is_object() && is_nested_config(name, current)) {
      override_in_sglang(current, value, true);
    } else if (!is_nested && names_rope(name) && value.is_object() && current.is_object()) {
      current.update(value);
    } else {
      current = value;
    }
  }
}

}  // namespace

Json config_in_vllm(Json checkpoint_config, const Json& settings) {
  const Json overrides = settings.value("hf_overrides", Json::object());
  if (!checkpoint_config.is_object() || !overrides.is_object()) return nullptr;
  if (!overrides.empty()) override_in_vllm(checkpoint_config, overrides, false);
  if (settings.value("disable_sliding_window", Json()) == true)
    disable_vllm_window(checkpoint_config, settings.value("max_model_len", Json()));
  return checkpoint_config;
}

Json config_in_sglang(Json checkpoint_config, const Json& settings) {
  if (!checkpoint_config.is_object() || !text_at(settings, "/decrypted_config_file").empty())
    return nullptr;
  const std::string text = text_at(settings, "/json_model_override_args");
  const Json overrides = text.empty() ? Json() : parse_python_json(text, "its overrides");
  if (overrides.is_object() && !overrides.empty())
    override_in_sglang(checkpoint_config, overrides, false);
  return checkpoint_config;
}

}  // namespace weightsync
