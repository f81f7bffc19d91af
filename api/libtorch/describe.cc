#include "api/libtorch/describe.h"

#include "api/libtorch/stream.h"
#include "api/libtorch/walk.h"
#include "sync/base/error.h"

namespace weightsync::libtorch {
namespace {

using trainer_side::LocalTensor;
using trainer_side::ModelTensor;
using trainer_side::StatedShard;

StatedShard stated_shard_of(const Shard& shard, const TensorView& view, const std::string& name) {
  const int64_t count = view.count();
  if (count == 0) return {};
  if (shard.flat_offset && !shard.offsets.empty())
    throw Error(cat("the shard of ", name, " has both offsets and a flat_offset"));
  if (shard.flat_offset) return {{*shard.flat_offset, count}};
  return trainer_side::stated_box(name, shard.shape, {shard.offsets, view.shape});
}

// Returns the device that holds most of the model. Other tensors are copied there.
at::Device main_device_of(const std::vector<Entry>& entries) {
  std::optional<at::Device> gpu_device;
  int64_t gpu_surplus = 0;  // elements on the GPU, minus those on the CPU
  for (const Entry& entry : entries) {
    const at::Device device = entry.tensor.device();
    if (entry.tensor.numel() == 0 && !device.is_cuda()) continue;
    const int64_t count =
        entry.shard != nullptr ? element_count(entry.shard->shape) : entry.tensor.numel();
    gpu_surplus += device.is_cuda() ? count : -count;
    if (device.is_cuda() && gpu_device.value_or(device) != device) {
      throw Error(cat(entry.name, " is on ", device, ", and other tensors on ", *gpu_device,
                      ". Each rank must keep its part of the model on one GPU"));
    }
    if (device.is_cuda()) gpu_device = device;
  }
  return gpu_surplus > 0 ? *gpu_device : at::Device(at::kCPU);
}

LocalTensor local_tensor_of(const FoundTensor& found, at::Device main_device,
                            std::vector<at::Tensor>& alive) {
  TensorView view = view_of(found.tensor, found.name);
  alive.push_back(found.tensor);
  if (found.tensor.device() != main_device || (main_device.is_cuda() && !view.is_contiguous())) {
    alive.push_back(found.tensor.detach().to(main_device).contiguous());
    view = view_of(alive.back(), found.name);
  }
  LocalTensor local{.info = {{found.name}, view.shape, view.dtype, found.role},
                    .replicas_agree = found.role == Role::kParameter,
                    .view = view};
  if (found.shard == nullptr) return local;
  local.info.shape = found.shard->shape;
  local.sharding.stated = stated_shard_of(*found.shard, view, found.name);
  return local;
}

// Whether both names refer to one tensor. The answer is the same on all ranks, even where a shard
// is empty and has no address.
bool is_same(const FoundTensor& a, const FoundTensor& b) {
  if (a.shard == nullptr && b.shard == nullptr) {
    return a.tensor.is_same(b.tensor) ||
           (a.tensor.numel() > 0 && view_of(a.tensor, a.name) == view_of(b.tensor, b.name));
  }
  return a.shard != nullptr && b.shard != nullptr && a.tensor.is_same(b.tensor) &&
         a.shard->shape == b.shard->shape && a.shard->offsets == b.shard->offsets &&
         a.shard->flat_offset == b.shard->flat_offset;
}

// An adapter on one of two tied weights unties them.
bool are_tied(const Entry& a, const Entry& b) {
  if (!is_same(a, b) || (a.lora == nullptr) != (b.lora == nullptr)) return false;
  return a.lora == nullptr ||
         (is_same(a.a, b.a) && is_same(a.b, b.b) && a.lora->scale == b.lora->scale &&
          a.lora->transposed == b.lora->transposed);
}

}  // namespace

trainer_side::Model describe(const Model& model, std::vector<at::Tensor>& alive) {
  const std::vector<Entry> entries = walk(model);
  for (const auto& [name, shard] : model.shards) require_possible(shard.shape, name);
  const at::Device main_device = main_device_of(entries);
  trainer_side::Model described;
  std::multimap<const void*, std::pair<const Entry*, size_t>> by_address;
  for (const Entry& entry : entries) {
    const void* address = view_of(entry.tensor, entry.name).data;
    const auto [begin, end] = by_address.equal_range(address);
    const auto tied = std::find_if(
        begin, end, [&](const auto& other) { return are_tied(*other.second.first, entry); });
    if (tied != end) {
      described.tensors[tied->second.second].info.names.push_back(entry.name);
      continue;
    }
    by_address.emplace(address, std::pair(&entry, described.tensors.size()));
    ModelTensor& tensor =
        described.tensors.emplace_back(ModelTensor{local_tensor_of(entry, main_device, alive)});
    if (entry.lora == nullptr) continue;
    tensor.adapters = {{local_tensor_of(entry.a, main_device, alive),
                        local_tensor_of(entry.b, main_device, alive), entry.lora->transposed,
                        *entry.lora->scale}};
  }
  if (!main_device.is_cuda()) return described;
  described.device = {Device::kCuda, main_device.index()};
  described.stream = current_stream(described.device.index);
  return described;
}

}  // namespace weightsync::libtorch
