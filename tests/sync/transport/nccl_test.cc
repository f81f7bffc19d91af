// Tests what is specific to the nccl transport, on the stand-in for NCCL.
#include "sync/transport/nccl/communicator.h"
#include "sync/transport/nccl/packing.h"
#include "sync/transport/nccl/rank_info.h"
#include "tests/support/chance.h"
#include "tests/support/failure.h"
#include "tests/support/gpus.h"
#include "tests/sync/transport/remote_rank.h"

namespace weightsync {
namespace {

void handshake(RemoteRank& rank, int gpu_index) {
  const std::string key = random_key();
  const auto data_receiver = nccl_transport().listen({"127.0.0.1", key, gpus::device(0)});
  rank.dial(nccl_transport(), {"", key, gpus::device(gpu_index)}, data_receiver->address());
  data_receiver->accept(1, after(10));
}

TEST(Nccl, DifferingVersionsAreExplainedAtTheHandshake) {
  RemoteRank rank(0, {"STAND_IN_NCCL_VERSION=22810"});
  EXPECT_TRUE(
      fails_with("rank 0 has NCCL 2.28.10 and the engine 2.28.9", [&] { handshake(rank, 1); }));
}

TEST(Nccl, TwoRanksOnOneGpuAreExplainedUnlessTheyPassForTwoHosts) {
  RemoteRank plain(0);
  EXPECT_TRUE(fails_with("rank 0 and the engine are on one GPU", [&] { handshake(plain, 0); }));
  RemoteRank elsewhere(0, {"NCCL_HOSTID=elsewhere"});
  EXPECT_NO_THROW(handshake(elsewhere, 0));
}

TEST(Nccl, RanksShareAGpuOnlyIfBothAllowIt) {
  std::array<RankInfo, 3> ranks{{{0, 23000, 0, {'a'}}, {1, 23000, 1, {'b'}}, {2, 23000, 1, {'b'}}}};
  EXPECT_NO_THROW(require_compatible(ranks));
  ranks[1].may_share_gpu = 0;
  EXPECT_TRUE(fails_with("rank 1 and rank 0 are on one GPU", [&] { require_compatible(ranks); }));
}

TEST(Nccl, ASendIsAbortedWithNoHelpFromTheThreadThatQueuedIt) {
  for (const bool hangs_up : {false, true}) {
    std::atomic<bool> connected = true;
    Communicator engine(0, [] { return true; });
    Communicator rank(1, [&] { return connected.load(); });
    const gpu::nccl::Id id = gpu::nccl::new_id();
    auto joining = std::async(std::launch::async, [&] { rank.connect(id, 1, 2, after(30)); });
    engine.connect(id, 0, 2, after(30));
    joining.get();

    const std::shared_ptr<Memory> memory = gpu::allocate(1, 64);
    const Communicator::Transfer send{.data = memory->data(), .size = 64};
    rank.queue({&send, 1}, after(hangs_up ? 1000 : 0.5));
    connected = !hangs_up;
    EXPECT_NO_THROW(rank.stream().drain(after(30)));  // as a call that waits for the whole GPU does
    EXPECT_TRUE(fails_with(hangs_up ? "was closed" : "timed out", [&] { rank.drain(after(30)); }));
  }
}

TEST(NcclMessages, CarryEachChunkOnceAndStayWithinTheirShare) {
  for (int seed = 0; seed < 200; ++seed) {
    Chance chance(seed);
    const auto senders = static_cast<int>(chance.between(1, 1024));
    std::vector<Chunk> chunks;
    for (int64_t at = 0; std::ssize(chunks) < seed % 30; at += chunks.back().size) {
      at += chance.between(0, 1000);
      chunks.push_back(
          {chunks.size(), chance.between(0, 99), chance.between(1, 1 << seed % 28), at});
    }
    std::vector<int64_t> carried(chunks.size());
    int64_t end = 0;
    for (const NcclMessage& message : messages_of({chunks.rbegin(), chunks.rend()}, senders)) {
      ASSERT_TRUE(message.at >= end && message.at % 64 == 0 &&
                  message.size <= kRoundBytes / senders);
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
    const auto senders = static_cast<int>(chance.between(1, 8));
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
    const Packing packing = packing_of(chunks, senders);
    const std::vector<NcclMessage> expected = messages_of(packing.chunks, senders);
    auto next = expected.begin();
    int64_t sent = 0;
    for (const Packing::PackedBatch& batch : packing.batches) {
      for (const NcclMessage& message : batch.messages) {
        ASSERT_TRUE(next != expected.end() && message.size == next->size) << "seed " << seed;
        ++next;
        ASSERT_LE(message.at + message.size, batch_bytes(senders)) << "seed " << seed;
        sent += message.size;
      }
    }
    ASSERT_TRUE(next == expected.end()) << "seed " << seed;
    ASSERT_LE(sent, payload + 2 * kAlignment * std::ssize(chunks)) << "seed " << seed;
  }
}

TEST(NcclMessages, ImpossibleChunksAreRefused) {
  for (const Chunk& chunk :
       {Chunk{0, 0, 8, -8}, {0, 0, 0, 0}, {0, 0, INT64_MAX, 8}, {0, INT64_MAX, 8, 0}})
    EXPECT_TRUE(fails_with("a chunk lies outside", [&] { messages_of({chunk}, 1); }));
}

}  // namespace
}  // namespace weightsync
