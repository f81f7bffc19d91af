// Real receivers and a real publisher over plain tensors, on any device.
#pragma once

#include "tests/server_side/engine.h"
#include "trainer_side/publisher.h"

namespace weightsync::trainer_side {

using server_side::TestEngine;

/// One rank, with two bf16 tensors of which every byte is the same.
class TestTrainer {
 public:
  explicit TestTrainer(int64_t elements = 5000)
      : manifest{{{"first"}, {2, elements / 2}, DType::kBF16},
                 {{"second"}, {elements}, DType::kBF16}},
        bytes_(2 * elements) {}

  /// It goes on the trainer's stream, as an optimizer's write does.
  void write(uint8_t value) {
    const std::shared_ptr<Memory>& source = values_.at(value);
    const auto byte = static_cast<std::byte>(value == kNaN ? 0xff : value);
    if (*source->data() != byte)
      std::fill_n(source->data(), bytes_, byte);  // a copy may be reading
    for (const int64_t at : {int64_t{0}, bytes_}) {
      stream.copy(on_gpu_->data() + at, source->data(), bytes_);
      std::memcpy(on_host_->data() + at, source->data(), bytes_);
    }
  }

  ModelSource describe() {
    return [this] {
      const Memory& memory = is_offloaded ? *on_host_ : *on_gpu_;
      Model model{.device = memory.device(), .stream = stream.use()};
      for (const TensorInfo& info : manifest) {
        std::byte* data = memory.data() + bytes_ * std::ssize(model.tensors);
        model.tensors.push_back(
            {{.info = info, .view = TensorView::contiguous(data, info.dtype, info.shape)}});
        model.tensors.back().view.device = model.device;
      }
      return model;
    };
  }

  void connect(PublisherOptions options) {
    publisher.reset();
    publisher.emplace(std::make_shared<SingleRankGroup>(), describe(), std::move(options));
  }
  std::shared_ptr<Update> publish(uint8_t value, bool save = false) {
    write(value);
    return publisher->publish(describe(), value, save);
  }
  Report deliver(uint8_t value, bool save = false) {
    return publish(value, save)->wait(Update::kUntilAll, after(100)).value();
  }

  bool is_served_by(const TestEngine& engine, uint8_t value) const {
    const std::vector expected(bytes_, static_cast<std::byte>(value));
    return engine.bytes(0) == expected && engine.bytes(1) == expected;
  }

  static constexpr uint8_t kNaN = 0;  // the other values are 1 to 3
  const Manifest manifest;
  bool is_offloaded = false;

 private:
  int64_t bytes_;
  std::shared_ptr<Memory> on_gpu_ = gpu::allocate(0, 2 * bytes_);
  std::shared_ptr<Memory> on_host_ = Mapping::anonymous(2 * bytes_);
  std::array<std::shared_ptr<Memory>, 4> values_{gpu::pinned(0, bytes_), gpu::pinned(0, bytes_),
                                                 gpu::pinned(0, bytes_), gpu::pinned(0, bytes_)};

 public:
  gpu::Stream stream{0};
  std::optional<Publisher> publisher;
};

}  // namespace weightsync::trainer_side
