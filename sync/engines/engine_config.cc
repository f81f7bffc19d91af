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

// vLLM's model takes this if an override has replaced the RoPE parameters and left it out.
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
  respell(config);
  for (const auto& [name, value] : overrides.items()) {
    Json& own = config[names_rope(name) ? kRope : name];
    if (value.is_object() && is_nested_config(name, own)) {
      override_in_vllm(own, value, true);
    } else if (is_nested && value.is_object() && own.is_object()) {
      own.update(value, true);
    } else if (names_rope(name)) {
      own = value.is_object() ? value : Json{{"rope_type", "default"}};
      if (!own.contains("full_attention"))
        own.emplace("rope_theta", vllm_default_theta(text_at(config, "/model_type")));
    } else {
      own = value;
    }
  }
}

// The flag also lowers the longest length to the window, unless that is overruled.
void disable_vllm_window(Json& config, const Json& longest) {
  Json& text = config.contains("text_config") ? config["text_config"] : config;
  if (const Json window = text.value("sliding_window", Json()); window > 0 && longest > window)
    text["sliding_window"] = nullptr;
}

void override_in_sglang(Json& config, const Json& overrides, bool is_nested) {
  respell(config);
  for (const auto& [name, value] : overrides.items()) {
    Json& own = config[names_rope(name) ? kRope : name];
    if (!is_nested && value.is_object() && is_nested_config(name, own)) {
      override_in_sglang(own, value, true);
    } else if (!is_nested && names_rope(name) && value.is_object() && own.is_object()) {
      own.update(value);
    } else {
      own = value;
    }
  }
}

}  // namespace

Json config_in_vllm(Json checkpoints, const Json& settings) {
  const Json overrides = settings.value("hf_overrides", Json::object());
  if (!checkpoints.is_object() || !overrides.is_object()) return nullptr;
  if (!overrides.empty()) override_in_vllm(checkpoints, overrides, false);
  if (settings.value("disable_sliding_window", Json()) == true)
    disable_vllm_window(checkpoints, settings.value("max_model_len", Json()));
  return checkpoints;
}

Json config_in_sglang(Json checkpoints, const Json& settings) {
  if (!checkpoints.is_object() || !text_at(settings, "/decrypted_config_file").empty())
    return nullptr;
  const std::string text = text_at(settings, "/json_model_override_args");
  const Json overrides = text.empty() ? Json() : parse_python_json(text, "its overrides");
  if (overrides.is_object() && !overrides.empty())
    override_in_sglang(checkpoints, overrides, false);
  return checkpoints;
}

}  // namespace weightsync
