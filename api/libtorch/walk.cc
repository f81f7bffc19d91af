#include "api/libtorch/walk.h"

#include <torch/nn/module.h>

#include <set>

#include "sync/base/error.h"
#include "sync/model/names.h"

namespace weightsync::libtorch {
namespace {

// Module::named_parameters would build a dictionary at every level.
void visit(const torch::nn::Module& module, const std::string& prefix,
           std::vector<FoundTensor>& found) {
  for (const auto& item : module.named_parameters(false))
    found.push_back({prefix + item.key(), item.value(), Role::kParameter});
  for (const auto& item : module.named_buffers(false))
    found.push_back({prefix + item.key(), item.value(), Role::kBuffer});
  for (const auto& child : module.named_children())
    visit(*child.value(), prefix + child.key() + ".", found);
}

std::vector<FoundTensor> tensors_of(const Model& model) {
  std::vector<FoundTensor> found;
  if (model.module) visit(*model.module, "", found);
  for (const auto& [name, tensor] : model.tensors) {
    if (!tensor.defined()) throw Error(cat(name, " is an undefined tensor"));
    // A sharded tensor's role is left unknown: an empty shard may be a placeholder without
    // requires_grad, and the role must be the same on all ranks.
    const bool is_trained = tensor.requires_grad() && !model.shards.contains(name);
    found.push_back({name, tensor, is_trained ? Role::kParameter : Role::kUnknown});
  }
  return found;
}

}  // namespace

std::vector<Entry> walk(const Model& model) {
  std::vector<FoundTensor> all = tensors_of(model);
  std::unordered_map<std::string_view, FoundTensor*> by_name;
  for (FoundTensor& found : all) {
    if (!by_name.emplace(found.name, &found).second)
      throw Error(Error::kMismatch, cat("two tensors are named ", found.name));
  }
  const auto find = [&](const std::string& name, const char* list) -> FoundTensor& {
    if (const auto at = by_name.find(name); at != by_name.end()) return *at->second;
    throw Error(Error::kMismatch, cat(name, " is among the model's ", list, ", but not among its ",
                                      "tensors. Give the name with its wrappers' segments"));
  };
  for (const auto& [name, shard] : model.shards) find(name, "shards").shard = &shard;
  for (const std::string& name : model.ignored) find(name, "ignored names");
  std::set<const FoundTensor*> factors;
  for (const auto& [name, lora] : model.adapters) {
    find(name, "adapters");
    if (!lora.scale) throw Error(cat("the adapter of ", name, " needs a scale, such as alpha / r"));
    factors.insert({&find(lora.a, "adapters"), &find(lora.b, "adapters")});
  }

  std::vector<Entry> entries;
  std::vector<std::string> keys;
  for (const FoundTensor& found : all) {
    if (model.ignored.contains(found.name)) continue;
    const auto adapter = model.adapters.find(found.name);
    if (factors.contains(&found)) {
      if (adapter == model.adapters.end()) continue;
      throw Error(cat(found.name, " is given both as a LoRA factor and as a weight"));
    }
    Entry& entry = entries.emplace_back(Entry{found});
    keys.push_back(found.name);
    if (adapter == model.adapters.end()) continue;
    entry.lora = &adapter->second;
    entry.a = *by_name[entry.lora->a];
    entry.b = *by_name[entry.lora->b];
  }
  const std::vector<std::string> names =
      clean_names(keys, "In a trainer, list it among the model's adapters; an engine needs none.");
  std::vector<Entry> kept;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (names[i].empty() && !keys[i].empty()) continue;  // replaced by a copy that is trained
    kept.push_back(std::move(entries[i]));
    kept.back().name = names[i];
  }
  return kept;
}

std::optional<DType> dtype_of(at::ScalarType type) {
  static const std::map<at::ScalarType, DType> kDTypes{{at::kFloat, DType::kF32},
                                                       {at::kBFloat16, DType::kBF16},
                                                       {at::kHalf, DType::kF16},
                                                       {at::kDouble, DType::kF64},
                                                       {at::kFloat8_e4m3fn, DType::kF8E4M3},
                                                       {at::kFloat8_e5m2, DType::kF8E5M2},
                                                       {at::kFloat8_e4m3fnuz, DType::kF8E4M3Fnuz},
                                                       {at::kFloat8_e5m2fnuz, DType::kF8E5M2Fnuz},
                                                       {at::kComplexFloat, DType::kC64},
                                                       {at::kBool, DType::kBool},
                                                       {at::kByte, DType::kU8},
                                                       {at::kChar, DType::kI8},
                                                       {at::kUInt16, DType::kU16},
                                                       {at::kShort, DType::kI16},
                                                       {at::kUInt32, DType::kU32},
                                                       {at::kInt, DType::kI32},
                                                       {at::kUInt64, DType::kU64},
                                                       {at::kLong, DType::kI64}};
  const auto found = kDTypes.find(type);
  return found != kDTypes.end() ? std::optional(found->second) : std::nullopt;
}

TensorView view_of(const at::Tensor& tensor, const std::string& name) {
  const std::optional<DType> dtype = dtype_of(tensor.scalar_type());
  if (!dtype) {
    throw Error(
        cat(name, " has the dtype ", tensor.scalar_type(), ", which weightsync does not support"));
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_neg() || tensor.is_conj())
    throw Error(cat(name, " is sparse, or a negated or conjugated view; make it a dense tensor"));
  if (!tensor.is_cpu() && !tensor.is_cuda())
    throw Error(cat(name, " is on the ", tensor.device(), " device, which weightsync cannot read"));
  if (tensor.numel() > 0 && (!tensor.has_storage() || tensor.storage().nbytes() == 0))
    throw Error(cat(name, " has no memory: its storage was freed"));
  return {
      static_cast<std::byte*>(tensor.data_ptr()), *dtype, tensor.sizes().vec(),
      tensor.strides().vec(),
      tensor.is_cuda() ? Device{Device::kCuda, static_cast<int>(tensor.get_device())} : Device{}};
}

}  // namespace weightsync::libtorch
