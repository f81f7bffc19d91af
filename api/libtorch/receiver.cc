#include "server_side/receiver.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include "api/libtorch/group.h"
#include "api/libtorch/trainer_storages.h"
#include "api/libtorch/walk.h"
#include "api/placed.h"

namespace weightsync::libtorch {
namespace {

using server_side::WeightBuffer;
using Tensors = std::vector<at::Tensor>;

std::vector<Slot> slots_of(const std::vector<Entry>& entries) {
  std::vector<Slot> slots;
  slots.reserve(entries.size());
  for (const Entry& entry : entries) {
    const auto [data, dtype, extents, strides, device] = view_of(entry.tensor, entry.name);
    Slot& slot = slots.emplace_back(Slot{entry.name, extents, {}, dtype, device, data, strides});
    if (entry.shard == nullptr) continue;
    if (entry.shard->flat_offset)
      throw Error(cat("an engine's shard of ", entry.name, " needs offsets, not a flat_offset"));
    slot.shape = entry.shard->shape;
    slot.region = {entry.shard->offsets, extents};
  }
  return slots;
}

// Implements EngineHooks for a LibTorch model. It walks the model again at each call, so that it
// never fills tensors that the model no longer has.
class Engine {
 public:
  /// Unless `must_flip` is set, `flip` asks for a copy while something holds a view of a weight.
  Engine(Model model, bool must_flip)
      : model_(std::move(model)), initial_(slots_of(walk(model_))), must_flip_(must_flip) {}

  const Placed& initial() const { return initial_; }
  server_side::SharedViews locate() const {
    return server_side::share_views(current().second.views);
  }

  /// Builds a tensor over the buffer for each slot.
  std::shared_ptr<void> prepare(const WeightBuffer& buffer) const {
    const auto [entries, placed] = current();
    const auto prepared = std::make_shared<Tensors>(placed.views.size());
    for (size_t i = 0; i < entries.size(); ++i) {
      const at::Tensor& old = entries[i].tensor;
      const size_t slot = placed.positions[i];
      const c10::InferenceMode alike(old.is_inference());
      (*prepared)[slot] = old.numel() == 0
                              ? old
                              : at::from_blob(
                                    buffer.memory->data() + buffer.offsets[slot], old.sizes(),
                                    [memory = buffer.memory](void* /*data*/) {}, old.options());
    }
    return prepared;
  }

  /// See EngineHooks::flip.
  std::shared_ptr<void> flip(const WeightBuffer& buffer) {
    const auto [entries, placed] = current();
    if (!must_flip_ && is_viewed(entries) && std::ranges::none_of(entries, is_shared_with_trainer))
      return nullptr;
    served_ = *static_cast<const Tensors*>(buffer.tensors.get());
    const auto outgoing = std::make_shared<std::vector<c10::Storage>>();
    for (size_t i = 0; i < entries.size(); ++i) {
      const at::Tensor& tensor = entries[i].tensor;
      outgoing->push_back(tensor.storage());
      if (tensor.numel() > 0) tensor.set_data(served_[placed.positions[i]]);
    }
    bump_versions(entries);
    return outgoing;
  }

  void after_write() const { bump_versions(walk(model_)); }

 private:
  // Bumps the version counters as an in-place write does, so that anything derived from a tensor is
  // seen to be stale.
  static void bump_versions(const std::vector<Entry>& entries) {
    for (const Entry& entry : entries) {
      if (!entry.tensor.is_inference()) entry.tensor.unsafeGetTensorImpl()->bump_version();
    }
  }

  static bool is_shared_with_trainer(const Entry& entry) {
    return TrainerStorages::any_has(entry.tensor.storage().unsafeGetStorageImpl());
  }

  // Whether any weight's storage has users besides the model's tensors and `served_`.
  bool is_viewed(const std::vector<Entry>& entries) const {
    std::map<const c10::StorageImpl*, std::set<const c10::TensorImpl*>> known;
    const auto add = [&](const at::Tensor& tensor) {
      known[tensor.storage().unsafeGetStorageImpl()].insert(tensor.unsafeGetTensorImpl());
    };
    std::ranges::for_each(served_, add);
    std::ranges::for_each(entries, add, &Entry::tensor);
    return std::ranges::any_of(entries, [&](const Entry& entry) {
      const c10::Storage& storage = entry.tensor.storage();
      return entry.tensor.numel() > 0 &&
             storage.use_count() > known[storage.unsafeGetStorageImpl()].size();
    });
  }

  std::pair<std::vector<Entry>, Placed> current() const {
    std::vector<Entry> entries = walk(model_);
    Placed placed(slots_of(entries));
    const Manifest& was = initial_.slot_regions.tensors;
    if (!std::ranges::equal(placed.slot_regions.tensors, was, {}, &TensorInfo::names,
                            &TensorInfo::names)) {
      throw Error(
          "the engine's model has gained, lost or untied tensors; create its Receiver again");
    }
    return {std::move(entries), std::move(placed)};
  }

  const Model model_;
  const Placed initial_;
  const bool must_flip_;
  Tensors served_;  // the tensors that the last flip pointed the model at
};

// Returns the first entry that is a view of another tensor, or null. A flip would leave that other
// tensor on the old weights.
const Entry* first_view(const std::vector<Entry>& entries) {
  const auto found = std::ranges::find_if(entries, [](const Entry& entry) {
    const at::Tensor& tensor = entry.tensor;
    return tensor.numel() > 0 && (tensor.is_view() || tensor.storage().nbytes() > tensor.nbytes());
  });
  return found != entries.end() ? &*found : nullptr;
}

server_side::EngineModel declare(const Model& model, std::optional<SwapMode> chosen) {
  if (!model.adapters.empty())
    throw Error("an engine's model must have no adapters, as the weights arrive merged");
  const auto engine = std::make_shared<Engine>(model, chosen == SwapMode::kFlip);
  const bool is_on_cpu =
      std::ranges::none_of(engine->initial().views, &Device::is_gpu, &TensorView::device);
  const std::vector<Entry> entries = walk(model);
  const Entry* view = first_view(entries);
  if (chosen == SwapMode::kFlip && view != nullptr) {
    throw Error(cat("a flip cannot move ", view->name,
                    ", which is a view of another tensor. Use the swap mode copy or in_place"));
  }
  const bool flips = view == nullptr && model.tensors.empty() && model.shards.empty() && is_on_cpu;
  const SwapMode swap = chosen.value_or(flips ? SwapMode::kFlip : SwapMode::kCopy);
  return {.slot_regions = engine->initial().slot_regions,
          .hooks = {.locate =
                        [engine](bool /*is_paused*/) {
                          return in_torch([&] { return engine->locate(); });
                        },
                    .prepare =
                        [engine](const WeightBuffer& buffer) {
                          return in_torch([&] { return engine->prepare(buffer); });
                        },
                    .flip =
                        [engine](const WeightBuffer& buffer) {
                          return in_torch([&] { return engine->flip(buffer); });
                        },
                    .after_write = [engine] { in_torch([&] { engine->after_write(); }); }},
          .swap = swap,
          .is_user_placed = swap != SwapMode::kFlip};
}

std::shared_ptr<server_side::Receiver> start(const Model& model, ReceiverOptions options,
                                             const std::shared_ptr<Group>& group) {
  if (group)
    options.workers = {
        .rank = group->rank(), .count = group->size(), .timeout = options.workers.timeout};
  return std::make_shared<server_side::Receiver>(
      [&] { return in_torch([&] { return declare(model, options.swap); }); }, options,
      server_side::ServerOptions{.group = group});
}

}  // namespace

Receiver::Receiver(const Model& model, const ReceiverOptions& options)
    : weightsync::Receiver(start(model, options, nullptr)) {}

Receiver::Receiver(const Model& model, const ReceiverOptions& options,
                   const c10::intrusive_ptr<torch::CustomClassHolder>& group)
    : weightsync::Receiver(
          start(model, options,
                group_for(group, options.workers.timeout, gpu_of([&] { return model; })))) {}

}  // namespace weightsync::libtorch
