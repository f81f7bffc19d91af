#include "sync/model/version_tensors.h"

namespace weightsync {
namespace {

void require_same_wrappers(const SharedConversions& ours, const SharedConversions& theirs) {
  const auto is_module = [](const SharedConversions& side) {
    return side && side->holder == Conversions::kModule;
  };
  if (!is_module(ours) || !is_module(theirs)) return;
  for (const SharedConversions& side : {ours, theirs}) {
    for (const auto& [name, settings] : side->wrappers) {
      if (ours->wrappers.contains(name) && theirs->wrappers.contains(name) &&
          ours->wrappers.at(name) == theirs->wrappers.at(name))
        continue;
      throw Error(Error::kMismatch,
                  cat(name,
                      " is not wrapped in the engine as it is in the trainer, so the two "
                      "would compute different things. Wrap it alike, and give both wrappers="));
    }
  }
}

}  // namespace

void match_engines(const Manifest& manifest, const SharedConversions& conversions,
                   std::span<PlannedEngine* const> engines) {
  for (size_t i = 0; i < engines.size(); ++i) {
    try {
      require_same_wrappers(conversions, engines[i]->conversions);
      engines[i]->offer(manifest);
      engines[i]->match = match_names(manifest, conversions, *engines[i]);
    } catch (const Error& error) {
      throw EngineMismatch{i, error};
    }
  }
}

void require_same_configs(const SharedConfig& config, std::span<PlannedEngine* const> engines) {
  std::set<std::string> compared;
  for (size_t i = 0; i < engines.size(); ++i) {
    try {
      if (compared.insert(config_hash(engines[i]->config)).second)
        require_same_config(config, engines[i]->config);
    } catch (const Error& error) {
      throw EngineMismatch{i, error};
    }
  }
}

void plan_for(const VersionTensors& version, std::span<PlannedEngine* const> engines) {
  match_engines(version.manifest, version.conversions, engines);
  require_same_configs(version.config, engines);
  for (size_t i = 0; i < engines.size(); ++i) {
    const PlannedEngine& engine = *engines[i];
    for (size_t slot = 0; slot < engine.tensors.size(); ++slot) {
      const size_t source = engine.match.sources[slot];
      const TensorInfo& theirs = engine.tensors[slot];
      if (source == NameMatch::kNone || version.manifest[source].dtype == theirs.dtype) continue;
      throw EngineMismatch(i, {Error::kMismatch, cat(theirs.name(), " is ", name_of(theirs.dtype),
                                                     " in the engine, but the "
                                                     "version has it in ",
                                                     name_of(version.manifest[source].dtype))});
    }
  }
}

}  // namespace weightsync
