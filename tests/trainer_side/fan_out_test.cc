// Replicas that pass versions on, on any device. tests/python/trainer/test_fan_out.py has the
// faults.
#include "tests/support/routes.h"
#include "tests/trainer_side/ranks.h"
#include "tests/trainer_side/sliced_engine.h"

namespace weightsync::trainer_side {
namespace {

class FanOutOver : public testing::TestWithParam<Route> {
 protected:
  static Ends ends() { return {GetParam().from_gpu, GetParam().to_gpu}; }
  static PublisherOptions options(std::vector<std::string> urls) {
    return {.urls = std::move(urls),
            .transport = std::string(GetParam().transport.name),
            .fan_out = true,
            .timeout = 100};
  }

  // Expects that one engine has got bytes from the trainer, and that no engine has fed two.
  static void expect_one_chain(const Report& report, size_t length) {
    std::set<std::string> sources;
    for (const EngineReport& engine : report.engines) {
      EXPECT_EQ(engine.notes, std::vector<std::string>());
      EXPECT_EQ(engine.bytes_sent > 0, engine.source.empty());
      sources.insert(engine.source);
    }
    EXPECT_EQ(sources.size(), length);
  }
};

std::vector<Route> routes_that_fan_out() {
  std::vector<Route> all = routes();
  std::erase_if(all, [](const Route& route) {
    return !route.transport.fans_out || route.from_gpu != route.to_gpu;
  });
  return all;
}

INSTANTIATE_TEST_SUITE_P(Each, FanOutOver, testing::ValuesIn(routes_that_fan_out()),
                         [](const auto& info) { return info.param.name(); });

TEST_P(FanOutOver, ReplicasWithAnySlicesGetFullVersionsAndDeltasForOneCopy) {
  for (int seed = 0; seed < 4; ++seed) {
    SCOPED_TRACE(seed);
    Chance chance(seed);
    const Manifest tensors = any_tensors(chance);
    std::vector<Values> versions = versions_of(tensors, 4, chance);
    versions[2][0] = chance.bytes(tensors[0].bytes());  // too dense for a delta
    std::list<SlicedEngine> replicas;
    std::vector<std::string> urls;
    for (int i = 0; i < 3; ++i) {
      Chance alike(seed);
      const SwapMode swap = seed == 0                                         ? SwapMode::kFlip
                            : seed == 3 && GetParam().transport.name == "tcp" ? SwapMode::kInPlace
                                                                              : SwapMode::kCopy;
      urls.push_back(
          replicas.emplace_back(tensors, swap, ends().engine(), alike).coordinator().url());
    }
    on_ranks(1 + seed % 3, [&](Group& group, SocketGroup& /*socket_group*/) {
      Values* values = versions.data();
      const ModelSource source = describe(tensors, values, group, ends().trainer(group.rank()));
      PublisherOptions with_deltas = options(urls);
      with_deltas.delta = true;
      Publisher publisher({&group, [](Group*) {}}, source, with_deltas);
      std::vector<int64_t> sent;
      for (Values& version : versions) {
        values = &version;
        const Report report =
            publisher.publish(source, 0, false)->wait(Update::kUntilAll, after(600)).value();
        expect_one_chain(report, 3);
        sent.push_back(std::ranges::max(report.engines, {}, &EngineReport::bytes_sent).bytes_sent);
        for (const SlicedEngine& replica : replicas) EXPECT_TRUE(replica.holds(tensors, version));
        group.barrier();
      }
      EXPECT_LT(sent[1], sent[0] / 2);
    });
  }
}

TEST_P(FanOutOver, AVersionOfManyChunksPassesAlongAndALateJoinerCatchesUp) {
  TestTrainer trainer(5'000'000);
  trainer.is_offloaded = !ends().from_gpu;
  std::list<TestEngine> engines;
  std::vector<std::string> urls;
  urls.reserve(4);
  for (int i = 0; i < 4; ++i)
    urls.push_back(engines.emplace_back(trainer.manifest, ends().engine()).url());
  std::atomic<int> listed = 3;
  PublisherOptions in_full = options({});
  in_full.list_urls = [&] { return std::vector(urls.begin(), urls.begin() + listed); };
  in_full.delta = false;
  trainer.connect(in_full);
  for (const uint8_t value : {1, 2}) expect_one_chain(trainer.deliver(value), 3);

  listed = 4;
  const Deadline deadline = after(300);
  gpu::poll([&] { return engines.back().receiver.version().has_value(); }, deadline);
  for (const TestEngine& engine : engines) EXPECT_TRUE(trainer.is_served_by(engine, 2));
  expect_one_chain(trainer.deliver(3), 4);
  for (const TestEngine& engine : engines) EXPECT_TRUE(trainer.is_served_by(engine, 3));
  trainer.publisher.reset();
}

TEST(FanOutOnGpus, IfItIsAskedForItRulesNcclOutBetweenHosts) {
  TestTrainer trainer;
  const TestEngine first(trainer.manifest, gpus::device(1));
  const TestEngine second(trainer.manifest, gpus::device(2));
  trainer.connect({.urls = {first.url(), second.url()}, .fan_out = true, .locality = 1});
  const Report report = trainer.deliver(1);
  EXPECT_EQ(report.engines.at(0).bytes_sent + report.engines.at(1).bytes_sent,
            total_bytes(trainer.manifest));
  trainer.publisher.reset();
}

}  // namespace
}  // namespace weightsync::trainer_side
