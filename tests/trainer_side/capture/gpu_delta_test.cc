#include <gtest/gtest.h>

#include "kernels/delta.h"
#include "tests/trainer_side/example.h"
#include "trainer_side/capture/gpu_capture.h"

namespace weightsync::trainer_side {
namespace {

// The base is the expected result, with scattered words changed and one range changed throughout.
TEST(GpuDeltaEncoder, ItsSpansLeadFromTheBaseToTheCpusBits) {
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    Example example(seed, 1);
    example.add_large();
    SingleRankGroup alone;
    const Model on_host = example.on_rank(0);
    const ShardAssignment assignment(on_host, {on_host.positions},
                                     ShardAssignment::kSpreadOverRanks);
    const CapturePlan capture_plan =
        plan_for_snapshot(on_host, own_schema(on_host, {DType::kBF16}), assignment, 0, false);
    const int64_t size = capture_plan.min_offsets.back();
    const auto expected = Mapping::anonymous(size);
    CpuCapturer on_cpu(alone);
    const auto stats =
        on_cpu.capture(on_cpu.compile(on_host, assignment, capture_plan), expected->data()).stats;
    const std::vector<std::byte> outcome(expected->data(), expected->data() + size);

    Chance chance(seed);
    std::vector<std::byte> old = outcome;
    const OutputRange& dense = capture_plan.outputs[capture_plan.outputs.size() - 2].front();
    for (const auto& outputs : capture_plan.outputs) {
      for (const OutputRange& range : outputs) {
        for (int64_t i = 0; i < range.length; ++i) {
          if (chance.between(0, 50) == 0 || (&range == &dense && i / 5000 == 2))
            old[range.at + 2 * i] ^= std::byte{5};
        }
      }
    }
    const auto base = gpu::allocate(0, size);
    const auto snapshot = seed % 2 == 0 ? base : gpu::allocate(0, size);
    for (const auto& memory : {base, snapshot}) gpus::put(gpus::device(0), memory->data(), old);

    const Model model = example.on_rank(0, gpus::device(0));
    gpu::Stream stream(0);
    GpuDeltaEncoder encoder(
        GpuDeltaEncoder::Buffers::for_plan(capture_plan, 0, seed % 3 == 0 ? 40'000 : 1 << 20),
        snapshot, base, 0.25, stream);
    gpu::StatsBuffer found;
    GpuCapturer capturer(alone, alone);
    const auto result = capturer
                            .capture(capturer.compile(model, assignment, capture_plan),
                                     snapshot->data(), stream, found, &encoder)
                            .result(stats.size(), stream, gpu::soon());
    ASSERT_FALSE(result.failure);
    EXPECT_TRUE(std::ranges::equal(result.stats, stats, {}, &TensorStats::sum, &TensorStats::sum));
    EXPECT_TRUE(gpus::get(gpus::device(0), snapshot->data(), size) == outcome);

    int64_t of_dense = 0;
    for (const CodedChunk& span : encoder.finish(2, gpu::soon())) {
      const auto [at, length] = std::pair(span.at, span.size);
      DeltaReader reader(span.bytes(), length / 2);
      for (auto group = reader.next(); !group.empty(); group = reader.next()) {
        for (const Change& change : group)
          reinterpret_cast<uint16_t*>(&old[at])[change.word] += change.difference;
      }
      EXPECT_TRUE(std::equal(&old[at], old.data() + at + length, &outcome[at])) << "at " << at;
      if (at >= dense.at && at < dense.at + 2 * dense.length) of_dense += length / 2;
    }
    EXPECT_GE(of_dense, dense.length - 3 * cuda::FindChanges::kTile);
    EXPECT_LT(of_dense, dense.length);
  }
}

}  // namespace
}  // namespace weightsync::trainer_side
