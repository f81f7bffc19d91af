// Tests NCCL sends beside other communicators. The stand-in for NCCL deadlocks, or ends the
// process, if launches are in an order that NCCL does not allow.
#include "sync/base/in_parallel.h"
#include "sync/transport/nccl/communicator.h"
#include "tests/support/failure.h"
#include "tests/support/stand_in/stand_in.h"
#include "tests/trainer_side/engines.h"
#include "tests/trainer_side/ranks.h"

namespace weightsync::trainer_side {
namespace {

// One member of a communicator that belongs to the trainer or to an engine.
class OwnCollectives {
 public:
  OwnCollectives(int device, const gpu::nccl::Id& id, int rank, int size)
      : zero_(gpu::allocate(device, 4)), communicator_(device, [] { return true; }) {
    communicator_.join(id, rank, size, after(30));
    communicator_.stream().zero(zero_->data(), 4);
  }
  /// Returns without waiting for the GPU, as torch does.
  void all_reduce() {
    const Communicator::Transfer sum{Communicator::Transfer::kSum, 0, zero_->data(), 4};
    communicator_.queue({&sum, 1}, after(30));
  }
  void wait() { communicator_.drain(after(30)); }

 private:
  std::shared_ptr<Memory> zero_;
  Communicator communicator_;
};

using Engine = std::vector<std::unique_ptr<TestEngine>>;

// Each worker holds whole tensors, on a GPU of its own.
Engine start_engine(const Manifest& tensors, int first_gpu, int count) {
  const std::string name = random_key();
  Engine workers(count);
  in_parallel(count, [&](size_t i) {
    const int worker = static_cast<int>(i);
    workers[i] = std::make_unique<TestEngine>(tensors, gpus::device(first_gpu + worker),
                                              ReceiverOptions{.workers = {worker, count, name}});
  });
  return workers;
}

// Runs one all-reduce after another on an engine's GPUs, until `is_done`.
void serve_until(const std::atomic<bool>& is_done, int first_gpu, int count) {
  const gpu::nccl::Id id = gpu::nccl::new_id();
  std::atomic<bool> stops = false;
  std::barrier batch(count, [&]() noexcept { stops = is_done.load(); });
  const auto failures = in_parallel(count, [&](size_t i) {
    const int worker = static_cast<int>(i);
    const std::shared_ptr<void> leave(nullptr, [&](void*) { batch.arrive_and_drop(); });
    OwnCollectives own(first_gpu + worker, id, worker, count);
    for (; !stops; batch.arrive_and_wait()) {
      for (int layer = 0; layer < 8; ++layer) own.all_reduce();
      own.wait();
    }
  });
  EXPECT_EQ(std::ranges::count(failures, nullptr), count) << "an engine's all-reduce has hung";
}

TEST(NcclOrder, VersionsArriveWhileTheTrainerAndTwoEnginesRunCollectives) {
  constexpr int kRanks = 3;
  constexpr int kWorkers = 3;
  constexpr int64_t kShard = 1000;
  const Manifest tensors{{{"only"}, {kRanks * kShard}, DType::kU8}};
  const std::array engines{start_engine(tensors, 10, kWorkers),
                           start_engine(tensors, 20, kWorkers)};
  std::atomic<bool> is_done = false;
  const std::jthread first([&] { serve_until(is_done, 10, kWorkers); });
  const std::jthread second([&] { serve_until(is_done, 20, kWorkers); });
  const gpu::nccl::Id id = gpu::nccl::new_id();
  on_ranks(kRanks, [&](Group& group, SocketGroup& /*socket_group*/) {
    const Device device = gpus::device(group.rank());
    const std::shared_ptr<Memory> shard = gpu::allocate(device.index, kShard);
    gpu::Stream stream(device.index);
    Model model{.tensors = {{{.info = tensors[0],
                              .sharding = {.stated = StatedShard{{group.rank() * kShard, kShard}}},
                              .view = {shard->data(), DType::kU8, {kShard}, {1}, device}}}},
                .device = device,
                .stream = stream.use()};
    const auto describe = [&] { return model; };
    EXPECT_NO_THROW({
      OwnCollectives fsdp(device.index, id, group.rank(), kRanks);
      Publisher publisher({&group, [](Group*) {}}, describe,
                          {.urls = {engines[0][0]->url(), engines[1][0]->url()},
                           .transport = "nccl",
                           .timeout = 20});
      EXPECT_EQ(stand_in::communicators(device.index), 3);  // the trainer's, and each engine's
      for (int step = 1; step <= 10; ++step) {
        gpus::put(device, shard->data(), std::vector(kShard, static_cast<std::byte>(step)));
        for (int layer = 0; layer < 20; ++layer) fsdp.all_reduce();
        publisher.publish(describe, step, false);
        fsdp.all_reduce();
        fsdp.wait();
      }
      publisher.close(true);
    });
  });
  is_done = true;
  for (const Engine& engine : engines) {
    for (const auto& worker : engine)
      EXPECT_EQ(worker->bytes(0), std::vector(kRanks * kShard, std::byte{10}));
  }
}

// An all-reduce whose other member never launches keeps the first engine's GPU from running its
// receive. The rank's send to it then holds up the send to the second engine, for a whole timeout.
TEST(NcclOrder, AnEngineThatHangsInItsTurnDoesNotTimeTheOthersOut) {
  TestTrainer trainer;
  TestEngine hung(trainer.manifest, gpus::device(1));
  TestEngine healthy(TestEngine::whole(trainer.manifest), gpus::device(2),
                     {.swap = SwapMode::kInPlace},
                     {.pause = [](InFlight /*in_flight*/, Deadline /*deadline*/) {
                       std::this_thread::sleep_for(std::chrono::milliseconds(200));
                     }});
  trainer.connect({.urls = {hung.url(), healthy.url()},
                   .transport = "nccl",
                   .require = Requirement::named("1"),
                   .timeout = 3});
  trainer.deliver(1);
  const gpu::nccl::Id id = gpu::nccl::new_id();
  std::array<std::optional<OwnCollectives>, 2> members;
  in_parallel(2, [&](size_t i) {
    members[i].emplace(i == 0 ? 1 : 9, id, static_cast<int>(i), 2).all_reduce();
    members[i]->wait();
  });
  members[0]->all_reduce();
  const Report report = trainer.deliver(2);
  EXPECT_TRUE(report.left_behind.contains(hung.url()));
  EXPECT_TRUE(trainer.is_served_by(healthy, 2));
}

}  // namespace
}  // namespace weightsync::trainer_side
