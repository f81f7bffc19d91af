// Tests what is specific to the nccl transport, on the stand-in for NCCL.
#include "sync/transport/nccl/communicator.h"
#include "sync/transport/nccl/members.h"
#include "sync/transport/nccl/packing.h"
#include "tests/support/chance.h"
#include "tests/support/failure.h"
#include "tests/support/gpus.h"
#include "tests/sync/transport/remote_rank.h"

namespace weightsync {
namespace {

Json plan_with(RemoteRank& rank, int gpu_index) {
  const auto data_receiver = nccl_transport().listen({"127.0.0.1", random_key(), gpus::device(0)});
  return plan_communicator({rank.describe(nccl_transport(), gpus::device(gpu_index))},
                           {data_receiver->description()});
}

TEST(Nccl, DifferingVersionsAreRefusedWithBothHosts) {
  RemoteRank rank(0, {"STAND_IN_NCCL_VERSION=22810"});
  EXPECT_TRUE(fails_with("has NCCL 2.28.10, but the engine on", [&] { plan_with(rank, 1); }));
  const std::vector<Json> workers{NcclMember{"a", 22809, false, "1"},
                                  NcclMember{"b", 22705, false, "2"}};
  EXPECT_TRUE(fails_with("worker 1 on b has NCCL 2.27.5, but worker 0 on a has NCCL 2.28.9", [&] {
    plan_communicator({NcclMember{"c", 22809, false, "3"}}, workers);
  }));
}

TEST(Nccl, TwoRanksOnOneGpuAreExplainedUnlessTheyPassForTwoHosts) {
  RemoteRank plain(0);
  EXPECT_TRUE(fails_with("rank 0 and the engine are on one GPU", [&] { plan_with(plain, 0); }));
  RemoteRank elsewhere(0, {"NCCL_HOSTID=elsewhere"});
  EXPECT_NO_THROW(plan_with(elsewhere, 0));
}

TEST(Nccl, RanksShareAGpuOnlyIfBothAllowIt) {
  const std::vector<Json> workers{NcclMember{"h", 23000, false, "a"}};
  std::vector<Json> ranks(2, NcclMember{"h", 23000, true, "b"});
  EXPECT_NO_THROW(plan_communicator(ranks, workers));
  ranks[0]["may_share_gpu"] = false;
  EXPECT_TRUE(
      fails_with("rank 1 and rank 0 are on one GPU", [&] { plan_communicator(ranks, workers); }));
}

TEST(Nccl, ARankThatReachesEveryWorkerByCudaIpcIsNoMember) {
  const NcclPlan plan = plan_communicator({Json(), NcclMember{"far", 22809, false, "b"}},
                                          {NcclMember{"near", 22809, false, "a"}});
  EXPECT_EQ(plan.ranks, (std::vector{-1, 1}));
  EXPECT_EQ(plan.size, 2);
}

TEST(Nccl, ASendIsAbortedWithNoHelpFromTheThreadThatQueuedIt) {
  for (const bool hangs_up : {false, true}) {
    std::atomic<bool> connected = true;
    Communicator engine(0, [] { return true; });
    Communicator rank(1, [&] { return connected.load(); });
    const gpu::nccl::Id id = gpu::nccl::new_id();
    const std::shared_ptr<Memory> source = gpu::allocate(1, 64);
    const std::shared_ptr<Memory> target = gpu::allocate(0, 64);
    const Communicator::Transfer send{.data = source->data(), .size = 64};
    const Communicator::Transfer receive{Communicator::Transfer::kReceive, 1, target->data(), 64};
    const auto connect = [&](Communicator& end, int place, const Communicator::Transfer& first) {
      end.join(id, place, 2, after(30));
      end.queue({&first, 1}, after(30));
      end.drain(after(30));
    };
    auto joining = std::async(std::launch::async, [&] { connect(rank, 1, send); });
    connect(engine, 0, receive);
    joining.get();

    rank.queue({&send, 1}, after(hangs_up ? 1000 : 0.5));
    connected = !hangs_up;
    EXPECT_NO_THROW(rank.stream().drain(after(30)));  // as a call that waits for the whole GPU does
    EXPECT_TRUE(fails_with(hangs_up ? "was closed" : "timed out", [&] { rank.drain(after(30)); }));
  }
}

TEST(NcclMessages, CarryEachChunkOnceAndFitTheWindow) {
  for (int seed = 0; seed < 200; ++seed) {
    Chance chance(seed);
    std::vector<Chunk> chunks;
    for (int64_t at = 0; std::ssize(chunks) < seed % 30; at += chunks.back().size) {
      at += chance.between(0, 1000);
      chunks.push_back(
          {chunks.size(), chance.between(0, 99), chance.between(1, 1 << seed % 28), at});
    }
    std::vector<int64_t> carried(chunks.size());
    int64_t end = 0;
    for (const NcclMessage& message : messages_of({chunks.rbegin(), chunks.rend()})) {
      ASSERT_TRUE(message.at >= end && message.at % 64 == 0 && message.size <= kMessageBytes);
      end = message.at + message.size;
      for (const Chunk& part : message.chunks) {
        const Chunk& whole = chunks[part.slot];
        ASSERT_EQ(part.offset, whole.offset + carried[part.slot]) << "seed " << seed;
        ASSERT_EQ(message.at + part.at, whole.at + carried[part.slot]) << "seed " << seed;
        ASSERT_TRUE(part.at >= 0 && part.at + part.size <= message.size) << "seed " << seed;
        carried[part.slot] += part.size;
      }
    }
    for (const Chunk& whole : chunks) ASSERT_EQ(carried[whole.slot], whole.size) << "seed " << seed;
  }
}

TEST(NcclMessages, OfASparseSenderAreThoseThatTheEngineExpectsAndCarryLittleElse) {
  for (int seed = 0; seed < 100; ++seed) {
    Chance chance(seed);
    std::vector<Chunk> chunks;
    int64_t payload = 0;
    for (int64_t at = 0; std::ssize(chunks) < 20; at = chunks.back().end() + (1 << 20)) {
      chunks.push_back({chunks.size(),
                        chance.between(0, 999),
                        chance.between(1, 1 << seed % 27),
                        at,
                        {chance.between(1, 999), chance.between(0, 3) * 1000}});
      payload += chunks.back().size;
    }
    const Packing packing = packing_of(chunks);
    const std::vector<NcclMessage> expected = messages_of(packing.chunks);
    ASSERT_TRUE(std::ranges::equal(packing.messages, expected, {}, &Packing::PackedMessage::size,
                                   &NcclMessage::size))
        << "seed " << seed;
    int64_t sent = 0;
    for (const NcclMessage& message : expected) sent += message.size;
    ASSERT_LE(sent, payload + 2 * kAlignment * std::ssize(chunks)) << "seed " << seed;
  }
}

TEST(NcclMessages, ImpossibleChunksAreRefused) {
  for (const Chunk& chunk :
       {Chunk{0, 0, 8, -8}, {0, 0, 0, 0}, {0, 0, INT64_MAX, 8}, {0, INT64_MAX, 8, 0}})
    EXPECT_TRUE(fails_with("a chunk lies outside", [&] { messages_of({chunk}); }));
}

}  // namespace
}  // namespace weightsync
