#include "trainer_side/plan/fp8_scales.h"

#include "sync/base/error.h"

namespace weightsync::trainer_side {
namespace {

constexpr int64_t kBlockSide = 128;
constexpr const char* kOfBlocks = "_scale_inv";
constexpr const char* kOfChannels = "_scale";

bool can_have_scales(const TensorInfo& info) {
  return is_castable(info.dtype) && info.shape.size() >= 2 && info.count() > 0;
}

Blocks blocks_in(const Shape& shape, bool per_channel) {
  const int64_t rows = shape[shape.size() - 2];
  return {rows, shape.back(), per_channel ? 1 : kBlockSide,
          per_channel ? shape.back() : kBlockSide};
}

Shape shape_of_scales(Shape shape, bool per_channel) {
  const Blocks blocks = blocks_in(shape, per_channel);
  shape[shape.size() - 2] = blocks.bands();
  shape.back() = blocks.across();
  return shape;
}

}  // namespace

Scales scales_among(const Manifest& engine, const Manifest& trainer) {
  Scales scales;
  if (std::ranges::find(engine, DType::kF8E4M3, &TensorInfo::dtype) == engine.end()) return scales;
  const auto slots = positions_of(engine);
  for (const TensorInfo& weight : trainer) {
    for (const std::string& name : weight.names) {
      const auto slot = slots.find(name);
      if (!can_have_scales(weight) || slot == slots.end() ||
          engine[slot->second].dtype != DType::kF8E4M3)
        continue;
      for (const char* suffix : {kOfChannels, kOfBlocks}) {
        const auto found = slots.find(name + suffix);
        if (found == slots.end()) continue;
        scales[name] = {{found->first}, engine[found->second].shape, engine[found->second].dtype};
      }
    }
  }
  return scales;
}

Scales scales_of_linears(const Manifest& trainer, const SharedConversions& conversions,
                         bool per_channel) {
  Scales scales;
  for (const TensorInfo& weight : trainer) {
    const auto is_linear = [&](const std::string& name) {
      return conversions->linears.contains(name);
    };
    if (!conversions || !can_have_scales(weight) || !std::ranges::all_of(weight.names, is_linear))
      continue;
    // Without a GPU, transformers assumes that all blocks of a weight have the same size.
    const Blocks blocks = blocks_in(weight.shape, per_channel);
    if ((blocks.bands() > 1 && blocks.rows % blocks.height != 0) ||
        (blocks.across() > 1 && blocks.columns % blocks.width != 0))
      continue;
    for (const std::string& name : weight.names) {
      scales[name] = {{name + (per_channel ? kOfChannels : kOfBlocks)},
                      shape_of_scales(weight.shape, per_channel)};
    }
  }
  if (scales.empty())
    throw Error(
        "FP8 is for a module's linear layers, and in blocks for those whose sides are multiples of "
        "128. This model has none");
  return scales;
}

std::optional<TensorInfo> scales_for(const TensorInfo& weight, const Scales& scales) {
  std::optional<TensorInfo> all;
  for (const std::string& name : weight.names) {
    const auto found = scales.find(name);
    if (found == scales.end()) continue;
    const TensorInfo& own = found->second;
    // Scales are marked as buffers, so that they keep the engine's dtype whatever the dtype option
    // says.
    if (!all) all = {{}, own.shape, own.dtype, Role::kBuffer, weight.is_kept};
    all->names.push_back(own.name());
  }
  return all;
}

Blocks blocks_of(const TensorInfo& weight, const TensorInfo& scales) {
  for (const bool per_channel : {false, true}) {
    if (scales.shape == shape_of_scales(weight.shape, per_channel) &&
        (scales.dtype == DType::kF32 || scales.dtype == DType::kBF16))
      return blocks_in(weight.shape, per_channel);
  }
  throw Error(Error::kMismatch,
              cat(scales.name(), " is ", name_of(scales.dtype), " ", to_string(scales.shape),
                  " in the engine, for a weight of ", to_string(weight.shape),
                  ". FP8's scales must be F32 or BF16, and for blocks of 128 by 128 or for rows"));
}

}  // namespace weightsync::trainer_side
