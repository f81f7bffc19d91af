#include "server_side/memory/gpu_ops.h"

#include "sync/gpu/strided_copy.h"

namespace weightsync::server_side {
namespace {

constexpr int64_t kScratchElements = 1 << 20;  // each of up to 8 bytes

cuda::StridedCopy strided_copy(const TensorView& view, const ElementRange& slot_range, bool packs) {
  return gpu::strided_copy(view, slot_range.first, slot_range.count, slot_range.data, packs);
}

Run run_of(const ElementRange& slot_range, DType dtype, std::byte* out) {
  return {slot_range.data, dtype, out, dtype, slot_range.first, slot_range.count};
}

void await_all(int device, Deadline deadline) {
  gpu::Event(device, gpu::driver::record_all(device)).wait(deadline);
}

}  // namespace

std::vector<ElementRange> whole_slot_ranges(const std::vector<TensorView>& views) {
  std::vector<ElementRange> slot_ranges;
  slot_ranges.reserve(views.size());
  for (const TensorView& view : views)
    slot_ranges.push_back({slot_ranges.size(), 0, view.count(), view.data});
  return slot_ranges;
}

void GpuOps::await_queued_work(Deadline deadline) const {
  try {
    await_all(device(), deadline);
  } catch (const Error& error) {
    throw restated(error, "the work that the engine has queued did not end: ");
  }
}

std::shared_ptr<Memory> GpuOps::allocate_for_model(int64_t size) const {
  auto* owner = new std::shared_ptr(gpu::allocate_or_pin(device(), size));
  return {owner->get(), [owner, index = device()](const Memory* /*memory*/) {
            try {
              await_all(index, after(10));
            } catch (const std::exception&) {
              return;  // leak the memory rather than free it under a running kernel
            }
            delete owner;
          }};
}

std::byte* GpuOps::scratch() {
  if (!scratch_) scratch_ = gpu::pinned(device(), kScratchElements * 8);
  stream_.hold(scratch_);
  return scratch_->data();
}

void GpuOps::write(const std::vector<TensorView>& slots,
                   const std::vector<ElementRange>& slot_ranges, std::shared_ptr<const void> keep) {
  stream_.hold(std::move(keep));
  cuda::Batches batches;
  for (const ElementRange& slot_range : slot_ranges) {
    const TensorView& slot = slots[slot_range.tensor];
    const int64_t size = size_of(slot.dtype);
    if (slot_range.count == 0 || slot_range.data == slot.data) continue;
    if (!slot.device.is_gpu()) {
      for (int64_t done = 0; done < slot_range.count; done += kScratchElements) {
        const int64_t count = std::min(kScratchElements, slot_range.count - done);
        stream_.copy(scratch(), slot_range.data + done * size, count * size);
        stream_.mark()->wait(gpu::soon());
        slot.write(slot_range.first + done, count, scratch());
      }
    } else if (slot.is_contiguous()) {
      batches.copy(run_of(slot_range, slot.dtype, slot.data + slot_range.first * size), nullptr);
    } else {
      stream_.launch(strided_copy(slot, slot_range, false));
    }
  }
  stream_.launch(batches);
  stream_.drain(gpu::soon());
}

std::vector<DigestSum> GpuOps::sum(const std::vector<TensorView>& views,
                                   std::shared_ptr<const void> keep) {
  stream_.hold(std::move(keep));
  TensorStats* stats = begin_sums(views.size());
  std::vector<TensorView> on_host(views.size(), {.shape = {0}, .strides = {1}});
  cuda::Batches batches;
  for (const ElementRange& whole : whole_slot_ranges(views)) {
    const TensorView& view = views[whole.tensor];
    if (!view.device.is_gpu()) {
      on_host[whole.tensor] = view;
    } else if (view.is_contiguous()) {
      digest(batches, whole, view.dtype, stats);
    } else {
      for (int64_t at = 0; at < whole.count; at += kScratchElements) {
        const ElementRange packed{whole.tensor, at, std::min(kScratchElements, whole.count - at),
                                  scratch()};
        cuda::Batches of_scratch;
        digest(of_scratch, packed, view.dtype, stats);
        stream_.launch(strided_copy(view, packed, true));
        stream_.launch(of_scratch);
      }
    }
  }
  std::vector<DigestSum> sums = finish_sums(batches);
  if (std::ranges::any_of(on_host, &TensorView::count)) {
    const std::vector<DigestSum> others = sum_tensors(on_host, region_maps_);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += others[i];
  }
  return sums;
}

std::vector<DigestSum> GpuOps::sum(const Manifest& slots,
                                   const std::vector<ElementRange>& slot_ranges,
                                   std::shared_ptr<const void> keep) {
  stream_.hold(std::move(keep));
  TensorStats* stats = begin_sums(slots.size());
  cuda::Batches batches;
  for (const ElementRange& slot_range : slot_ranges)
    digest(batches, slot_range, slots[slot_range.tensor].dtype, stats);
  return finish_sums(batches);
}

void GpuOps::digest(cuda::Batches& batches, const ElementRange& slot_range, DType dtype,
                    TensorStats* stats) const {
  const Run run = run_of(slot_range, dtype, nullptr);
  for (const auto& [first, count, index, gaps] :
       region_maps_[slot_range.tensor].stripes(run.first, run.count))
    batches.digest(run.part(first, first + count), index, gaps, stats + slot_range.tensor);
}

std::vector<DigestSum> GpuOps::finish_sums(const cuda::Batches& batches) {
  return stats_.sums_after(batches, stream_, gpu::soon());
}

}  // namespace weightsync::server_side
