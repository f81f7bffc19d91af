#pragma once

#include "server_side/receiver.h"
#include "tests/support/cards.h"

namespace weightsync::server_side {

/// A real receiver over plain memory, on any device.
class TestEngine {
 public:
  TestEngine(const Manifest& tensors, Device device, ReceiverOptions options = {})
      : TestEngine(whole(tensors), device, std::move(options)) {}
  TestEngine(const Holdings& holdings, Device device, ReceiverOptions options)
      : slots(local(holdings)),
        area_(Area::allocate(slots, [&](int64_t size) { return cards::allocate(device, size); })),
        views(area_->views(slots)),
        receiver([&] { return Declared{holdings, host()}; }, on_any_port(std::move(options))),
        control_(receiver.control()) {}

  const std::string& url() const { return receiver.url(); }
  Json control(const std::string& call, const Json& body) const {
    return control_(call, body, after(60));
  }
  std::vector<std::byte> bytes(size_t slot) const {
    return cards::get(views[slot].device, views[slot].data, slots[slot].bytes());
  }

  const Manifest slots;

 private:
  static Holdings whole(const Manifest& tensors) {
    Holdings holdings{tensors};
    for (const TensorInfo& info : tensors) holdings.regions.push_back(whole_of(info.shape));
    return holdings;
  }
  static Manifest local(const Holdings& holdings) {
    Manifest slots = holdings.tensors;
    for (size_t i = 0; i < slots.size(); ++i) slots[i].shape = holdings.regions[i].extents;
    return slots;
  }
  static ReceiverOptions on_any_port(ReceiverOptions options) {
    if (options.listen == ReceiverOptions().listen) options.listen = "127.0.0.1:0";
    return options;
  }
  Host host() {
    return {.locate = [this] { return views; },
            .prepare = [](const Area& area) { return area.memory; },
            .flip =
                [this](const Area& area) {
                  views = area.views(slots);
                  return std::exchange(area_, std::make_shared<Area>(area));
                }};
  }

  std::shared_ptr<Area> area_;

 public:
  std::vector<TensorView> views;
  Receiver receiver;

 private:
  Control control_;
};

}  // namespace weightsync::server_side
