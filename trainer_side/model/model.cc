#include "trainer_side/model/model.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "sync/base/error.h"
#include "sync/gpu/usable_view.h"

namespace weightsync::trainer_side {
namespace {

void add_to(Hasher& hasher, const LocalTensor& local) {
  add_info(hasher, local.info);
  hasher.add(local.sharding.axis).add(local.sharding.offset).add(local.sharding.chunk);
  hasher.add(local.replicas_agree ? 1 : 0).add(local.sharding.stated ? 1 : 0);
  for (const auto& [axis, dimension, packs, parts] : local.sharding.splits)
    hasher.add(axis).add(dimension).add(packs).add(parts);
}

bool is_known(const Sharding& sharding, const Shape& shape) {
  const auto is_axis = [](int axis) { return axis >= 0 && axis < kMostAxes; };
  return is_axis(sharding.axis) && sharding.offset >= 0 && sharding.chunk >= 0 &&
         std::ranges::all_of(sharding.splits, [&](const Split& split) {
           return is_axis(split.axis) && split.dimension >= 0 &&
                  split.dimension < std::ssize(shape) && split.packs > 0 && split.parts > 0;
         });
}

// For a quantised tensor, `per_byte` is the number of codes in each byte of the view. It is 0
// otherwise.
void check_local_tensor(const LocalTensor& local, const Model& model, int64_t per_byte = 0) {
  const std::string& name = local.info.name();
  const Sharding& sharding = local.sharding;
  if (!is_known(sharding, local.info.shape))
    throw Error(cat(name, " is sharded in a way that weightsync does not know"));
  if (const auto& range = sharding.stated;
      range && (range->first < 0 || range->count > local.info.count() - range->first)) {
    throw Error(Error::kMismatch,
                cat("a shard of ", range->count, " elements from element ", range->first,
                    " falls outside ", name, " ", to_string(local.info.shape)));
  }
  require_usable(local.view, name);
  if (local.view.count() > 0 && local.view.device != model.device) {
    throw Error(cat(name, " is on ", local.view.device.name(), ", and the model on ",
                    model.device.name(), ". Each rank must keep its part of the model on one GPU"));
  }
  if (model.device.is_gpu() && !local.view.is_contiguous())
    throw Error(cat(name, " must be contiguous, as it is on a GPU"));
  const int64_t expected = sharding.held(local.info.shape, model.positions).elements();
  if (per_byte > 0 ? local.view.count() * per_byte < expected || !local.view.is_contiguous()
                   : local.view.count() != expected || local.view.dtype != local.info.dtype) {
    throw Error(cat("this rank holds ", local.view.count(), " ", name_of(local.view.dtype),
                    " elements of ", name, ", where its sharding gives it ", expected, " ",
                    name_of(local.info.dtype)));
  }
}

bool fits(const Adapter& adapter, const TensorInfo& weight) {
  const TensorInfo& a = adapter.a.info;
  const TensorInfo& b = adapter.b.info;
  if (a.shape.empty() || b.shape.empty() || weight.shape.empty() || a.count() == 0 ||
      b.count() == 0 || adapter.experts < 1 || a.shape[0] % adapter.experts != 0 ||
      b.count() / b.shape[0] != a.shape[0]) {
    return false;
  }
  if (adapter.magnitude &&
      (adapter.experts > 1 || adapter.magnitude->info.count() != adapter.outputs()))
    return false;
  return weight.shape == Shape{adapter.experts, adapter.rows(), adapter.columns()} ||
         (adapter.experts == 1 && weight.shape[0] == adapter.rows() &&
          weight.count() / adapter.rows() == adapter.columns());
}

void check_adapters(const ModelTensor& tensor) {
  const TensorInfo& weight = tensor.info;
  for (const Adapter& adapter : tensor.adapters) {
    const Adapter& first = tensor.adapters.front();
    if (!fits(adapter, weight) || adapter.experts != first.experts ||
        adapter.rows() != first.rows()) {
      throw Error(cat("the LoRA factors ", to_string(adapter.a.info.shape), " and ",
                      to_string(adapter.b.info.shape), " do not fit ", weight.name(), " ",
                      to_string(weight.shape)));
    }
    if (!std::isfinite(adapter.scale))
      throw Error(Error::kNonFinite, cat("the LoRA scale of ", weight.name(), " is not finite"));
  }
}

void check_tokens(const ModelTensor& tensor) {
  const Shape& shape = tensor.info.shape;
  std::set<int64_t> seen;
  for (const auto& [rows, indices] : tensor.tokens) {
    if (!tensor.adapters.empty())
      throw Error(cat(tensor.info.name(),
                      " has both LoRA and trainable tokens, which weightsync cannot merge"));
    if (shape.size() != 2 || rows.info.shape != Shape{std::ssize(indices), shape[1]})
      throw Error(cat("the trainable tokens do not fit ", tensor.info.name()));
    for (const int64_t index : indices) {
      if (index >= 0 && index < shape[0] && seen.insert(index).second) continue;
      throw Error(cat("the trainable token ", index, " of ", tensor.info.name(),
                      " is out of range, or is given twice"));
    }
  }
}

}  // namespace

void add_info(Hasher& hasher, const TensorInfo& info) {
  const auto& [names, shape, dtype, role, is_kept, is_optional] = info;
  hasher.add(names.size()).add(shape.size());
  for (const std::string& name : names) hasher.add(name);
  for (const int64_t extent : shape) hasher.add(extent);
  hasher.add(static_cast<uint64_t>(dtype)).add(static_cast<uint64_t>(role)).add(is_kept ? 1 : 0);
}

Manifest Model::manifest() const {
  Manifest manifest;
  manifest.reserve(tensors.size());
  for (const ModelTensor& tensor : tensors) manifest.push_back(tensor.info);
  return manifest;
}

std::string Model::schema_key() const {
  Hasher hasher;
  for (const ModelTensor& tensor : tensors) add_info(hasher, tensor.info);
  return hasher.hex() + (conversions ? conversions->hash : "") + config_hash(config);
}

std::string Model::structure_hash() const {
  Hasher hasher;
  for (const ModelTensor& tensor : tensors) {
    add_to(hasher, tensor);
    hasher.add(tensor.quantised ? 1 : 0);
    for_each_factor(tensor, [&](const LocalTensor& factor) { add_to(hasher, factor); });
    for (const Adapter& adapter : tensor.adapters)
      hasher.add(adapter.transposed ? 1 : 0).add(adapter.experts);
    for (const Tokens& tokens : tensor.tokens) {
      for (const int64_t index : tokens.indices) hasher.add(index);
    }
  }
  return hasher.add(conversions ? conversions->hash : "").hex();
}

void Model::check() const {
  if (tensors.empty()) throw Error("the model has no tensors");
  check_names(manifest());
  for (const ModelTensor& tensor : tensors) {
    check_local_tensor(tensor, *this, tensor.quantised ? tensor.quantised->per_byte() : 0);
    for_each_factor(tensor, [&](const LocalTensor& factor) {
      check_local_tensor(factor, *this);
      for (const TensorInfo* info : {&tensor.info, &factor.info}) {
        if (is_castable(info->dtype)) continue;
        throw Error(cat(info->name(), " is ", name_of(info->dtype),
                        ", and LoRA is merged only in F32, BF16 and F16"));
      }
    });
    check_adapters(tensor);
    check_tokens(tensor);
  }
}

}  // namespace weightsync::trainer_side
