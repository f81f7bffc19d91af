// Tests versions that have no snapshot. Receivers and files get them bucket by bucket, and sinks
// get full tensors.
#include "sync/checkpoint/reader.h"
#include "sync/net/socket.h"
#include "tests/support/failure.h"
#include "tests/support/routes.h"
#include "tests/trainer_side/engines.h"
#include "tests/trainer_side/example.h"
#include "tests/trainer_side/ranks.h"

namespace weightsync::trainer_side {
namespace {

namespace fs = std::filesystem;

class RecordingSink final : public FullTensorSink {
 public:
  bool drains() const override { return false; }
  std::vector<EngineReport> take(const Version& /*version*/, TensorStream& tensor_stream,
                                 Timeouts /*timeouts*/) override {
    for (size_t i = 0; i < tensor_stream.ends().size(); ++i) {
      for (const TensorView& view : tensor_stream.next())
        kept.push_back(gpus::get(view.device, view.data, view.count() * size_of(view.dtype)));
    }
    return {{"keeper"}};
  }
  std::vector<EngineReport> routes(const VersionSchema& /*schema*/,
                                   int64_t /*bytes*/) const override {
    return {};
  }
  std::vector<std::vector<std::byte>> kept;
};

class NoSnapshot : public testing::TestWithParam<Route> {
 protected:
  static bool by_nccl() { return GetParam().transport.name == "nccl"; }
  void SetUp() override {
    if (by_nccl() && gpus::count() < 3) GTEST_SKIP() << "within one process, NCCL needs more cards";
  }
  void TearDown() override { fs::remove_all(folder); }

  const Path folder = fs::temp_directory_path() / random_key();
};

INSTANTIATE_TEST_SUITE_P(Each, NoSnapshot, testing::ValuesIn(routes()),
                         [](const auto& info) { return info.param.name(); });

TEST_P(NoSnapshot, EnginesSinksAndCheckpointsGetTheSameBitsAtEverySizeOfBucket) {
  const Route route = GetParam();
  for (int seed = 0; seed < 6; ++seed) {
    const int ranks = 1 + seed % 2;
    const Example example(seed, seed == 3 ? 1 : ranks);
    TestEngine engine(choose_dtypes(example.on_rank(0).manifest(), {}, DType::kBF16),
                      route.to_gpu ? gpus::device(by_nccl() ? 2 : 0) : Device(),
                      {.swap = static_cast<SwapMode>(seed % 3)});
    const auto sink = std::make_shared<RecordingSink>();
    on_ranks(ranks, [&](Group& group, SocketGroup& /*socket_group*/) {
      Model model =
          example.on_rank(group.rank(), route.from_gpu ? gpus::device(group.rank()) : Device());
      gpu::Stream stream(gpus::device(group.rank()).index);
      model.stream = stream.use();
      PublisherOptions options{.urls = {engine.url()},
                               .checkpoints = {folder},
                               .encoding = {DType::kBF16},
                               .transport = std::string(route.transport.name),
                               .snapshot = false,
                               .bucket_bytes = int64_t{256} << (3 * (seed / 2))};
      if (group.rank() == ranks - 1) options.sinks = {sink};
      Publisher publisher({&group, [](Group*) {}}, [&] { return model; }, options);
      const auto update = publisher.publish([&] { return model; }, seed, true);
      EXPECT_TRUE(update->done());
      publisher.release();
      EXPECT_NO_THROW(publisher.close(true));
    });
    ASSERT_EQ(sink->kept, example.expected) << "seed " << seed;
    const CheckpointFolder saved(folder / cat("step-", seed));
    for (size_t i = 0; i < example.expected.size(); ++i) {
      ASSERT_EQ(engine.bytes(i), example.expected[i]) << "seed " << seed;
      const TensorView& view = saved.views[positions_of(saved.tensors).at(engine.slots[i].name())];
      ASSERT_EQ(gpus::get({}, view.data, engine.slots[i].bytes()), example.expected[i]);
    }
  }
}

TEST(BucketedCapture, BucketsHoldAboutTheirSizeOfLargeTensorsAndGiveASnapshotsDigests) {
  constexpr int64_t kBytes = 8 << 10;
  for (int seed = 0; seed < 6; ++seed) {
    const int ranks = 1 + seed % 3;
    Example example(seed, ranks);
    example.add_large();
    on_ranks(ranks, [&](Group& group, SocketGroup& socket_group) {
      GlobalModelCache cache;
      cache.open_call(socket_group, {}, [&] { return example.on_rank(group.rank()); });
      const GlobalModel& global = cache.global();
      const SharedSchema schema = own_schema(global.model, {DType::kBF16});
      Capturers capturers(socket_group, group);
      BucketedCapture buckets(socket_group, capturers, kBytes);
      const auto checked = buckets.check(global, schema, Placement::kAnywhere);
      SnapshotCapture snapshots(socket_group, capturers);
      EXPECT_EQ(checked->digests(),
                snapshots.capture(global, schema, Placement::kAnywhere).captured->digests());
      checked->for_each_bucket(
          [&](size_t /*first*/, const OutputRanges& /*outputs*/, const auto& bucket) {
            EXPECT_LT(bucket->memory->size(), kBytes * 3 / 2);
          });
      EXPECT_GT(checked->rounds, 4);
    });
  }
}

}  // namespace
}  // namespace weightsync::trainer_side
