// Reconstructs the model config that vLLM or SGLang runs with. Neither engine reports it, so it is
// built the way they build it: from the checkpoint's config.json and the overrides that the engine
// was started with.
#pragma once

#include "sync/base/json.h"

namespace weightsync {

/// `settings` is vLLM's model config from /server_info. Returns null if the overrides are a
/// function, which vLLM's Python API allows.
Json config_in_vllm(Json checkpoint_config, const Json& settings);

/// `settings` is SGLang's answer to /server_info. Returns null if SGLang reads another file in
/// place of config.json.
Json config_in_sglang(Json checkpoint_config, const Json& settings);

}  // namespace weightsync
