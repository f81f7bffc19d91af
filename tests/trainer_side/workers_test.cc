// Tests publishing to an engine with several workers, whose slices are on any device.
#include "sync/base/in_parallel.h"
#include "sync/net/socket.h"
#include "tests/support/failure.h"
#include "tests/support/regions.h"
#include "tests/support/routes.h"
#include "tests/trainer_side/engines.h"
#include "tests/trainer_side/example.h"
#include "tests/trainer_side/ranks.h"

namespace weightsync::trainer_side {
namespace {

using server_side::SlotRegions;

class SlicedEngines : public testing::TestWithParam<Route> {
 protected:
  static bool by_nccl() { return GetParam().transport.sends_by_kernel; }
  /// For a mixed transport, ranks and workers take turns on two hosts. NCCL refuses a worker on a
  /// rank's GPU, so the engine's GPU decides whether the far pairs use it.
  static bool is_mixed() { return GetParam().transport.is_mixed(); }
  static Locality host_of(size_t rank) { return is_mixed() ? rank % 2 : own_locality(); }
  void SetUp() override {
    if (by_nccl() && gpus::count() < 6) GTEST_SKIP() << "within one process, NCCL needs more GPUs";
  }

  void start(const std::vector<SlotRegions>& slot_regions, SwapMode swap) {
    const std::string name = random_key();
    workers.clear();
    workers.resize(slot_regions.size());
    const auto failures = in_parallel(workers.size(), [&](size_t i) {
      const Workers place{static_cast<int>(i), static_cast<int>(workers.size()), name};
      const Device device =
          GetParam().to_gpu ? gpus::device(by_nccl() ? 2 + place.rank : 0) : Device();
      workers[i] = std::make_unique<TestEngine>(slot_regions[i], device,
                                                ReceiverOptions{.swap = swap, .workers = place},
                                                server_side::EngineHooks(), host_of(i));
    });
    if (failures[0]) std::rethrow_exception(failures[0]);
  }

  PublisherOptions options(int rank = 0) const {
    return {.urls = {workers.back()->url()},
            .transport = is_mixed() ? "auto" : std::string(GetParam().transport.name),
            .timeout = 30,
            .locality = host_of(rank)};
  }

  /// Halves the columns of the trainer's first tensor, and replicates its second.
  void start_halves(SwapMode swap) {
    const Manifest& tensors = trainer.manifest;
    const int64_t half = tensors[0].shape[1] / 2;
    const Region replica = whole_of(tensors[1].shape);
    start({{tensors, {{{0, 0}, {2, half}}, replica}}, {tensors, {{{0, half}, {2, half}}, replica}}},
          swap);
    trainer.is_offloaded = !GetParam().from_gpu;
    trainer.connect(options());
    trainer.deliver(1);
  }

  void expect_all_serve(uint8_t value) {
    for (const auto& worker : workers) {
      EXPECT_EQ(worker->receiver.pin()->version().value_or(Version()).step, value);
      EXPECT_EQ(worker->bytes(0), std::vector(worker->slots[0].bytes(), std::byte{value}));
    }
  }

  std::vector<std::unique_ptr<TestEngine>> workers;
  TestTrainer trainer;
};

INSTANTIATE_TEST_SUITE_P(Each, SlicedEngines, testing::ValuesIn(routes()),
                         [](const auto& info) { return info.param.name(); });

INSTANTIATE_TEST_SUITE_P(OnTwoHosts, SlicedEngines, testing::ValuesIn(mixed_routes()),
                         [](const auto& info) { return info.param.name(); });

TEST_P(SlicedEngines, EachSlotGetsItsOwnElementsForAnyShardingAndTiling) {
  for (int seed = 0; seed < 12; ++seed) {
    Chance chance(seed);
    const int ranks = 1 + seed % (by_nccl() ? 2 : 3);
    const Example example(seed, ranks);
    const Manifest tensors = choose_dtypes(example.on_rank(0).manifest(), {}, DType::kBF16);
    std::vector<SlotRegions> slot_regions(chance.between(is_mixed() ? 2 : 1, 4));
    int64_t payload = 0;
    for (const TensorInfo& info : tensors) {
      for (const Region& region : any_tiling(info.shape, chance.between(1, 5), chance)) {
        const int64_t first = chance.between(0, std::ssize(slot_regions) - 1);
        const int64_t last = chance.between(first, std::ssize(slot_regions) - 1);
        for (int64_t worker = first; worker <= last; ++worker) {
          slot_regions[worker].tensors.push_back(info);
          slot_regions[worker].regions.push_back(region);
          payload += 2 * element_count(region.extents);
        }
      }
    }
    start(slot_regions, seed / 3 % 2 == 0 ? SwapMode::kCopy : SwapMode::kInPlace);
    on_ranks(ranks, [&](Group& group, SocketGroup& /*socket_group*/) {
      const Device device = GetParam().from_gpu ? gpus::device(group.rank()) : Device();
      Model model = example.on_rank(group.rank(), device);
      gpu::Stream stream(device.index);
      model.stream = stream.use();
      const auto describe = [&] { return model; };
      EXPECT_NO_THROW({
        PublisherOptions in_full = options(group.rank());
        in_full.snapshot = seed % 5 != 4;
        in_full.delta = false;
        Publisher publisher({&group, [](Group*) {}}, describe, in_full);
        publisher.publish(describe, 0, false);
        const auto report =
            publisher.publish(describe, 1, false)->wait(Update::kUntilAll, after(100));
        EXPECT_EQ(report.value().engines.at(0).bytes_sent, payload);
        EXPECT_EQ(report->engines[0].transport, GetParam().transport.name) << "seed " << seed;
      });
    });

    const auto positions = positions_of(tensors);
    for (size_t worker = 0; worker < workers.size(); ++worker) {
      const auto& [held, regions] = slot_regions[worker];
      for (size_t i = 0; i < held.size(); ++i) {
        const auto whole = example.expected[positions.at(held[i].name())].begin();
        std::vector<std::byte> expected;
        for (const int64_t index : indices_of(regions[i], held[i].shape))
          expected.insert(expected.end(), whole + 2 * index, whole + 2 * index + 2);
        ASSERT_EQ(workers[worker]->bytes(i), expected) << "seed " << seed;
      }
    }
    ASSERT_EQ(workers[0]->control("verify", Json::object())["changed"], Json::array());
  }
}

TEST_P(SlicedEngines, IfOneWorkerFailsToStageNoneCommits) {
  for (const SwapMode swap : {SwapMode::kCopy, SwapMode::kInPlace}) {
    start_halves(swap);
    workers[1]->views[1].dtype = DType::kF16;
    EXPECT_TRUE(
        fails_with("worker 1: second has changed shape or dtype", [&] { trainer.deliver(2); }));
    expect_all_serve(1);
    workers[1]->views[1].dtype = DType::kBF16;
    trainer.deliver(3);
    expect_all_serve(3);
  }
}

TEST_P(SlicedEngines, WorkersThatCannotReceiveKeepNoSenderWaiting) {
  const size_t count = by_nccl() ? 3 : 10;  // more than a rank sends to at a time
  start(std::vector(count, TestEngine::whole(trainer.manifest)), SwapMode::kCopy);
  trainer.is_offloaded = !GetParam().from_gpu;
  PublisherOptions patient = options();
  patient.timeout = 3600;
  trainer.connect(patient);
  for (size_t i = 1; i + 1 < count; ++i) workers[i]->views[1].dtype = DType::kF16;
  EXPECT_TRUE(fails_with("worker 1: second has changed shape", [&] { trainer.deliver(1); }));
}

TEST_P(SlicedEngines, AChangedBitInOneSliceOrOneReplicaIsNamed) {
  start_halves(SwapMode::kCopy);
  Json changed = Json::array();
  for (const size_t slot : {0, 1}) {
    const TensorView& view = workers[1]->views[slot];
    gpus::put(view.device, view.data + 100, {std::byte{3}});
    changed.push_back(trainer.manifest[slot].name());
    EXPECT_EQ(workers[0]->control("verify", Json::object())["changed"], changed);
  }
}

}  // namespace
}  // namespace weightsync::trainer_side
