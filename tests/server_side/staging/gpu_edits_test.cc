#include "server_side/staging/gpu_edits.h"

#include <gtest/gtest.h>

#include "kernels/delta.h"
#include "server_side/memory/weight_buffer.h"
#include "tests/support/chance.h"
#include "tests/support/failure.h"
#include "tests/support/gpus.h"

namespace weightsync::server_side {
namespace {

using Packed = std::vector<std::byte>;

// The slots are large enough to need several tiles, parts and rounds of scratch memory. The last
// slot is transposed.
class OnGpu : public testing::Test {
 protected:
  OnGpu() {
    views.back().strides = {1, slots.back().shape[0]};
    for (const TensorInfo& slot : slots) region_maps.emplace_back(slot.shape, whole_of(slot.shape));
    gpu_ops.emplace(0, region_maps);
  }

  TensorView on_host(size_t slot, Packed& bytes) const {
    return {bytes.data(), slots[slot].dtype, slots[slot].shape, views[slot].strides};
  }
  void put(size_t slot, const Packed& values) const {
    Packed laid(values.size());
    on_host(slot, laid).write(0, slots[slot].count(), values.data());
    gpus::put(views[slot].device, views[slot].data, laid);
  }
  std::vector<Packed> held() const {
    std::vector<Packed> all;
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      Packed laid = gpus::get(views[slot].device, views[slot].data, slots[slot].bytes());
      on_host(slot, laid).read(0, slots[slot].count(), all.emplace_back(laid.size()).data());
    }
    return all;
  }

  // Returns a random edit (new values, a delta, or no change), and applies it to `values`, the
  // slot's expected contents.
  static Edit any_edit(size_t slot, int64_t offset, int64_t size, Packed& values, Chance& chance) {
    const int64_t kind = chance.between(0, 3);
    Edit edit{slot, offset, size, kind > 0};
    if (kind == 0) std::ranges::copy(edit.bytes = chance.bytes(size), &values[offset]);
    if (kind < 2) return edit;
    DeltaWriter writer;
    const int64_t longest_gap = kind == 2 ? 100 : 200'000;
    auto* words = reinterpret_cast<uint16_t*>(&values[offset]);
    for (int64_t word = chance.between(0, 9); word < size / 2;
         word += chance.between(1, longest_gap)) {
      const auto difference = static_cast<uint16_t>(chance.between(1, 65535));
      writer.add({static_cast<uint32_t>(word), difference});
      words[word] += difference;
    }
    edit.bytes = writer.finish();
    return edit;
  }

  const Manifest slots{{{"a"}, {1300, 1001}, DType::kI16},
                       {{"b"}, {33, 5}, DType::kI64},
                       {{"c"}, {700, 801}, DType::kI32}};
  std::shared_ptr<WeightBuffer> buffer =
      WeightBuffer::allocate(slots, [](int64_t size) { return gpu::allocate(0, size); });
  std::vector<TensorView> views = buffer->views(slots);
  std::vector<RegionMap> region_maps;
  std::optional<GpuOps> gpu_ops;
  H2DCopier copier{0};
  GpuEdits::Workspace workspace{.scratch_bytes = 0};
};

TEST_F(OnGpu, EditsArePredictedAppliedUndoneAndRebuilt) {
  for (int seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    Chance chance(seed);
    std::vector<Packed> before;
    for (const TensorInfo& slot : slots) before.push_back(chance.bytes(slot.bytes()));
    std::vector<Packed> next = before;
    std::deque<Edit> list;
    std::vector<DigestSum> sums;
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      put(slot, before[slot]);
      const int64_t count = slots[slot].count();
      const int64_t size = size_of(slots[slot].dtype);
      for (int64_t first = 0, length = 0; first < count; first += length) {
        length = std::min(count - first, chance.between(1, count << seed % 3));
        list.push_back(any_edit(slot, first * size, length * size, next[slot], chance));
      }
      sums.push_back(region_maps[slot].sum(next[slot].data(), slots[slot].dtype, 0, count));
    }

    GpuEdits edits(slots, list, *gpu_ops, copier, workspace);
    EXPECT_EQ(edits.preview(views), sums);
    const auto other =
        WeightBuffer::allocate(slots, [](int64_t size) { return gpu::allocate(0, size); });
    edits.rebuild(views, other->views(slots), other);
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      const TensorView built = other->views(slots)[slot];
      EXPECT_TRUE(gpus::get(built.device, built.data, slots[slot].bytes()) == next[slot]);
    }
    EXPECT_TRUE(held() == before);
    edits.apply(views);
    EXPECT_TRUE(held() == next);
    edits.apply(views);
    EXPECT_TRUE(held() == before);
  }
}

TEST_F(OnGpu, AChangePastItsChunkIsRefused) {
  DeltaWriter writer;
  writer.add({50, 1});
  const std::deque<Edit> list{{0, 0, 100, true, writer.finish()}};
  EXPECT_TRUE(fails_with("a delta of a is damaged",
                         [&] { GpuEdits(slots, list, *gpu_ops, copier, workspace); }));
}

}  // namespace
}  // namespace weightsync::server_side
