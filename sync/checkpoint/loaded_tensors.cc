#include "sync/checkpoint/loaded_tensors.h"

#include <algorithm>
#include <array>
#include <cstdlib>

namespace weightsync {
namespace {

// Matches buffers that models now compute.
bool is_obsolete(const std::string& name) {
  return std::ranges::any_of(
      std::array{".inv_freq", ".position_ids", ".attn.bias", ".masked_bias", ".attention.bias"},
      [&](const char* end) { return name.ends_with(end); });
}

bool is_of_draft(const std::string& name, int64_t layers) {
  if (("." + name).find(".mtp.") != std::string::npos || name.starts_with("model.mtp_"))
    return true;
  const auto is_past_the_last = [&](std::string_view list) {
    return name.starts_with(list) && std::strtoll(&name[list.size()], nullptr, 10) >= layers;
  };
  return layers > 0 &&
         (is_past_the_last("model.layers.") || is_past_the_last("model.language_model.layers."));
}

// Some checkpoints were saved from the model without its head.
std::string prefix_lacking_in(const Manifest& tensors) {
  for (const TensorInfo& info : tensors) {
    if (info.name().starts_with("h.0.")) return "transformer.";
    if (info.name().starts_with("layers.0.") || info.name().starts_with("decoder.layers.0."))
      return "model.";
  }
  return "";
}

bool is_scales(const std::string& name) {
  return name.ends_with("_scale") || name.ends_with("_scale_inv");
}

// Matches MoE routers and the decays of state-space layers, which engines keep in fp32 whatever the
// model's dtype. An engine that does not casts them as it loads.
bool may_be_held_in_fp32(const std::string& name) {
  return std::ranges::any_of(std::array{".gate.weight", ".router.weight",
                                        ".e_score_correction_bias", ".expert_bias", ".A_log"},
                             [&](const char* end) { return name.ends_with(end); });
}

DType commonest_dtype(const Manifest& tensors) {
  std::map<DType, int64_t> counts{{DType::kBF16, 0}};
  for (const TensorInfo& info : tensors) {
    if (is_castable(info.dtype) && !is_scales(info.name())) counts[info.dtype] += info.count();
  }
  return std::ranges::max_element(counts, {}, [](const auto& pair) { return pair.second; })->first;
}

// The loader skips a tied lm_head, so the head's values must equal those of the embeddings.
void tie_head(LoadedTensors& loaded) {
  Manifest& tensors = loaded.tensors;
  const auto head = std::ranges::find_if(
      tensors, [](const TensorInfo& info) { return info.name().ends_with("lm_head.weight"); });
  if (head == tensors.end()) return;
  const auto embeddings = std::ranges::find_if(tensors, [&](const TensorInfo& info) {
    return &info != &*head && info.shape == head->shape && info.dtype == head->dtype;
  });
  if (embeddings == tensors.end()) return;
  embeddings->names.push_back(head->name());
  loaded.positions.erase(loaded.positions.begin() + (head - tensors.begin()));
  tensors.erase(head);
}

}  // namespace

LoadedTensors loaded_tensors(const CheckpointFolder& folder, const LoadSettings& settings) {
  const std::string prefix = settings.has_head ? prefix_lacking_in(folder.tensors) : "";
  const DType commonest = commonest_dtype(folder.tensors);
  LoadedTensors loaded;
  for (size_t i = 0; i < folder.tensors.size(); ++i) {
    TensorInfo info = folder.tensors[i];
    info.names = {(info.name().starts_with("lm_head.") ? "" : prefix) + info.name()};
    if (is_obsolete(info.name())) continue;
    const bool stays_fp32 = info.dtype == DType::kF32 && may_be_held_in_fp32(info.name());
    if (info.dtype == commonest && !is_scales(info.name()) && !stays_fp32) {
      info.dtype = settings.dtype.value_or(commonest);
      info.role = Role::kUnknown;
    } else {
      info.role = Role::kBuffer;  // a buffer keeps its dtype despite the trainer's dtype option
    }
    info.is_optional = is_of_draft(info.name(), settings.layers);
    if (info.is_optional) {
      loaded.draft.push_back(std::move(info));
      continue;
    }
    loaded.tensors.push_back(std::move(info));
    loaded.positions.push_back(i);
  }
  if (settings.ties_head) tie_head(loaded);
  return loaded;
}

}  // namespace weightsync
