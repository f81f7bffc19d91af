#pragma once

#include "server_side/receiver.h"
#include "tests/support/gpus.h"

namespace weightsync::server_side {

/// A real receiver over plain memory, on any device.
class TestEngine {
 public:
  TestEngine(const Manifest& tensors, Device device, ReceiverOptions options = {})
      : TestEngine(whole(tensors), device, std::move(options)) {}
  /// `scheduler` has the hooks of an engine that pauses by itself.
  TestEngine(const SlotRegions& slot_regions, Device device, ReceiverOptions options,
             const EngineHooks& scheduler = {}, Locality locality = own_locality())
      : slots(local(slot_regions)),
        buffer_(WeightBuffer::allocate(slots,
                                       [&](int64_t size) { return gpus::allocate(device, size); })),
        views(buffer_->views(slots)),
        receiver([&] { return EngineModel{slot_regions, hooks(scheduler)}; },
                 on_any_port(std::move(options)), {.locality = locality}),
        control_(receiver.control()) {}

  const std::string& url() const { return receiver.url(); }
  Json control(const std::string& call, const Json& body) const {
    return control_(call, body, after(60));
  }
  template <typename Request, typename Answer>
  Answer ask(Call<Request, Answer> call, const std::type_identity_t<Request>& request = {}) const {
    return weightsync::ask(control_, call, request, after(60));
  }

  std::vector<std::byte> bytes(size_t slot) const {
    return gpus::get(views[slot].device, views[slot].data, slots[slot].bytes());
  }

  static SlotRegions whole(const Manifest& tensors) {
    SlotRegions slot_regions{tensors};
    for (const TensorInfo& info : tensors) slot_regions.regions.push_back(whole_of(info.shape));
    return slot_regions;
  }
  const Manifest slots;

 private:
  static Manifest local(const SlotRegions& slot_regions) {
    Manifest slots = slot_regions.tensors;
    for (size_t i = 0; i < slots.size(); ++i) slots[i].shape = slot_regions.regions[i].extents;
    return slots;
  }
  static ReceiverOptions on_any_port(ReceiverOptions options) {
    if (options.listen == ReceiverOptions().listen) options.listen = "127.0.0.1:0";
    return options;
  }
  EngineHooks hooks(const EngineHooks& scheduler) {
    return {.locate = [this](bool /*is_paused*/) { return share_views(views); },
            .prepare = [](const WeightBuffer& buffer) { return buffer.memory; },
            .flip =
                [this](const WeightBuffer& buffer) {
                  views = buffer.views(slots);
                  return std::exchange(buffer_, std::make_shared<WeightBuffer>(buffer));
                },
            .require_unshared = scheduler.require_unshared,
            .pause = scheduler.pause,
            .end = scheduler.end};
  }

  std::shared_ptr<WeightBuffer> buffer_;

 public:
  std::vector<TensorView> views;
  Receiver receiver;

 private:
  Control control_;
};

}  // namespace weightsync::server_side
