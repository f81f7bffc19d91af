// One suite for every transport.
#include "sync/transport/transport.h"

#include <cstring>
#include <future>

#include "sync/socket.h"
#include "tests/chance.h"
#include "tests/failure.h"

namespace weightsync {
namespace {

constexpr int64_t kSize = 40 << 20;  // more than the window of credits

class OneSlot final : public Sink {
 public:
  bool adopt(const Chunk& /*chunk*/, const std::shared_ptr<Loan>& /*loan*/) override {
    return false;
  }
  std::byte* claim(const Chunk& chunk) override {
    if (chunk.slot != 0) throw Error("no such slot");
    return &bytes[chunk.offset];
  }
  void landed(const Chunk& chunk) override { count += chunk.size; }

  std::vector<std::byte> bytes = std::vector<std::byte>(kSize);
  std::atomic<int64_t> count = 0;
};

class Transports : public testing::TestWithParam<Transport> {
 protected:
  void SetUp() override {
    snapshot->file = create_memory_file(kSize);
    snapshot->memory = Mapping::shared(snapshot->file);
    for (int i = 0; i < 2; ++i) senders.push_back(dial(key));
    inlet->accept(2, after(10));
  }

  std::unique_ptr<Sender> dial(const std::string& with) const {
    return GetParam().dial("127.0.0.1", inlet->address(), with, after(10));
  }

  std::future<void> send(int sender, uint64_t sequence, std::vector<Chunk> chunks) {
    senders[sender]->start({sequence, snapshot, std::move(chunks), {snapshot->id}}, after(30));
    return std::async(std::launch::async, [=, this] { senders[sender]->finish(after(30)); });
  }

  const std::string key = random_key();
  std::unique_ptr<Inlet> inlet = GetParam().listen("127.0.0.1", key);
  std::vector<std::unique_ptr<Sender>> senders;
  std::shared_ptr<Snapshot> snapshot = std::make_shared<Snapshot>();
  OneSlot sink;
};

INSTANTIATE_TEST_SUITE_P(Each, Transports, testing::ValuesIn(transports_named("auto")),
                         [](const auto& info) { return std::string(info.param.name); });

TEST_P(Transports, DeliversEachByteOnceVersionAfterVersion) {
  Chance chance(0);
  for (uint64_t sequence = 1; sequence <= 3; ++sequence) {
    const std::vector<std::byte> expected = chance.bytes(kSize);
    std::memcpy(snapshot->memory->data(), expected.data(), kSize);
    const int64_t cut = chance.between(1, 5000);
    auto first = send(0, sequence, {{0, 0, cut, 0}});
    auto second = send(1, sequence, {{0, cut, kSize - cut, cut}});
    inlet->receive(sequence, sink, after(30));
    first.get();
    second.get();
    EXPECT_EQ(sink.count.exchange(0), kSize);
    EXPECT_TRUE(sink.bytes == expected);
  }
  EXPECT_EQ(snapshot.use_count(), 1) << "a finished send still holds its lease";
}

TEST_P(Transports, ASenderMayHaveNothingToSend) {
  auto first = send(0, 1, {});
  auto second = send(1, 1, {{0, 0, 1, 0}});
  inlet->receive(1, sink, after(30));
  EXPECT_EQ(sink.count, 1);
}

TEST_P(Transports, TheEngineStopsWaitingForASilentSender) {
  auto sending = send(0, 1, {});
  EXPECT_TRUE(fails_with("timed out", [&] { inlet->receive(1, sink, after(0.05)); }));
  EXPECT_FALSE(inlet->connected());
}

TEST_P(Transports, ASenderStopsWaitingForASilentEngine) {
  senders[0]->start({1, snapshot, {{0, 0, kSize, 0}}, {}}, after(30));
  EXPECT_TRUE(fails_with("timed out", [&] { senders[0]->finish(after(0.05)); }));
}

TEST_P(Transports, ASenderThatDiesFailsTheEngineAndTheOthers) {
  senders[1].reset();
  EXPECT_TRUE(fails_with("connection", [&] { inlet->receive(1, sink, after(1000)); }));
  EXPECT_TRUE(fails_with("was closed", [&] { send(0, 1, {{0, 0, kSize, 0}}).get(); }));
}

TEST_P(Transports, AChunkThatTheSinkRefusesFailsBothEnds) {
  auto sending = send(0, 1, {{7, 0, kSize, 0}});
  EXPECT_TRUE(fails_with("no such slot", [&] { inlet->receive(1, sink, after(1000)); }));
  EXPECT_TRUE(fails_with("was closed", [&] { sending.get(); }));
}

TEST_P(Transports, ChunksOfAnotherVersionAreRefused) {
  auto sending = send(0, 1, {{0, 0, 8, 0}});
  EXPECT_TRUE(fails_with("during update 2", [&] { inlet->receive(2, sink, after(1000)); }));
  EXPECT_EQ(sink.count, 0);
}

TEST_P(Transports, AbortEndsAWaitFromAnotherThread) {
  auto waiting = std::async(std::launch::async, [&] { inlet->receive(1, sink, after(1000)); });
  inlet->abort();
  EXPECT_THROW(waiting.get(), Error);
}

TEST_P(Transports, ADiallerWithTheWrongKeyIsNoSender) {
  inlet = GetParam().listen("127.0.0.1", key);
  const auto stranger = dial(random_key());
  EXPECT_TRUE(fails_with("timed out", [&] { inlet->accept(1, after(0.05)); }));
}

}  // namespace
}  // namespace weightsync
