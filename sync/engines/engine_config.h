// The config that vLLM or SGLang runs with. Neither tells it, so it is made as they make it: from
// the checkpoint's config.json, and the overrides that the engine was started with.
#pragma once

#include "sync/base/json.h"

namespace weightsync {

/// `settings` is vLLM's model config, as its /server_info has it. Gives null if a function has
/// changed the config, as vLLM's Python API allows.
Json config_in_vllm(Json checkpoints, const Json& settings);

/// `settings` is SGLang's answer to /server_info. Gives null if another file replaces config.json.
Json config_in_sglang(Json checkpoints, const Json& settings);

}  // namespace weightsync
