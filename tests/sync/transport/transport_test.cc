// One suite for every transport, with each sender in a process of its own.
#include <future>

#include "sync/transport/nccl/messages.h"
#include "tests/support/chance.h"
#include "tests/support/failure.h"
#include "tests/support/gpus.h"
#include "tests/support/routes.h"
#include "tests/sync/transport/one_slot.h"
#include "tests/sync/transport/remote_rank.h"

namespace weightsync {
namespace {

constexpr double kLongestTransfer = 120;  // seconds; over Soft-RoCE in QEMU, some take about 30
constexpr int64_t kSize = 40 << 20;       // more than the window of credits

// The ranks are reused across tests, so each link but the first is opened in an old process.
std::array<std::unique_ptr<RemoteRank>, 2> ranks;

class Transports : public testing::TestWithParam<Route> {
 protected:
  static Device device(int n) { return GetParam().from_gpu ? gpus::device(n) : Device(); }

  void SetUp() override {
    for (int rank = 0; rank < 2; ++rank) {
      if (!ranks[rank]) ranks[rank] = std::make_unique<RemoteRank>(rank);
    }
    listen();
    for (const int rank : {1, 0}) dial(rank, key);
    data_receiver->accept(2, after(10));
    auto first = std::async(std::launch::async, [] { ranks[0]->join(); });
    auto second = std::async(std::launch::async, [] { ranks[1]->join(); });
    data_receiver->join(after(60));
    first.get();
    second.get();
  }

  void TearDown() override {
    data_receiver.reset();
    for (const auto& rank : ranks) {
      if (rank) rank->hang_up();
    }
  }

  void listen() {
    const Transport& transport = GetParam().transport;
    data_receiver = transport.listen({"127.0.0.1", key, device(0)});
    if (transport.plan == nullptr) return;
    plan = transport.plan(
        {ranks[0]->describe(transport, device(1)), ranks[1]->describe(transport, device(2))},
        {data_receiver->description()});
  }

  /// Rank 1 is sparse.
  void dial(int rank, const std::string& with) const {
    ranks[rank]->dial(GetParam().transport,
                      {.key = with,
                       .device = device(rank + 1),
                       .rank = rank,
                       .is_sparse = rank == 1,
                       .shared = std::make_shared<EngineSenderState>(plan)},
                      {data_receiver->address()});
  }

  static std::future<int> send(int rank, uint64_t sequence, const std::vector<Chunk>& chunks,
                               int64_t size = kSize) {
    ranks[rank]->start(sequence, size, chunks);
    return std::async(std::launch::async, [=] { return ranks[rank]->finish(kLongestTransfer); });
  }

  const std::string key = random_key();
  std::unique_ptr<TransportReceiver> data_receiver;
  Json plan;
  OneSlot sink{device(0), kSize};
};

// Only the sending end tells a GPU's snapshot from the host's.
std::vector<Route> routes_to_like() {
  std::vector<Route> all = routes();
  std::erase_if(all, [](const Route& route) {
    return route.from_gpu != route.to_gpu ||
           (route.from_gpu && route.transport.placement == Placement::kSharedHost);
  });
  return all;
}

INSTANTIATE_TEST_SUITE_P(Each, Transports, testing::ValuesIn(routes_to_like()),
                         [](const auto& info) { return info.param.name(); });

TEST_P(Transports, DeliversEachByteOnceVersionAfterVersion) {
  Chance chance(0);
  for (uint64_t sequence = 1; sequence <= 3; ++sequence) {
    const int64_t cut = chance.between(1, 5000);
    auto first = send(0, sequence, {{0, 0, cut, 0}});
    auto second = send(1, sequence, {{0, cut, kSize - cut, cut}});
    data_receiver->receive(sequence, sink, after(30));
    EXPECT_EQ(first.get() + second.get(), 0) << "a finished send still holds its lease";
    EXPECT_EQ(sink.count.exchange(0), kSize);
    EXPECT_TRUE(sink.holds(pattern(sequence, kSize)));
  }
}

TEST_P(Transports, DeliversMoreThanAnyBufferHoldsInAnyOrder) {
  constexpr int64_t kLarge = 9 * kMessageBytes + 12345;
  constexpr int64_t kCut = kLarge / 3;
  OneSlot large(device(0), kLarge);
  auto first = send(0, 1, {{0, kCut, kLarge - kCut, kCut}, {0, 999, kCut - 999, 999}}, kLarge);
  auto second = send(1, 1, {{0, 0, 999, 0}});
  EXPECT_FALSE(data_receiver->has_received());
  data_receiver->receive(1, large, after(kLongestTransfer));
  EXPECT_EQ(large.count, kLarge);
  EXPECT_TRUE(large.holds(pattern(1, kLarge)));
}

TEST_P(Transports, DeliversSomeColumnsOfMoreThanAnyBufferHolds) {
  constexpr Gaps kGaps{3002, 1000};
  constexpr int64_t kRows = kMessageBytes * 7 / 2 / kGaps.run;
  constexpr int64_t kRow = kGaps.run + kGaps.gap;
  OneSlot columns(device(0), kRows * kGaps.run);
  auto first = send(0, 1, {{0, 0, 10, 0}});
  auto second = send(1, 1, {{0, 10, kRows * kGaps.run - 10, 10, kGaps}}, kRows * kRow);
  data_receiver->receive(1, columns, after(kLongestTransfer));
  EXPECT_TRUE(data_receiver->has_received());
  const std::vector<std::byte> matrix = pattern(1, kRows * kRow);
  std::vector<std::byte> expected;
  for (auto row = matrix.begin(); row != matrix.end(); row += kRow)
    expected.insert(expected.end(), row, row + kGaps.run);
  EXPECT_EQ(columns.count, std::ssize(expected));
  EXPECT_TRUE(columns.holds(expected));
}

TEST_P(Transports, ASenderMayHaveNothingToSend) {
  auto first = send(0, 1, {});
  auto second = send(1, 1, {{0, 0, 1, 0}});
  data_receiver->receive(1, sink, after(30));
  EXPECT_EQ(sink.count, 1);
}

TEST_P(Transports, TheEngineStopsWaitingForASilentSender) {
  auto sending = send(0, 1, {});
  EXPECT_TRUE(fails_with("timed out", [&] { data_receiver->receive(1, sink, after(0.05)); }));
  EXPECT_FALSE(data_receiver->connected());
}

TEST_P(Transports, ASenderStopsWaitingForASilentEngine) {
  ranks[0]->start(1, kSize, {{0, 0, kSize, 0}});
  EXPECT_TRUE(fails_with("timed out", [&] { ranks[0]->finish(0.05); }));
}

// The survivor finishes only afterwards. If it finished first, it could rightly succeed.
TEST_P(Transports, ASenderThatDiesFailsTheEngineAndTheOthers) {
  for (const int rank : {0, 1}) ranks[rank]->start(1, kSize, {{0, 0, kSize, 0}});
  ranks[0].reset();
  EXPECT_TRUE(fails_with("connection", [&] { data_receiver->receive(1, sink, after(1000)); }));
  EXPECT_TRUE(fails_with("connection", [&] { ranks[1]->finish(1000); }));
}

TEST_P(Transports, AnEngineThatGoesFailsASendInProgress) {
  auto sending = send(0, 1, {{0, 0, kSize, 0}});
  data_receiver.reset();
  const Clock::time_point start = Clock::now();
  EXPECT_THROW(sending.get(), Error);
  EXPECT_LT(seconds_since(start), 25) << "it only ran into its deadline";
}

TEST_P(Transports, AChunkThatTheSinkRefusesFailsBothEnds) {
  auto sending = send(0, 1, {{7, 0, kSize, 0}});
  auto idle = send(1, 1, {});
  EXPECT_TRUE(fails_with("no such slot", [&] { data_receiver->receive(1, sink, after(1000)); }));
  EXPECT_TRUE(fails_with("was closed", [&] { sending.get(); }));
}

TEST_P(Transports, ChunksOfAnotherVersionAreRefused) {
  auto sending = send(0, 1, {{0, 0, 8, 0}});
  const auto receive = [&] { data_receiver->receive(2, sink, after(1000)); };
  if (GetParam().transport.sends_by_kernel) {  // the worker speaks first, so the rank refuses
    EXPECT_TRUE(fails_with("was closed", receive));
    EXPECT_TRUE(fails_with("during update 1", [&] { sending.get(); }));
  } else {
    EXPECT_TRUE(fails_with("during update 2", receive));
  }
  EXPECT_EQ(sink.count, 0);
}

TEST_P(Transports, AbortEndsAWaitFromAnotherThread) {
  auto waiting =
      std::async(std::launch::async, [&] { data_receiver->receive(1, sink, after(1000)); });
  data_receiver->abort();
  EXPECT_THROW(waiting.get(), Error);
}

TEST_P(Transports, ADiallerWithTheWrongKeyIsNoSender) {
  listen();
  dial(0, random_key());
  EXPECT_TRUE(fails_with("timed out", [&] { data_receiver->accept(1, after(0.05)); }));
}

}  // namespace
}  // namespace weightsync
