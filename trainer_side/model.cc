#include "trainer_side/model.h"

#include <algorithm>
#include <cmath>

#include "sync/error.h"

namespace weightsync::trainer_side {
namespace {

void add_to(Hasher& hasher, const Holding& holding) {
  const auto& [names, shape, dtype, role] = holding.info;
  hasher.add(names.size()).add(shape.size());
  for (const std::string& name : names) hasher.add(name);
  for (const int64_t extent : shape) hasher.add(extent);
  hasher.add(static_cast<uint64_t>(dtype)).add(static_cast<uint64_t>(role));
  hasher.add(holding.sharding.axis).add(holding.sharding.offset).add(holding.sharding.chunk);
  hasher.add(holding.replicas_agree ? 1 : 0).add(holding.sharding.stated ? 1 : 0);
}

void check_holding(const Holding& holding, const Model& model) {
  const std::string& name = holding.info.name();
  const Sharding& sharding = holding.sharding;
  if (sharding.axis < 0 || sharding.axis >= kMostAxes || sharding.offset < 0 || sharding.chunk < 0)
    throw Error(cat(name, " is sharded in a way that weightsync does not know"));
  if (const auto& range = sharding.stated;
      range && (range->first < 0 || range->count > holding.info.count() - range->first)) {
    throw Error(Error::kMismatch,
                cat("a shard of ", range->count, " elements from element ", range->first,
                    " falls outside ", name, " ", to_string(holding.info.shape)));
  }
  require_usable(holding.view, name);
  if (holding.view.count() > 0 && holding.view.device != model.device) {
    throw Error(cat(name, " is on ", holding.view.device.name(), ", and the model on ",
                    model.device.name(), ". Each rank must keep its part of the model on one GPU"));
  }
  if (model.device.is_gpu() && !holding.view.is_contiguous())
    throw Error(cat(name, " must be contiguous, as it is on a GPU"));
  const int64_t expected = sharding.held(holding.info.count(), model.positions).count;
  if (holding.view.count() != expected || holding.view.dtype != holding.info.dtype) {
    throw Error(cat("this rank holds ", holding.view.count(), " ", name_of(holding.view.dtype),
                    " elements of ", name, ", where its sharding gives it ", expected, " ",
                    name_of(holding.info.dtype)));
  }
}

void check_adapter(const TensorInfo& weight, const Adapter& adapter) {
  const TensorInfo& a = adapter.a.info;
  const TensorInfo& b = adapter.b.info;
  const bool fits = a.shape.size() == 2 && b.shape.size() == 2 && a.shape[0] == b.shape[1] &&
                    weight.shape == (adapter.transposed ? Shape{a.shape[1], b.shape[0]}
                                                        : Shape{b.shape[0], a.shape[1]});
  if (!fits) {
    throw Error(cat("the LoRA factors ", to_string(a.shape), " and ", to_string(b.shape),
                    " do not fit ", weight.name(), " ", to_string(weight.shape)));
  }
  for (const TensorInfo* info : {&weight, &a, &b}) {
    if (!is_castable(info->dtype)) {
      throw Error(cat(info->name(), " is ", name_of(info->dtype),
                      ", and LoRA is merged only in F32, BF16 and F16"));
    }
  }
  if (!std::isfinite(adapter.scale))
    throw Error(Error::kNonFinite, cat("the LoRA scale of ", weight.name(), " is not finite"));
}

}  // namespace

Range Sharding::held(int64_t count, const Positions& positions) const {
  if (stated) return *stated;
  if (replicated()) return {0, count};
  const int64_t start = positions[axis] * chunk - offset;
  const int64_t first = std::clamp<int64_t>(start, 0, count);
  return {first, std::clamp<int64_t>(start + chunk, 0, count) - first};
}

Manifest Model::manifest() const {
  Manifest manifest;
  manifest.reserve(tensors.size());
  for (const ModelTensor& tensor : tensors) manifest.push_back(tensor.info);
  return manifest;
}

std::string Model::structure_hash() const {
  Hasher hasher;
  for (const ModelTensor& tensor : tensors) {
    add_to(hasher, tensor);
    if (!tensor.adapter) continue;
    hasher.add(tensor.adapter->transposed ? 1 : 0);
    add_to(hasher, tensor.adapter->a);
    add_to(hasher, tensor.adapter->b);
  }
  return hasher.hex();
}

void Model::check() const {
  if (tensors.empty()) throw Error("the model has no tensors");
  check_names(manifest());
  for (const ModelTensor& tensor : tensors) {
    check_holding(tensor, *this);
    if (!tensor.adapter) continue;
    check_holding(tensor.adapter->a, *this);
    check_holding(tensor.adapter->b, *this);
    check_adapter(tensor.info, *tensor.adapter);
  }
}

}  // namespace weightsync::trainer_side
