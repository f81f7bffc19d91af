#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "sync/manifest.h"
#include "sync/mapping.h"

namespace weightsync::server_side {

/// Memory that holds one whole version, each slot contiguous: our own, or a trainer's snapshot.
struct Area {
  using Allocate = std::function<std::shared_ptr<Memory>(int64_t size)>;

  std::shared_ptr<Memory> memory;
  std::vector<int64_t> offsets;  // of each slot
  /// The framework's tensors over this memory, built once, ahead of the first flip to it.
  std::shared_ptr<void> tensors;

  static std::shared_ptr<Area> allocate(const Manifest& slots,
                                        const Allocate& allocate = Mapping::anonymous) {
    auto area = std::make_shared<Area>();
    int64_t size = 0;
    for (const TensorInfo& slot : slots)
      area->offsets.push_back(std::exchange(size, align_up(size + slot.bytes())));
    area->memory = allocate(size);
    return area;
  }

  std::vector<TensorView> views(const Manifest& slots) const {
    std::vector<TensorView> views;
    views.reserve(slots.size());
    for (size_t i = 0; i < slots.size(); ++i) {
      views.push_back(
          TensorView::contiguous(memory->data() + offsets[i], slots[i].dtype, slots[i].shape));
      views.back().device = memory->device();
    }
    return views;
  }
};

}  // namespace weightsync::server_side
