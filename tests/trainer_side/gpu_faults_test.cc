// What only the stand-in can show.
#include "sync/socket.h"
#include "tests/failure.h"
#include "tests/routes.h"
#include "tests/stand_in/stand_in.h"
#include "tests/trainer_side/engines.h"

namespace weightsync::trainer_side {
namespace {

class GpuFaults : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Each, GpuFaults, testing::Values("nccl", "cuda_ipc", "tcp"),
                         [](const auto& info) { return info.param; });

// The calls are those of the handshake, the capture, the transfer and the swap, on both sides.
TEST_P(GpuFaults, WhicheverCallFailsTheEngineIsWholeOrSaysSoAndTheNextVersionArrives) {
  TestTrainer trainer(64);
  int failures = 0;
  for (int64_t nth = 1;; ++nth) {
    TestEngine engine(trainer.manifest,
                      cards::card(std::string_view(GetParam()) == "nccl" ? 1 : 0));
    const PublisherOptions options{.urls = {engine.url()}, .transport = GetParam(), .timeout = 30};
    trainer.connect(options);
    trainer.deliver(1);
    trainer.publisher.reset();
    trainer.write(2);

    stand_in::fail_call(nth);
    const Clock::time_point start = Clock::now();
    const auto failure = failure_of([&] {
      trainer.connect(options);
      trainer.publisher->publish(trainer.describe(), 2, false)->wait(Update::kUntilAll, after(100));
    });
    const bool has_failed = stand_in::fail_call(0);
    ASSERT_LT(seconds_since(start), 25) << "call " << nth << " was found only by a deadline";
    const Json status = engine.control("", nullptr);
    if (status["state"] != "broken") {
      ASSERT_EQ(status["version"], failure ? 1 : 2) << "call " << nth;
      ASSERT_TRUE(trainer.is_served_by(engine, status["version"])) << "call " << nth;
    }
    if (!has_failed) break;
    if (failure) {
      ++failures;
      EXPECT_NE(std::string_view(failure->what()).find("told to fail"), std::string_view::npos)
          << "call " << nth << " gave: " << failure->what();
    }
    if (!trainer.publisher) trainer.connect(options);
    trainer.deliver(3);
    ASSERT_TRUE(trainer.is_served_by(engine, 3)) << "call " << nth;
  }
  EXPECT_GT(failures, 20);
}

TEST(GpuRoom, WithNoneForASnapshotTheErrorSaysWhatToDoAndThatWorks) {
  TestTrainer trainer(1 << 20);
  TestEngine engine(trainer.manifest, cards::card(0));
  const auto others = gpu::allocate(0, gpu::driver::room(0).free - (1 << 20));
  trainer.connect({.urls = {engine.url()}});
  EXPECT_TRUE(fails_with("no room for 4 MiB, with 1 MiB free. With the transport shm or tcp",
                         [&] { trainer.publish(1); }));
  trainer.connect({.urls = {engine.url()}, .transport = "shm"});
  trainer.deliver(1);
  EXPECT_TRUE(trainer.is_served_by(engine, 1));
}

TEST(GpuRoom, WithRoomForOneSnapshotAPublishWaitsForTheSave) {
  const Path folder = std::filesystem::temp_directory_path() / random_key();
  TestTrainer trainer(1 << 20);
  TestEngine engine(trainer.manifest, cards::card(0));
  const auto others = gpu::allocate(0, gpu::driver::room(0).free - (5 << 20));
  trainer.connect({.urls = {engine.url()}, .checkpoints = {folder}});
  for (const uint8_t value : {1, 2, 3}) {
    trainer.write(value);
    EXPECT_NO_THROW(trainer.publisher->save(trainer.describe(), value));
  }
  EXPECT_NO_THROW(trainer.publisher->close(true));
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace weightsync::trainer_side
