// What the settings of Hugging Face configs mean: how releases of transformers spell them, and
// which of them shape a forward pass in eval mode. Each function takes one level of a config.
#pragma once

#include "sync/base/json.h"

namespace weightsync {

constexpr const char* kRope = "rope_parameters";

/// Rewrites the settings that have several spellings in that of transformers 5.
void respell(Json& settings);

/// Whether the setting leaves the logits as they are, in a model of this type, whatever its value.
bool is_inert(const std::string& setting, const std::string& model_type);

/// Likewise, but only for transformers' own forward pass.
bool is_unread_by_transformers(const std::string& setting, const std::string& model_type);

/// Is equal for types of model that compute the same under the same settings.
std::string architecture_of(const std::string& model_type);

/// Resets the settings that are switched off by others, such as a window that no layer uses.
void reset_unused(Json& settings);

}  // namespace weightsync
