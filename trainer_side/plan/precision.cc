#include "trainer_side/plan/precision.h"

namespace weightsync::trainer_side {
namespace {

std::optional<DType> commonest_castable(const Manifest& tensors) {
  std::map<DType, int64_t> elements;
  for (const TensorInfo& info : tensors) {
    if (is_castable(info.dtype)) elements[info.dtype] += info.count();
  }
  if (elements.empty()) return std::nullopt;
  return std::ranges::max_element(elements, {}, [](const auto& pair) { return pair.second; })
      ->first;
}

}  // namespace

std::optional<DType> commonest_dtype_in(const VersionSchema& schema) {
  Manifest dense;
  for (size_t i = 0; i < schema.manifest.size(); ++i) {
    if (i == 0 || !schema.has_scales(i - 1)) dense.push_back(schema.manifest[i]);
  }
  return commonest_castable(dense);
}

std::set<size_t> kept_in_fp32(const Model& model, const VersionSchema& schema,
                              std::optional<DType> dtype) {
  std::set<size_t> kept;
  if (!dtype || dtype == DType::kF32) return kept;
  const bool is_stated = model.conversions && model.conversions->in_fp32.contains(*dtype);
  if (!is_stated && commonest_castable(model.manifest()) == DType::kF32) return kept;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const TensorInfo& info = model.tensors[i].info;
    const bool stays = is_stated ? model.conversions->in_fp32.at(*dtype).contains(info.name())
                                 : info.dtype == DType::kF32;
    if (!stays) continue;
    for (const VersionSchema::Use& use : schema.uses[i]) kept.insert(use.target);
  }
  return kept;
}

}  // namespace weightsync::trainer_side
