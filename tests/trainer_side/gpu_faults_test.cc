// Tests failing GPU calls and full GPU memory, which only the stand-in for CUDA can produce.
#include "sync/net/socket.h"
#include "tests/support/failure.h"
#include "tests/support/routes.h"
#include "tests/support/stand_in/stand_in.h"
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
                      gpus::device(std::string_view(GetParam()) == "nccl" ? 1 : 0));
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

// Of a tensor's 64 words, one changes.
TEST(GpuDeltaFaults, WhicheverCallFailsTheEngineIsWholeOrSaysSoAndTheNextVersionArrives) {
  const Manifest tensors{{{"only"}, {64}, DType::kI16}};
  const auto version = [](int step) {
    std::vector<std::byte> bytes(128);
    bytes[step] = std::byte{1};
    return bytes;
  };
  const std::array weights{gpu::allocate(0, 128), gpu::allocate(0, 128), gpu::allocate(0, 128)};
  for (int step = 0; step < 3; ++step)
    gpus::put(gpus::device(0), weights[step]->data(), version(step));
  gpu::Stream stream(0);
  const auto at = [&](int step) -> ModelSource {
    return [&, step] {
      const TensorView view{weights[step]->data(), DType::kI16, {64}, {1}, gpus::device(0)};
      return Model{.tensors = {{{.info = tensors[0], .view = view}}},
                   .device = view.device,
                   .stream = stream.use()};
    };
  };
  for (const SwapMode swap : {SwapMode::kFlip, SwapMode::kInPlace}) {
    int failures = 0;
    int in_full = 0;
    for (int64_t nth = 1;; ++nth) {
      SCOPED_TRACE(cat("call ", nth));
      const TestEngine engine(tensors, gpus::device(0), {.swap = swap});
      Publisher publisher(std::make_shared<SingleRankGroup>(), at(0),
                          {.urls = {engine.url()}, .delta = true});
      const auto deliver = [&](int step) {
        return publisher.publish(at(step), step, false)
            ->wait(Update::kUntilAll, after(100))
            ->engines.at(0)
            .bytes_sent;
      };
      deliver(0);
      stand_in::fail_call(nth);
      const auto failure = failure_of([&] { in_full += deliver(1) < 10 ? 0 : 1; });
      if (!stand_in::fail_call(0)) break;
      failures += failure ? 1 : 0;
      const Json status = engine.control("", nullptr);
      if (status["state"] != "broken") {
        ASSERT_EQ(status["version"], failure ? 0 : 1);
        ASSERT_EQ(engine.bytes(0), version(status["version"]));
      }
      deliver(2);
      ASSERT_EQ(engine.bytes(0), version(2));
    }
    EXPECT_EQ(in_full, 1);  // when the list of changes cannot be pinned
    EXPECT_GT(failures, 20);
  }
}

TEST(LowGpuMemory, VersionsGoInFullIfDeltaBuffersDoNotFit) {
  TestTrainer trainer(1 << 20);
  TestEngine engine(trainer.manifest, Device());
  trainer.connect({.urls = {engine.url()}, .delta = true});
  trainer.deliver(1);
  const auto others = gpu::allocate(0, gpu::driver::memory_info(0).free - (1 << 20));
  EXPECT_EQ(trainer.deliver(2).engines.at(0).bytes_sent, 4 << 20);
  EXPECT_TRUE(trainer.is_served_by(engine, 2));
}

TEST(LowGpuMemory, IfNoSnapshotFitsTheErrorSaysWhatToDoAndThatWorks) {
  TestTrainer trainer(1 << 20);
  TestEngine engine(trainer.manifest, gpus::device(0));
  const auto others = gpu::allocate(0, gpu::driver::memory_info(0).free - (1 << 20));
  trainer.connect({.urls = {engine.url()}});
  EXPECT_TRUE(
      fails_with("too little free memory for 4 MiB, with 1 MiB free. With the transport shm or tcp",
                 [&] { trainer.publish(1); }));
  trainer.connect({.urls = {engine.url()}, .transport = "shm"});
  trainer.deliver(1);
  EXPECT_TRUE(trainer.is_served_by(engine, 1));
}

TEST(LowGpuMemory, IfOnlyOneSnapshotFitsAPublishWaitsForTheSave) {
  const Path folder = std::filesystem::temp_directory_path() / random_key();
  TestTrainer trainer(1 << 20);
  TestEngine engine(trainer.manifest, gpus::device(0));
  const auto others = gpu::allocate(0, gpu::driver::memory_info(0).free - (5 << 20));
  trainer.connect({.urls = {engine.url()}, .checkpoints = {folder}});
  for (const uint8_t value : {1, 2, 3}) {
    trainer.write(value);
    EXPECT_NO_THROW(trainer.publisher->save(trainer.describe(), value));
  }
  EXPECT_NO_THROW(trainer.publisher->close(true));
  std::filesystem::remove_all(folder);
}

// This runs on the stand-in only, because a real GPU's free memory also depends on NCCL's buffers.
// The stand-in would count what cuda_ipc maps as the engine's own memory.
TEST(GpuMemory, AnEngineTakesAtMostASecondCopyAnd64Megabytes) {
  constexpr int64_t kVersionBytes = 80 << 20;
  TestTrainer trainer(kVersionBytes / 4);
  for (const char* transport : {"nccl", "shm", "tcp"}) {
    const int64_t free = gpu::driver::memory_info(1).free;
    const TestEngine engine(trainer.manifest, gpus::device(1));
    trainer.connect({.urls = {engine.url()}, .transport = transport});
    trainer.deliver(1);
    trainer.deliver(1);
    EXPECT_LE(free - gpu::driver::memory_info(1).free, 2 * kVersionBytes + 64'000'000) << transport;
    trainer.publisher.reset();
  }
}

}  // namespace
}  // namespace weightsync::trainer_side
