// Tests a colocated job in which each host has a whole replica of the trainer's model.
#include "sync/base/in_parallel.h"
#include "sync/checkpoint/reader.h"
#include "sync/net/socket.h"
#include "tests/support/failure.h"
#include "tests/support/routes.h"
#include "tests/trainer_side/engines.h"
#include "tests/trainer_side/example.h"
#include "tests/trainer_side/ranks.h"

namespace weightsync::trainer_side {
namespace {

class ReplicasOnHosts : public testing::TestWithParam<Route> {
 protected:
  ~ReplicasOnHosts() override { std::filesystem::remove_all(folder); }

  /// Starts one worker on each host, which holds all tensors.
  void start(const Manifest& tensors, int hosts) {
    const std::string name = random_key();
    workers.clear();
    workers.resize(hosts);
    const auto failures = in_parallel(workers.size(), [&](size_t i) {
      const Workers place{static_cast<int>(i), hosts, name};
      const int gpu = GetParam().transport.sends_by_kernel ? 6 + place.rank : 0;
      workers[i] = std::make_unique<TestEngine>(
          TestEngine::whole(tensors), GetParam().to_gpu ? gpus::device(gpu) : Device(),
          ReceiverOptions{.swap = SwapMode::kCopy, .workers = place}, server_side::EngineHooks(),
          i);
    });
    if (failures[0]) std::rethrow_exception(failures[0]);
  }

  /// Runs `body` on each rank, with a publisher. The ranks of one replica share a host.
  void on_replicas(const Example& example, int shards, const PublisherOptions& options,
                   const std::function<void(Publisher&, const ModelSource&, int rank)>& body) {
    on_ranks(shards * static_cast<int>(workers.size()), [&](Group& group, SocketGroup& /*own*/) {
      const Device device = GetParam().from_gpu ? gpus::device(group.rank()) : Device();
      Model& model = models[group.rank()] = example.on_rank(group.rank(), device);
      gpu::Stream stream(device.index);
      model.stream = stream.use();
      const ModelSource describe = [&] { return model; };
      PublisherOptions own = options;
      own.urls = {workers[0]->url()};
      own.locality = group.rank() / shards;
      EXPECT_NO_THROW({
        Publisher publisher({&group, [](Group*) {}}, describe, own);
        body(publisher, describe, group.rank());
      });
    });
  }

  void expect_served(const Example& example) {
    for (const auto& worker : workers) {
      for (size_t i = 0; i < example.expected.size(); ++i)
        EXPECT_EQ(worker->bytes(i), example.expected[i]) << worker->slots[i].name();
    }
  }

  static Manifest in_bf16(const Example& example) {
    return choose_dtypes(example.on_rank(0).manifest(), {}, DType::kBF16);
  }

  const Path folder = std::filesystem::temp_directory_path() / random_key();
  std::vector<std::unique_ptr<TestEngine>> workers;
  std::array<Model, 6> models;  // of each rank
};

INSTANTIATE_TEST_SUITE_P(Each, ReplicasOnHosts, testing::ValuesIn(mixed_routes()),
                         [](const auto& info) { return info.param.name(); });

TEST_P(ReplicasOnHosts, OnlyTensorsWithDoraLeaveTheirHost) {
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    const int shards = 1 + seed % 2;
    const Example example(seed, shards);
    const Manifest tensors = in_bf16(example);
    start(tensors, seed % 3 == 0 ? 3 : 2);
    int64_t of_dora = 0;
    const Model whole = example.unsharded();
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto is_dora = [](const Adapter& adapter) { return adapter.magnitude.has_value(); };
      if (std::ranges::any_of(whole.tensors[i].adapters, is_dora)) of_dora += tensors[i].bytes();
    }
    PublisherOptions options{.checkpoints = {folder / cat(seed)}, .timeout = 30};
    options.snapshot = seed % 4 != 3;
    if (seed % 4 == 2 && !GetParam().from_gpu) options.delta = true;
    on_replicas(example, shards, options, [&](Publisher& publisher, const auto& describe, int) {
      const auto split = publisher.preview(describe).bytes_by_transport.at(workers[0]->url());
      const int64_t far = split.at(std::string(GetParam().transport.far));
      EXPECT_EQ(far, of_dora * (std::ssize(workers) - 1));
      EXPECT_EQ(far + split.at(std::string(GetParam().transport.near)),
                total_bytes(tensors) * std::ssize(workers));
      publisher.publish(describe, 0, false);
      publisher.publish(describe, 1, true)->wait(Update::kUntilAll, after(100));
    });
    expect_served(example);

    const CheckpointFolder saved(folder / cat(seed) / "latest");
    const auto positions = positions_of(saved.tensors);
    for (size_t i = 0; i < tensors.size(); ++i) {
      const std::byte* data = saved.views[positions.at(tensors[i].name())].data;
      EXPECT_EQ(std::vector(data, data + tensors[i].bytes()), example.expected[i]);
    }
  }
}

TEST_P(ReplicasOnHosts, AReplicaThatHasDriftedIsRefusedBeforeAnyWorkerCommits) {
  const Example example(1, 1);
  const Manifest tensors = in_bf16(example);
  start(tensors, 2);
  for (const bool takes_snapshot : {true, false}) {
    PublisherOptions options{.timeout = 30};
    options.snapshot = takes_snapshot;
    on_replicas(example, 1, options, [&](Publisher& publisher, const auto& describe, int rank) {
      publisher.publish(describe, 0, false)->wait(Update::kUntilAll, after(100));
      const TensorView view = models[rank].tensors[3].view;
      if (rank == 1) gpus::put(view.device, view.data, std::vector<std::byte>(size_of(view.dtype)));
      EXPECT_TRUE(fails_with(tensors[3].name() + " differs between ranks", [&] {
        publisher.publish(describe, 1, false)->wait(Update::kUntilAll, after(100));
      }));
    });
    expect_served(example);
  }
}

}  // namespace
}  // namespace weightsync::trainer_side
