// Random versions, trainers that hold flat shards of them, and engines that hold any slices.
#pragma once

#include <gtest/gtest.h>

#include "sync/base/in_parallel.h"
#include "sync/net/socket.h"
#include "tests/support/regions.h"
#include "tests/trainer_side/engines.h"

namespace weightsync::trainer_side {

using server_side::SlotRegions;
using Values = std::vector<std::vector<std::byte>>;  // of each tensor

// Integers, so that any bytes are finite.
inline Manifest any_tensors(Chance& chance) {
  Manifest tensors;
  for (const DType dtype : {DType::kI16, DType::kI32, DType::kI64, DType::kI16}) {
    const Shape shape{chance.between(1, 9), chance.between(20, 40), chance.between(1, 200)};
    tensors.push_back({{cat("t", tensors.size())}, shape, dtype});
  }
  tensors.push_back({{"bytes"}, {1, 2, chance.between(1, 30)}, DType::kU8});
  return tensors;
}

// Each version leaves one tensor as it was.
inline std::vector<Values> versions_of(const Manifest& tensors, size_t count, Chance& chance) {
  std::vector<Values> versions(1);
  for (const TensorInfo& info : tensors) versions[0].push_back(chance.bytes(info.bytes()));
  while (versions.size() < count) {
    Values next = versions.back();
    for (size_t i = 0; i < next.size(); ++i) {
      for (size_t n = 0; i != versions.size() % next.size() && n <= next[i].size() / 300; ++n)
        next[i][chance.between(0, std::ssize(next[i]) - 1)] ^= std::byte{3};
    }
    versions.push_back(std::move(next));
  }
  return versions;
}

// Flat shards of `values`, which the model follows.
inline ModelSource describe(const Manifest& tensors, Values*& values, const Group& group,
                            Device device) {
  const auto buffer = server_side::WeightBuffer::allocate(
      tensors, [&](int64_t size) { return gpus::allocate(device, size); });
  const auto stream = device.is_gpu() ? std::make_shared<gpu::Stream>(device.index) : nullptr;
  return [&, device, buffer, stream] {
    Model model{.positions = {group.rank()}, .device = device};
    for (TensorView view : buffer->views(tensors)) {
      const TensorInfo& info = tensors[model.tensors.size()];
      gpus::put(device, view.data, (*values)[model.tensors.size()]);
      const int64_t share = (info.count() + group.size() - 1) / group.size();
      const int64_t first = std::min(info.count(), share * group.rank());
      view = {view.data + first * size_of(info.dtype),
              info.dtype,
              {std::min(share, info.count() - first)},
              {1},
              device};
      model.tensors.push_back({{.info = info, .sharding = {.chunk = share}, .view = view}});
    }
    if (stream) model.stream = stream->use();
    return model;
  };
}

inline void flip_a_bit(const TensorView& view) {
  gpus::put(view.device, view.data, {gpus::get(view.device, view.data, 1)[0] ^ std::byte{0x10}});
}

struct Ends {
  bool from_gpu = false;
  bool to_gpu = false;

  Device trainer(int rank = 0) const { return from_gpu ? gpus::device(rank) : Device(); }
  Device engine() const { return to_gpu ? gpus::device(0) : Device(); }
};

class SlicedEngine {
 public:
  // Slices may be replicated.
  SlicedEngine(const Manifest& tensors, SwapMode swap, Device device, Chance& chance,
               const std::string& follow = "")
      : holdings_(swap == SwapMode::kFlip ? 1 : chance.between(1, 3)), workers_(holdings_.size()) {
    const bool slices = swap != SwapMode::kFlip;
    for (const TensorInfo& info : tensors) {
      for (const Region& region :
           any_tiling(info.shape, slices ? chance.between(1, 4) : 1, chance)) {
        const int64_t first = chance.between(0, std::ssize(holdings_) - 1);
        for (int64_t i = chance.between(first, std::ssize(holdings_) - 1); i >= first; --i) {
          holdings_[i].tensors.push_back(info);
          holdings_[i].regions.push_back(region);
        }
      }
    }
    const std::string name = random_key();
    const auto failures = in_parallel(workers_.size(), [&](size_t i) {
      const Workers place{static_cast<int>(i), static_cast<int>(workers_.size()), name};
      workers_[i] = std::make_unique<TestEngine>(
          holdings_[i], device, ReceiverOptions{.swap = swap, .workers = place, .follow = follow});
    });
    if (failures[0]) std::rethrow_exception(failures[0]);
  }

  TestEngine& coordinator() const { return *workers_[0]; }

  bool holds(const Manifest& tensors, const Values& values) const {
    for (size_t worker = 0; worker < workers_.size(); ++worker) {
      const auto& [infos, regions] = holdings_[worker];
      for (size_t slot = 0; slot < infos.size(); ++slot) {
        const auto& whole = values[std::ranges::find(tensors, infos[slot]) - tensors.begin()];
        const int64_t size = size_of(infos[slot].dtype);
        std::vector<std::byte> expected;
        for (const int64_t index : indices_of(regions[slot], infos[slot].shape))
          expected.insert(expected.end(), &whole[index * size], whole.data() + (index + 1) * size);
        if (workers_[worker]->bytes(slot) != expected) return false;
      }
    }
    return true;
  }

  void drift() const {
    for (const auto& worker : workers_) {
      const auto found = std::ranges::find_if(worker->views, &TensorView::count);
      if (found == worker->views.end()) continue;
      flip_a_bit(*found);
      return;
    }
  }

 private:
  std::vector<SlotRegions> holdings_;
  std::vector<std::unique_ptr<TestEngine>> workers_;
};

constexpr std::array<Ends, 4> kEnds{{{false, false}, {false, true}, {true, false}, {true, true}}};

inline std::string name_of_ends(const testing::TestParamInfo<Ends>& info) {
  return cat(info.param.from_gpu ? "gpu" : "cpu", "_to_", info.param.to_gpu ? "gpu" : "cpu");
}

}  // namespace weightsync::trainer_side
