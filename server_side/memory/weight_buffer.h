// A buffer for one version of a worker's weights.
#pragma once

#include <atomic>
#include <bit>
#include <functional>
#include <memory>
#include <vector>

#include "sync/base/mapping.h"
#include "sync/tensor/manifest.h"
#include "sync/transport/snapshot.h"

namespace weightsync::server_side {

/// Memory that holds one whole version, with each slot contiguous. It is either allocated by the
/// engine, or a trainer's mapped snapshot.
struct WeightBuffer {
  using Allocate = std::function<std::shared_ptr<Memory>(int64_t size)>;

  std::shared_ptr<Memory> memory;
  std::vector<int64_t> offsets;  // of each slot
  /// The framework's tensors over this memory. They are built once, before the first flip to it.
  std::shared_ptr<void> tensors;
  std::shared_ptr<const Fd> file;  // set if other processes can map the memory
  /// MappedSnapshot::is_detached, if the memory is a snapshot.
  std::shared_ptr<std::atomic<bool>> is_detached;
  /// The memory as a transport sends it to a peer. It is null until then.
  std::shared_ptr<const Snapshot> snapshot;

  /// Returns each slot's offset in a buffer from `allocate`, followed by the total size.
  static std::vector<int64_t> offsets_of(const Manifest& slots) {
    std::vector<int64_t> offsets{0};
    for (const TensorInfo& slot : slots) offsets.push_back(align_up(offsets.back() + slot.bytes()));
    return offsets;
  }

  static std::shared_ptr<WeightBuffer> allocate(const Manifest& slots,
                                                const Allocate& allocate = Mapping::anonymous) {
    auto buffer = std::make_shared<WeightBuffer>(WeightBuffer{.offsets = offsets_of(slots)});
    buffer->memory = allocate(buffer->offsets.back());
    buffer->offsets.pop_back();
    return buffer;
  }

  /// Returns a buffer that owns nothing, and covers contiguous views together with the addresses
  /// between them. Only the views' own bytes may be read, so it cannot be registered for RDMA.
  static std::shared_ptr<WeightBuffer> spanning(const std::vector<TensorView>& views,
                                                Device device) {
    struct Span final : Memory {
      Span(uintptr_t first, uintptr_t end, Device device)
          : Memory(std::bit_cast<std::byte*>(first), static_cast<int64_t>(end - first), device) {}
    };
    uintptr_t first = UINTPTR_MAX;
    uintptr_t end = 0;
    for (const TensorView& view : views) {
      if (view.count() == 0) continue;
      first = std::min(first, std::bit_cast<uintptr_t>(view.data));
      end = std::max(end, std::bit_cast<uintptr_t>(view.data + view.count() * size_of(view.dtype)));
    }
    auto buffer =
        std::make_shared<WeightBuffer>(WeightBuffer{std::make_shared<Span>(first, end, device)});
    for (const TensorView& view : views)
      buffer->offsets.push_back(static_cast<int64_t>(std::bit_cast<uintptr_t>(view.data) - first));
    return buffer;
  }

  std::vector<ElementRange> slot_ranges(const Manifest& slots) const {
    std::vector<ElementRange> ranges(slots.size());
    for (size_t i = 0; i < slots.size(); ++i)
      ranges[i] = {i, 0, slots[i].count(), memory->data() + offsets[i]};
    return ranges;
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
