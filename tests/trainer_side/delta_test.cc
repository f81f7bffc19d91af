// Tests deltas, from ranks that are threads to engines with several workers.
#include "tests/support/failure.h"
#include "tests/trainer_side/ranks.h"
#include "tests/trainer_side/sliced_engine.h"

namespace weightsync::trainer_side {
namespace {

class Deltas : public testing::TestWithParam<Ends> {};

TEST_P(Deltas, BringEachSlotItsBitsAfterDriftAndRollbackToo) {
  enum Step : uint8_t { kFull, kPlain, kUndone, kAfterRollback, kDrifted, kPlainAgain, kSteps };
  for (int seed = 0; seed < 18; ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    Chance chance(seed);
    const Manifest tensors = any_tensors(chance);
    std::vector<Values> versions = versions_of(tensors, kSteps, chance);
    const SlicedEngine engine(tensors, static_cast<SwapMode>(seed % 3), GetParam().engine(),
                              chance);
    on_ranks(1 + seed / 6, [&](Group& group, SocketGroup& /*socket_group*/) {
      Values* values = versions.data();
      const ModelSource model = describe(tensors, values, group, GetParam().trainer(group.rank()));
      Publisher publisher({std::shared_ptr<void>(), &group}, model,
                          {.urls = {engine.coordinator().url()},
                           .transport = seed % 2 == 0 ? "tcp" : "shm",
                           .delta = true});
      int64_t full = 0;
      for (int step = 0; step < kSteps; ++step) {
        values = &versions[step];
        if (group.rank() == 0 && step == kDrifted) engine.drift();
        const auto update = publisher.publish(model, step, false);
        const EngineReport sent = update->wait(Update::kUntilAll, after(60)).value().engines.at(0);
        if (step == kFull) full = sent.bytes_sent;
        const bool is_off_base = step == kAfterRollback || step == kDrifted;
        EXPECT_EQ(sent.notes.size(), is_off_base ? 1 : 0) << "step " << step;
        EXPECT_TRUE(step == kFull || is_off_base || sent.bytes_sent < full / 20) << "step " << step;
        if (group.rank() > 0) continue;
        EXPECT_TRUE(engine.holds(tensors, *values)) << "step " << step;
        if (step != kUndone) continue;
        EXPECT_EQ(engine.coordinator().receiver.rollback(), kPlain);
        EXPECT_TRUE(engine.holds(tensors, versions[kPlain]));
      }
      publisher.close(true);
    });
  }
}

// One rank, and a version of which few words change.
class DeltaPair : public Deltas {
 protected:
  EngineReport deliver(int step) {
    values = &versions[step];
    return publisher->publish(model, step, false)
        ->wait(Update::kUntilAll, after(60))
        ->engines.at(0);
  }
  void connect(const TestEngine& engine, const std::string& transport = "auto") {
    publisher.emplace(
        alone, model,
        PublisherOptions{.urls = {engine.url()}, .transport = transport, .delta = true});
  }

  Chance chance{1};
  Manifest tensors{{{"a"}, {60, 50}, DType::kI32}, {{"b"}, {60, 50}, DType::kI32}};
  std::vector<Values> versions = versions_of(tensors, 4, chance);
  Values* values = versions.data();
  std::shared_ptr<Group> alone = std::make_shared<SingleRankGroup>();
  ModelSource model = describe(tensors, values, *alone, GetParam().trainer());
  std::optional<Publisher> publisher;
};

TEST_P(DeltaPair, AStridedSlotIsEditedAndRestored) {
  TestEngine engine(tensors, GetParam().engine(), {.swap = SwapMode::kInPlace});
  engine.views[0].strides = {1, 60};
  const auto held = [&] {
    std::vector<std::byte> bytes(tensors[0].bytes());
    std::vector<std::byte> laid = engine.bytes(0);
    TensorView{laid.data(), DType::kI32, {60, 50}, {1, 60}}.read(0, tensors[0].count(),
                                                                 bytes.data());
    return bytes;
  };
  connect(engine);
  deliver(0);
  EXPECT_LT(deliver(1).bytes_sent, 300);
  EXPECT_EQ(held(), versions[1][0]);
  engine.receiver.rollback();
  EXPECT_EQ(held(), versions[0][0]);
}

// A difference would be added to the same word twice.
TEST_P(DeltaPair, SlotsThatShareMemoryGetFullVersions) {
  if (GetParam().to_gpu) GTEST_SKIP() << "a GPU refuses such slots";
  for (Values& version : versions) version[1] = version[0];
  TestEngine engine(tensors, GetParam().engine(), {.swap = SwapMode::kCopy});
  engine.views[1] = engine.views[0];
  connect(engine);
  for (int step = 0; step < 3; ++step) {
    deliver(step);
    EXPECT_EQ(engine.bytes(0), versions[step][0]);
  }
  const EngineReport last = deliver(3);
  EXPECT_EQ(last.bytes_sent, 2 * tensors[0].bytes());
  EXPECT_NE(last.notes.at(0).find("overlap"), std::string::npos);
}

TEST_P(DeltaPair, ARollbackIsRefusedIfSlotsHaveComeToShareMemory) {
  for (Values& version : versions) version[1] = version[0];
  TestEngine engine(tensors, GetParam().engine(), {.swap = SwapMode::kCopy});
  connect(engine);
  deliver(0);
  deliver(1);
  engine.views[1] = engine.views[0];
  EXPECT_TRUE(fails_with("overlap in memory", [&] { engine.receiver.rollback(); }));
  EXPECT_EQ(engine.bytes(0), versions[1][0]);
}

TEST_P(DeltaPair, ARollbackIsRefusedIfTheWeightsHaveDriftedSince) {
  TestEngine engine(tensors, GetParam().engine(), {.swap = SwapMode::kInPlace});
  connect(engine);
  deliver(0);
  deliver(1);
  flip_a_bit(engine.views[1]);
  EXPECT_TRUE(fails_with("no longer holds step 0", [&] { engine.receiver.rollback(); }));
  EXPECT_EQ(engine.bytes(0), versions[1][0]);
}

TEST_P(DeltaPair, ARefusedOrReleasedVersionIsNoBase) {
  for (TensorInfo& tensor : tensors) tensor.dtype = DType::kF32;
  versions.assign(4, {chance.numbers(DType::kF32, 3000), chance.numbers(DType::kF32, 3000)});
  for (int step = 1; step < 4; ++step) versions[step][0][size_t{4} * step] ^= std::byte{1};
  std::ranges::fill(versions[1][1], std::byte{0xff});
  const TestEngine engine(tensors, GetParam().engine(), {.swap = SwapMode::kInPlace});
  connect(engine);
  deliver(0);
  EXPECT_TRUE(fails_with("b holds NaN", [&] { deliver(1); }));
  EXPECT_EQ(engine.bytes(0), versions[0][0]);
  EXPECT_TRUE(deliver(2).notes.empty());
  EXPECT_LT(deliver(3).bytes_sent, 20);
  publisher->release();
  EXPECT_TRUE(deliver(0).notes.empty());
  EXPECT_EQ(engine.bytes(0), versions[0][0]);
  EXPECT_EQ(engine.bytes(1), versions[0][1]);
}

class GpuPair : public DeltaPair {};

TEST_P(GpuPair, ASlotThatLeavesTheGpuGetsFullVersionsUntilItIsBack) {
  TestEngine engine(tensors, gpus::device(0), {.swap = SwapMode::kCopy});
  connect(engine);
  deliver(0);
  deliver(1);
  std::vector<std::byte> offloaded = engine.bytes(1);
  const TensorView on_gpu = std::exchange(
      engine.views[1], TensorView::contiguous(offloaded.data(), DType::kI32, {60, 50}));
  EXPECT_TRUE(fails_with("b has left cuda:0", [&] { engine.receiver.rollback(); }));
  EXPECT_NE(deliver(2).notes.back().find("off their GPU"), std::string::npos);
  EXPECT_EQ(offloaded, versions[2][1]);
  engine.views[1] = on_gpu;
  deliver(3);
  EXPECT_LT(deliver(2).bytes_sent, 300);
  EXPECT_EQ(engine.bytes(1), versions[2][1]);
}

TEST_P(GpuPair, ATransportBetweenGpusSendsFullVersionsAndSaysSo) {
  const TestEngine engine(tensors, gpus::device(0));
  connect(engine, "cuda_ipc");
  deliver(0);
  const EngineReport sent = deliver(1);
  EXPECT_EQ(sent.bytes_sent, 2 * tensors[0].bytes());
  EXPECT_EQ(sent.notes.at(0), "it gets no deltas over cuda_ipc");
  EXPECT_EQ(engine.bytes(0), versions[1][0]);
}

TEST_P(GpuPair, AWriteThatWasStillQueuedIsNotBuiltUpon) {
  model = describe(tensors, values, *alone, Device());
  for (const SwapMode swap : {SwapMode::kCopy, SwapMode::kInPlace}) {
    TestEngine engine(tensors, GetParam().engine(), {.swap = swap});
    connect(engine);
    for (const int step : {0, 1}) deliver(step);
    gpu::Stream requests(0);
    std::shared_ptr<void> stall = gpus::stall(requests);
    requests.copy(engine.views[0].data, engine.views[1].data, 64);
    const std::jthread waking([&] {
      gpu::poll([&] { return engine.control("", nullptr)["state"] == "swapping"; }, after(60));
      stall.reset();
    });
    EXPECT_TRUE(fails_with("has written to a", [&] { deliver(2); }));
    deliver(3);
    EXPECT_EQ(engine.bytes(0), versions[3][0]);
    publisher.reset();
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Deltas, testing::ValuesIn(kEnds), name_of_ends);
INSTANTIATE_TEST_SUITE_P(Each, DeltaPair, testing::ValuesIn(kEnds), name_of_ends);
INSTANTIATE_TEST_SUITE_P(Each, GpuPair, testing::Values(kEnds.back()), name_of_ends);

TEST(BreakEven, FallsAsTheLinkGetsFaster) {
  EXPECT_EQ(break_even(125e6), kDensestDelta);
  EXPECT_GT(break_even(1.25e9), 0.04);
  EXPECT_LT(break_even(5e9), break_even(1.25e9));
  EXPECT_EQ(break_even(50e9), 0);
}

}  // namespace
}  // namespace weightsync::trainer_side
