#include "server_side/memory/gpu_ops.h"

#include "sync/gpu/strided_copy.h"

namespace weightsync::server_side {
namespace {

constexpr int64_t kScratchElements = 1 << 20;  // of up to 8 bytes

cuda::StridedCopy strided_copy(const TensorView& view, const Portion& portion, bool packs) {
  return gpu::strided_copy(view, portion.first, portion.count, portion.data, packs);
}

Run run_of(const Portion& portion, DType dtype, std::byte* out) {
  return {portion.data, dtype, out, dtype, portion.first, portion.count};
}

void await_all(int device, Deadline deadline) {
  gpu::Event(device, gpu::driver::record_all(device)).wait(deadline);
}

}  // namespace

std::vector<Portion> whole_portions(const std::vector<TensorView>& views) {
  std::vector<Portion> portions;
  portions.reserve(views.size());
  for (const TensorView& view : views)
    portions.push_back({portions.size(), 0, view.count(), view.data});
  return portions;
}

void Card::await_queued_work(Deadline deadline) const {
  try {
    await_all(device(), deadline);
  } catch (const Error& error) {
    throw restated(error, "the work that the engine has queued did not end: ");
  }
}

std::shared_ptr<Memory> Card::allocate_for_model(int64_t size) const {
  auto* owner = new std::shared_ptr(gpu::allocate(device(), size));
  return {owner->get(), [owner](const Memory* memory) {
            try {
              await_all(memory->device().index, after(10));
            } catch (const std::exception&) {
              return;  // better lost than taken from under a kernel
            }
            delete owner;
          }};
}

std::byte* Card::scratch() {
  if (!scratch_) scratch_ = gpu::pinned(device(), kScratchElements * 8);
  stream_.hold(scratch_);
  return scratch_->data();
}

void Card::write(const std::vector<TensorView>& slots, const std::vector<Portion>& portions,
                 std::shared_ptr<const void> keep) {
  stream_.hold(std::move(keep));
  cuda::Batches batches;
  for (const Portion& portion : portions) {
    const TensorView& slot = slots[portion.slot];
    const int64_t size = size_of(slot.dtype);
    if (portion.count == 0 || portion.data == slot.data) continue;
    if (!slot.device.is_gpu()) {
      for (int64_t done = 0; done < portion.count; done += kScratchElements) {
        const int64_t count = std::min(kScratchElements, portion.count - done);
        stream_.copy(scratch(), portion.data + done * size, count * size);
        stream_.mark()->wait(gpu::soon());
        slot.write(portion.first + done, count, scratch());
      }
    } else if (slot.is_contiguous()) {
      batches.copy(run_of(portion, slot.dtype, slot.data + portion.first * size), nullptr);
    } else {
      stream_.launch(strided_copy(slot, portion, false));
    }
  }
  stream_.launch(batches);
  stream_.drain(gpu::soon());
}

std::vector<DigestSum> Card::sum(const std::vector<TensorView>& views,
                                 std::shared_ptr<const void> keep) {
  stream_.hold(std::move(keep));
  Tally* tallies = begin_sums(views.size());
  std::vector<TensorView> on_host(views.size(), {.shape = {0}, .strides = {1}});
  cuda::Batches batches;
  for (const Portion& whole : whole_portions(views)) {
    const TensorView& view = views[whole.slot];
    if (!view.device.is_gpu()) {
      on_host[whole.slot] = view;
    } else if (view.is_contiguous()) {
      digest(batches, whole, view.dtype, tallies);
    } else {
      for (int64_t at = 0; at < whole.count; at += kScratchElements) {
        const Portion packed{whole.slot, at, std::min(kScratchElements, whole.count - at),
                             scratch()};
        cuda::Batches of_scratch;
        digest(of_scratch, packed, view.dtype, tallies);
        stream_.launch(strided_copy(view, packed, true));
        stream_.launch(of_scratch);
      }
    }
  }
  std::vector<DigestSum> sums = finish_sums(batches);
  if (std::ranges::any_of(on_host, &TensorView::count)) {
    const std::vector<DigestSum> others = sum_tensors(on_host, cuts_);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += others[i];
  }
  return sums;
}

std::vector<DigestSum> Card::sum(const Manifest& slots, const std::vector<Portion>& portions,
                                 std::shared_ptr<const void> keep) {
  stream_.hold(std::move(keep));
  Tally* tallies = begin_sums(slots.size());
  cuda::Batches batches;
  for (const Portion& portion : portions)
    digest(batches, portion, slots[portion.slot].dtype, tallies);
  return finish_sums(batches);
}

void Card::digest(cuda::Batches& batches, const Portion& portion, DType dtype,
                  Tally* tallies) const {
  const Run run = run_of(portion, dtype, nullptr);
  for (const auto& [first, count, index, gaps] : cuts_[portion.slot].stripes(run.first, run.count))
    batches.digest(run.part(first, first + count), index, gaps, tallies + portion.slot);
}

std::vector<DigestSum> Card::finish_sums(const cuda::Batches& batches) {
  stream_.launch(batches);
  const std::span<const Tally> found = tallies_.fetch(stream_);
  stream_.drain(gpu::soon());
  std::vector<DigestSum> sums(found.size());
  std::ranges::transform(found, sums.begin(), &Tally::sum);
  return sums;
}

}  // namespace weightsync::server_side
