// Tests where an engine on a GPU stages a version, and what the trainer says about that.
#include "tests/support/failure.h"
#include "tests/trainer_side/engines.h"

namespace weightsync::trainer_side {
namespace {

class StagingOnAGpu : public testing::Test {
 protected:
  static constexpr int64_t kVersionBytes = 4 << 20;

  WorkerStaging forecast() {
    return trainer.publisher.value().preview(trainer.describe()).staging.begin()->second.at(0);
  }
  static bool was_pinned(const Report& report) {
    return std::ranges::any_of(report.engines.at(0).notes, [](const std::string& note) {
      return note.starts_with("staged in pinned host memory");
    });
  }

  TestTrainer trainer{kVersionBytes / 4};
};

TEST_F(StagingOnAGpu, AVersionGoesWhereExplainSaysInEachSwapMode) {
  for (const bool is_full : {false, true}) {
    for (const SwapMode swap : {SwapMode::kCopy, SwapMode::kFlip, SwapMode::kInPlace}) {
      const TestEngine engine(trainer.manifest, gpus::device(0), {.swap = swap});
      const std::shared_ptr<Memory> others = is_full ? gpus::fill_up(0) : nullptr;
      trainer.is_offloaded = true;
      trainer.connect({.urls = {engine.url()}, .transport = "tcp"});
      const bool stages = swap != SwapMode::kInPlace;
      const WorkerStaging staging = forecast();
      EXPECT_EQ(staging.place, !stages ? "in_place" : is_full ? "pinned" : "gpu");
      EXPECT_EQ(staging.bytes, stages ? kVersionBytes : 0);
      for (const uint8_t value : {1, 2}) {
        EXPECT_EQ(was_pinned(trainer.deliver(value)), stages && is_full);
        EXPECT_TRUE(trainer.is_served_by(engine, value));
      }
      trainer.publisher.reset();
    }
  }
}

TEST_F(StagingOnAGpu, AFlipWithNoRoomIsNotCopiedIntoMemoryThatAnotherModelShares) {
  const TestEngine engine(TestEngine::whole(trainer.manifest), gpus::device(0),
                          {.swap = SwapMode::kFlip},
                          {.require_unshared = [] { throw Error("it is shared"); }});
  const std::vector<std::byte> before = engine.bytes(0);
  const std::shared_ptr<Memory> others = gpus::fill_up(0);
  trainer.is_offloaded = true;
  trainer.connect({.urls = {engine.url()}, .transport = "tcp"});
  EXPECT_TRUE(fails_with("it is shared", [&] { trainer.deliver(1); }));
  EXPECT_EQ(engine.bytes(0), before);
  trainer.publisher.reset();
}

TEST_F(StagingOnAGpu, AFullGpuTakesDeltasOnTheDeviceWithNoOptionSet) {
  const TestEngine engine(trainer.manifest, gpus::device(0));
  const std::shared_ptr<Memory> others = gpus::fill_up(0);
  trainer.is_offloaded = true;
  trainer.connect({.urls = {engine.url()}, .transport = "tcp"});
  EXPECT_TRUE(was_pinned(trainer.deliver(1)));
  trainer.deliver(1);  // the trainer may not have kept the first version as a base
  const Report report = trainer.deliver(1);
  EXPECT_LT(report.engines.at(0).bytes_sent, kVersionBytes / 100);
  EXPECT_FALSE(was_pinned(report));
  EXPECT_TRUE(trainer.is_served_by(engine, 1));
  trainer.publisher.reset();
}

}  // namespace
}  // namespace weightsync::trainer_side
