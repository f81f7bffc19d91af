// Knowledge about the settings of Hugging Face configs: how releases of transformers spell them,
// and which of them affect a forward pass in eval mode. Each function works on one nesting level of
// a config.
#pragma once

#include "sync/base/json.h"

namespace weightsync {

constexpr const char* kRope = "rope_parameters";

/// Normalises the settings that have several spellings to the spelling of transformers 5.
void normalise_spelling(Json& settings);

/// Returns whether no value of the setting changes the logits of a model of this type.
bool is_inert(const std::string& setting, const std::string& model_type);

/// Like `is_inert`, but only for transformers' own forward pass. Other engines may read the
/// setting.
bool is_unread_by_transformers(const std::string& setting, const std::string& model_type);

/// Returns a name that is equal for model types that compute the same under the same settings.
std::string architecture_of(const std::string& model_type);

/// Resets the settings that other settings switch off, such as a sliding window that no layer uses.
void reset_unused(Json& settings);

}  // namespace weightsync
