// Tests publishing to receivers, with a GPU on either side.
#include "sync/checkpoint/reader.h"
#include "sync/net/socket.h"
#include "tests/support/certificate.h"
#include "tests/support/failure.h"
#include "tests/support/routes.h"
#include "tests/trainer_side/engines.h"
#include "tests/trainer_side/example.h"
#include "tests/trainer_side/ranks.h"
#include "trainer_side/capture/full_tensors.h"

namespace weightsync::trainer_side {
namespace {

namespace fs = std::filesystem;

class GpuPublishers : public testing::TestWithParam<Route> {
 protected:
  static bool by_nccl() { return GetParam().transport.name == "nccl"; }
  static Device engine_device() {
    return GetParam().to_gpu ? gpus::device(by_nccl() ? 2 : 0) : Device();
  }
  void SetUp() override {
    if (by_nccl() && gpus::count() < 3) GTEST_SKIP() << "within one process, NCCL needs more cards";
  }
  void TearDown() override {
    trainer.publisher.reset();
    fs::remove_all(folder);
  }

  PublisherOptions options_for(std::vector<std::string> urls) const {
    return {.urls = std::move(urls),
            .checkpoints = {folder},
            .transport = std::string(GetParam().transport.name),
            .timeout = 20};
  }

  const Path folder = fs::temp_directory_path() / random_key();
  TestTrainer trainer;
};

std::vector<Route> routes_from_gpu() {
  std::vector<Route> all = routes();
  std::erase_if(all, [](const Route& route) { return !route.from_gpu; });
  return all;
}

INSTANTIATE_TEST_SUITE_P(Each, GpuPublishers, testing::ValuesIn(routes_from_gpu()),
                         [](const auto& info) { return info.param.name(); });

TEST_P(GpuPublishers, EngineAndCheckpointGetTheCpusBitsForAnyShardingAndSwap) {
  for (int seed = 0; seed < 9; ++seed) {
    const int ranks = 1 + seed % 2;
    const Example example(seed, seed % 4 == 3 ? 1 : ranks);
    TestEngine engine(choose_dtypes(example.on_rank(0).manifest(), {}, DType::kBF16),
                      engine_device(), {.swap = static_cast<SwapMode>(seed % 3)});
    on_ranks(ranks, [&](Group& group, SocketGroup& /*socket_group*/) {
      Model model = example.on_rank(group.rank(), gpus::device(group.rank()));
      gpu::Stream stream(model.device.index);
      model.stream = stream.use();
      const auto describe = [&] { return model; };
      Publisher publisher({&group, [](Group*) {}}, describe, options_for({engine.url()}));
      for (const bool save : {false, true}) publisher.publish(describe, seed, save);
      EXPECT_NO_THROW(publisher.close(true));
    });
    const CheckpointFolder saved(folder / cat("step-", seed));
    for (size_t i = 0; i < example.expected.size(); ++i) {
      ASSERT_EQ(engine.bytes(i), example.expected[i]) << "seed " << seed;
      const TensorView& view = saved.views[positions_of(saved.tensors).at(engine.slots[i].name())];
      ASSERT_EQ(gpus::get({}, view.data, engine.slots[i].bytes()), example.expected[i]);
    }
  }
}

TEST_P(GpuPublishers, CaptureFallsBetweenTheTrainersWritesAndTheHostWaitsForNeither) {
  if (by_nccl()) GTEST_SKIP() << "publish waits for NCCL's sends";
  TestEngine engine(trainer.manifest, engine_device());
  trainer.connect(options_for({engine.url()}));
  trainer.deliver(1);
  std::shared_ptr<void> stall = gpus::stall(trainer.stream);
  const std::shared_ptr<Update> update = trainer.publish(2);
  trainer.write(3);
  EXPECT_FALSE(update->wait(Update::kUntilAll, after(0.05)));
  stall.reset();
  const Report report = update->wait(Update::kUntilAll, after(100)).value();
  EXPECT_TRUE(trainer.is_served_by(engine, 2));
  EXPECT_EQ(report.version_id, engine.control("", nullptr)["version_id"].get<std::string>());
}

TEST_P(GpuPublishers, OnlyNcclSendsHoldUpTheHost) {
  TestEngine engine(trainer.manifest, engine_device(), {.swap = SwapMode::kInPlace});
  trainer.connect(options_for({engine.url()}));
  trainer.deliver(1);
  std::shared_ptr<void> stall = gpus::stall(trainer.stream);
  auto publishing = std::async(std::launch::async, [&] { return trainer.publish(2); });
  const auto timeout = std::chrono::milliseconds(by_nccl() ? 100 : 15000);
  EXPECT_EQ(publishing.wait_for(timeout) == std::future_status::timeout, by_nccl());
  stall.reset();
  publishing.get()->wait(Update::kUntilAll, after(100));
  EXPECT_TRUE(trainer.is_served_by(engine, 2));
}

TEST_P(GpuPublishers, NaNIsRefusedByTheWaitAndHarmsNoEngine) {
  for (const SwapMode swap : {SwapMode::kCopy, SwapMode::kInPlace}) {
    TestEngine engine(trainer.manifest, engine_device(), {.swap = swap});
    trainer.connect(options_for({engine.url()}));
    trainer.deliver(1);
    EXPECT_TRUE(fails_with("step 0 was refused: first holds NaN",
                           [&] { trainer.deliver(TestTrainer::kNaN, true); }));
    EXPECT_TRUE(trainer.is_served_by(engine, 1));
    EXPECT_EQ(engine.control("", nullptr)["version"], 1);
    EXPECT_FALSE(fs::exists(folder / "step-0"));
    trainer.deliver(2);
    EXPECT_TRUE(trainer.is_served_by(engine, 2));
  }
}

TEST_P(GpuPublishers, AnEnginesDeathLeavesTheOthersLinkUp) {
  TestEngine survivor(trainer.manifest, engine_device());
  auto doomed = std::make_unique<TestEngine>(trainer.manifest, engine_device());
  trainer.connect(options_for({doomed->url(), survivor.url()}));
  trainer.deliver(1);
  std::shared_ptr<void> stall = gpus::stall(trainer.stream);
  auto publishing = std::async(std::launch::async, [&] { return trainer.publish(2); });
  publishing.wait_for(std::chrono::milliseconds(by_nccl() ? 200 : 15000));
  const std::string url = doomed->url();
  // Closing waits for the copies that the engine has queued, and they for the stream.
  const std::jthread dying([&] { doomed->receiver.close(); });
  const auto has_hung_up = [&] {
    bool is_connected = false;
    failure_of([&] { is_connected = doomed->control("", nullptr)["trainer_connected"]; });
    return !is_connected;
  };
  gpu::poll(has_hung_up, after(100));
  stall.reset();
  EXPECT_TRUE(fails_with(url, [&] { publishing.get()->wait(Update::kUntilAll, after(100)); }));
  EXPECT_TRUE(trainer.is_served_by(survivor, 1));
  EXPECT_EQ(survivor.control("", nullptr)["trainer_connected"], true);
}

TEST_P(GpuPublishers, StridedSlotsAndSlotsOnTheHostAreFilledInTheirPlaces) {
  for (const SwapMode swap : {SwapMode::kCopy, SwapMode::kInPlace}) {
    const Example example(5, 1);
    Model model = example.on_rank(0, gpus::device(0));
    model.stream = trainer.stream.use();
    TestEngine engine(choose_dtypes(model.manifest(), {}, DType::kBF16), engine_device(),
                      {.swap = swap});
    const auto [rows, columns] = std::pair(engine.slots[0].shape[0], engine.slots[0].shape[1]);
    engine.views[0].strides = {1, rows};
    std::vector<std::byte> on_host(engine.slots[1].bytes());
    engine.views[1] = TensorView::contiguous(on_host.data(), DType::kBF16, engine.slots[1].shape);
    Publisher publisher(
        std::make_shared<SingleRankGroup>(), [&] { return model; }, options_for({engine.url()}));
    publisher.publish([&] { return model; }, 1, false)->wait(Update::kUntilAll, after(100));

    ASSERT_TRUE(rows > 1 && columns > 1);
    const std::vector<std::byte> transposed = engine.bytes(0);
    for (int64_t i = 0; i < rows * columns; ++i) {
      ASSERT_EQ(scalar::read<uint16_t>(transposed.data(), i % columns * rows + i / columns),
                scalar::read<uint16_t>(example.expected[0].data(), i));
    }
    EXPECT_EQ(on_host, example.expected[1]);
    EXPECT_EQ(engine.control("verify", Json::object())["changed"], Json::array());
  }
}

TEST(GpuPublisher, AutoSaysWhatItPassedOverAndFollowsAModelThatIsOffloaded) {
  TestTrainer trainer;
  TestEngine on_gpu(trainer.manifest, gpus::device(0));
  TestEngine on_cpu(trainer.manifest, {});
  trainer.connect({.urls = {on_gpu.url(), on_cpu.url()}});
  for (const uint8_t value : {1, 2, 3}) {
    trainer.is_offloaded = value == 2;
    const std::vector<EngineReport> engines = trainer.deliver(value).engines;
    EXPECT_TRUE(trainer.is_served_by(on_gpu, value) && trainer.is_served_by(on_cpu, value));
    EXPECT_EQ(engines[0].transport, value == 2 ? "shm" : "cuda_ipc");
    EXPECT_EQ(engines[1].transport, value == 2 ? "shm" : "tcp");
    if (value == 2) continue;
    EXPECT_TRUE(engines[0].notes.at(0).starts_with(
        "nccl was passed over: rank 0 and the engine are on one GPU"));
    EXPECT_EQ(engines[1].notes.at(1), "cuda_ipc was passed over: the engine's model is on the CPU");
  }
}

TEST(GpuPublisher, AutoTakesNcclBetweenGpus) {
  if (gpus::count() < 2) GTEST_SKIP() << "it needs two cards";
  TestTrainer trainer;
  TestEngine engine(trainer.manifest, gpus::device(1));
  trainer.connect({.urls = {engine.url()}});
  EXPECT_EQ(trainer.deliver(1).engines[0].transport, "nccl");
}

TEST(GpuPublisher, WithACertificateNcclIsTakenOnlyByName) {
  const TestCertificate certificate;
  if (gpus::count() < 2 || certificate.path.empty())
    GTEST_SKIP() << "it needs two cards and openssl";
  TestTrainer trainer;
  TestEngine engine(trainer.manifest, gpus::device(1), {.certificate = certificate.path});
  trainer.connect({.urls = {engine.url()}});
  const EngineReport report = trainer.deliver(1).engines[0];
  EXPECT_EQ(report.transport, "cuda_ipc");
  EXPECT_EQ(report.notes.at(0), cat("nccl was passed over: ", cannot_encrypt("nccl")));
  uint8_t value = 1;
  for (const char* transport : {"nccl", "tcp"}) {
    trainer.connect({.urls = {engine.url()}, .transport = transport});
    EXPECT_EQ(trainer.deliver(++value).engines[0].transport, transport);
    EXPECT_TRUE(trainer.is_served_by(engine, value));
  }
  trainer.publisher.reset();
}

TEST(GpuPublisher, ARefusalThatNoWaitReportedIsRaisedByTheNextCall) {
  TestTrainer trainer;
  trainer.connect({});
  const std::shared_ptr<Update> unheeded = trainer.publish(TestTrainer::kNaN);
  EXPECT_TRUE(fails_with("step 0 was refused", [&] { trainer.publish(1); }));
  EXPECT_NO_THROW(trainer.deliver(2));
}

TEST(GpuPublisher, ATrainersStreamThatHangsEndsInAnError) {
  TestTrainer trainer;
  TestEngine engine(trainer.manifest, gpus::device(0));
  trainer.connect({.urls = {engine.url()}, .timeout = 1});
  trainer.deliver(1);
  std::shared_ptr<void> stall = gpus::stall(trainer.stream);
  const std::shared_ptr<Update> update = trainer.publish(2);
  EXPECT_TRUE(fails_with("timed out waiting for the GPU",
                         [&] { update->wait(Update::kUntilAll, after(100)); }));
  stall.reset();
  trainer.deliver(3);
  EXPECT_TRUE(trainer.is_served_by(engine, 3));
}

TEST(GpuPublisher, ASwapWaitsForWorkThatWasQueuedUnderAPin) {
  TestTrainer trainer;
  trainer.is_offloaded = true;
  for (const SwapMode swap : {SwapMode::kFlip, SwapMode::kCopy, SwapMode::kInPlace}) {
    TestEngine engine(trainer.manifest, gpus::device(0), {.swap = swap});
    trainer.connect({.urls = {engine.url()}});
    for (const uint8_t value : {2, 1}) trainer.deliver(value);
    gpu::Stream requests(0);
    const std::shared_ptr<Memory> seen = gpu::pinned(0, 1);
    std::shared_ptr<void> stall = gpus::stall(requests);
    requests.copy(seen->data(), engine.views[0].data, 1);
    const std::shared_ptr<Update> update = trainer.publish(2);
    EXPECT_FALSE(update->wait(Update::kUntilAll, after(0.2)));
    stall.reset();
    update->wait(Update::kUntilAll, after(100));
    EXPECT_EQ(*seen->data(), std::byte{1});
    EXPECT_TRUE(trainer.is_served_by(engine, 2));
  }
}

TEST(GpuPublisher, OverCudaIpcTheEngineTakesNoMemoryAndKeepsNoneOfAGoneTrainers) {
  constexpr int64_t kVersion = 32 << 20;
  TestTrainer trainer(kVersion / 4);
  TestEngine engine(trainer.manifest, gpus::device(0));
  trainer.connect({.urls = {engine.url()}});
  trainer.deliver(1);
  const int64_t in_use = gpu::driver::memory_info(0).free;
  trainer.deliver(2);
  EXPECT_EQ(gpu::driver::memory_info(0).free, in_use);
  trainer.publisher.reset();
  EXPECT_NO_THROW(
      gpu::poll([&] { return gpu::driver::memory_info(0).free >= in_use + kVersion; }, after(10)));
  EXPECT_TRUE(trainer.is_served_by(engine, 2));
}

TEST(GpuCapture, GivesTheSameBitsForAnyShardingLoraBatchAndBucket) {
  for (int seed = 0; seed < 24; ++seed) {
    const int shards = 1 + seed % 3;
    const int ranks = shards + seed % 2;
    const Example example(seed, shards);
    on_ranks(ranks, [&](Group& trainer, SocketGroup& socket_group) {
      const Device device = gpus::device(socket_group.rank());
      Model model = example.on_rank(socket_group.rank(), device);
      const Manifest manifest = choose_dtypes(model.manifest(), {}, DType::kBF16);
      const auto buffer = server_side::WeightBuffer::allocate(
          manifest, [&](int64_t size) { return gpus::allocate(device, size); });
      std::vector<std::byte*> outs;
      for (const TensorView& view : buffer->views(manifest)) outs.push_back(view.data);
      gpu::Stream stream(device.index);
      model.stream = stream.use();
      FullTensors(trainer, [&] { return model; }, {DType::kBF16})
          .fill(0, outs, stream.use(), gpu::soon());
      for (size_t i = 0; i < outs.size(); ++i)
        EXPECT_EQ(gpus::get(device, outs[i], manifest[i].bytes()), example.expected[i]) << seed;

      stream.zero(buffer->memory->data(), buffer->memory->size());
      const ShardAssignment assignment(model, socket_group.gather(model.positions),
                                       ShardAssignment::kSpreadOverRanks);
      const CapturePlan capture_plan = plan_into(model, assignment, socket_group.rank(), outs);
      gpu::StatsBuffer stats;
      GpuCapturer capturer(socket_group, trainer, int64_t{1} << seed % 12, int64_t{1} << seed % 11);
      const auto queued = capturer.capture(capturer.compile(model, assignment, capture_plan),
                                           nullptr, stream, stats);
      stream.drain(gpu::soon());
      for (size_t i = 0; i < outs.size(); ++i) {
        DigestSum total;
        for (const DigestSum& part : socket_group.gather(queued.stats()[i].sum)) total += part;
        EXPECT_EQ(total, example.sums[i]) << "seed " << seed;
      }
    });
  }
}

}  // namespace
}  // namespace weightsync::trainer_side
