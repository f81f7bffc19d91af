// Tests that what a rank holds for an engine does not grow with the engine's workers.
#include <filesystem>

#include "sync/base/in_parallel.h"
#include "tests/support/failure.h"
#include "tests/sync/transport/one_slot.h"
#include "tests/sync/transport/remote_rank.h"

namespace weightsync {
namespace {

struct RankCosts {
  int64_t threads = 0;
  int64_t gpu_bytes = 0;
};

// Sends a version from a rank on a GPU to that many workers, each on a GPU of its own.
RankCosts costs_of_sending(const Transport& transport, int count) {
  constexpr int64_t kSize = 4096;
  const std::string key = random_key();
  std::vector<std::unique_ptr<TransportReceiver>> workers;
  std::vector<std::string> addresses;
  std::vector<Json> descriptions;
  for (int worker = 0; worker < count; ++worker) {
    workers.push_back(transport.listen({"127.0.0.1", key, gpus::device(1 + worker)}));
    addresses.push_back(workers.back()->address());
    descriptions.push_back(workers.back()->description());
  }
  const auto on_workers = [&](const std::function<void(size_t)>& step) {
    return std::async(std::launch::async, [=] {
      for (const std::exception_ptr& failure : in_parallel(count, step)) {
        if (failure) std::rethrow_exception(failure);
      }
    });
  };
  RemoteRank rank(0);
  const Json own = rank.describe(transport, gpus::device(0));
  const Json plan = own.is_null() ? Json() : transport.plan({own}, descriptions);
  rank.dial(transport,
            {.key = key,
             .device = gpus::device(0),
             .is_sparse = true,
             .shared = std::make_shared<EngineSenderState>(plan)},
            addresses);
  auto receiving = on_workers([&](size_t i) {
    workers[i]->accept(1, after(60));
    workers[i]->join(after(60));
    OneSlot sink(gpus::device(1 + static_cast<int>(i)), kSize);
    workers[i]->receive(1, sink, after(60));
    EXPECT_TRUE(sink.holds(pattern(1, kSize)));
  });
  rank.join();
  rank.start(1, kSize, {{0, 0, kSize, 0}});
  rank.finish(60);
  receiving.get();
  const std::filesystem::directory_iterator tasks(cat("/proc/", rank.pid(), "/task"));
  return {std::distance(begin(tasks), end(tasks)), rank.gpu_bytes()};
}

// Each communicator has a watchdog thread and a stream, which the stand-in runs on a thread too.
TEST(ManyWorkers, OverNcclARankHoldsNoMoreFor128ThanFor8) {
  const RankCosts few = costs_of_sending(nccl_transport(), 8);
  const RankCosts many = costs_of_sending(nccl_transport(), 128);
  EXPECT_LE(many.threads, few.threads + 1);  // a thread of the stand-in's may be about to end
  EXPECT_EQ(many.gpu_bytes, few.gpu_bytes);
  EXPECT_LE(many.gpu_bytes, 29 << 20);
}

TEST(ManyWorkers, OverTcpARankSendsTo128OnEightThreads) {
  // The stand-in's streams may be about to end, and each sending thread has had one.
  EXPECT_LE(costs_of_sending(tcp_transport(), 128).threads, 2 * 8 + 1);
}

}  // namespace
}  // namespace weightsync
