#include <gtest/gtest.h>

#include "tests/trainer_side/example.h"
#include "tests/trainer_side/ranks.h"
#include "trainer_side/capture/cpu_capture.h"

namespace weightsync::trainer_side {
namespace {

TEST(Capture, GivesTheSameBitsForAnyShardingRanksAndLoraBatch) {
  for (int seed = 0; seed < 120; ++seed) {
    const int shards = 1 + seed % 5;
    const int ranks = shards + seed % 3;
    const Example example(seed, shards);
    std::vector<Positions> positions(ranks);
    for (int rank = 0; rank < ranks; ++rank) positions[rank] = example.positions(rank);
    auto found = example.expected;
    for (auto& tensor : found) std::ranges::fill(tensor, std::byte{0});
    std::vector<DigestSum> sums(found.size());
    std::mutex mutex;

    on_ranks(ranks, [&](Group& trainer, SocketGroup& socket_group) {
      Group& group = seed % 2 == 0 ? socket_group : trainer;  // with common memory, and without
      const Model model = example.on_rank(socket_group.rank());
      model.check();
      const ShardAssignment assignment(model, positions, ShardAssignment::kSpreadOverRanks);
      std::vector<std::byte*> outs(found.size());
      for (size_t i = 0; i < found.size(); ++i) outs[i] = found[i].data();
      const CapturePlan capture_plan = plan_into(model, assignment, socket_group.rank(), outs);
      CpuCapturer capturer(group, int64_t{1} << (seed % 17));
      const auto result =
          capturer.capture(capturer.compile(model, assignment, capture_plan), nullptr);
      const std::lock_guard lock(mutex);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += result.stats[i].sum;
    });
    ASSERT_EQ(found, example.expected) << "seed " << seed;
    ASSERT_EQ(sums, example.sums) << "seed " << seed;  // so no element was captured twice
  }
}

TEST(Capture, NeverWritesBelowItsWatermark) {
  for (int seed = 0; seed < 40; ++seed) {
    Example example(seed, 1);
    example.add_large();
    const Model model = example.unsharded();
    const ShardAssignment assignment(model, {{}}, ShardAssignment::kSpreadOverRanks);
    const CapturePlan plan =
        plan_for_snapshot(model, own_schema(model, {DType::kBF16}), assignment, 0, false);
    std::vector<std::byte> snapshot(plan.min_offsets.back());
    std::vector<std::byte> sent(snapshot.size());
    Watermark written;
    const Deadline deadline = after(60);
    std::jthread sender([&] {
      for (int64_t at = 0; at < std::ssize(sent); ++at) {
        ASSERT_TRUE(written.reaches(at + 1, deadline.time()));
        sent[at] = snapshot[at];
      }
    });
    SingleRankGroup alone;
    CpuCapturer capturer(alone, int64_t{1} << (seed % 17));
    capturer.capture(capturer.compile(model, assignment, plan), snapshot.data(), nullptr, &written);
    sender.join();
    ASSERT_EQ(sent, snapshot) << "seed " << seed;
  }
}

TEST(ChunkedGather, GivesTheSameBytesAtEveryBucketSize) {
  constexpr int kRanks = 3;
  const std::vector<std::byte> expected = Chance(0).bytes(1600);
  for (const int64_t bucket : {1, 3, 7, 100, 1599, 1 << 30}) {
    on_ranks(kRanks, [&](Group& /*trainer*/, SocketGroup& socket_group) {
      Chance chance(bucket);
      std::vector<std::byte> found(expected.size());
      ChunkedGather::Parts parts(kRanks);
      for (int64_t at = 0; at < std::ssize(found);) {
        const int64_t size = chance.between(0, std::ssize(found) - at);
        const int64_t owner = chance.between(0, kRanks - 1);
        parts[owner].emplace_back(&found[at], size);
        if (owner == socket_group.rank()) std::memcpy(&found[at], &expected[at], size);
        at += size;
      }
      ChunkedGather(socket_group, bucket).complete(parts);
      EXPECT_EQ(found, expected) << "bucket " << bucket;
    });
  }
}

}  // namespace
}  // namespace weightsync::trainer_side
