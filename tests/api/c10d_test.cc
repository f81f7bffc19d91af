// Tests the C++ API over c10d, with real Gloo ranks that each run on a thread.
#include <ATen/ATen.h>

#include <future>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "tests/support/chance.h"
#include "tests/support/failure.h"
#include "weightsync/libtorch.h"

namespace weightsync::libtorch {
namespace {

using Gloo = c10::intrusive_ptr<c10d::ProcessGroupGloo>;

void on_ranks(int size, const std::function<void(const Gloo&, int rank)>& body) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      const auto options = c10d::ProcessGroupGloo::Options::create(std::chrono::seconds(60));
      options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1"));
      EXPECT_NO_THROW(
          body(c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options), rank));
    });
  }
}

// All ranks get the same result from the same seed. Shards are uneven, may be empty, and may end
// mid-row.
void add_any_shard(Model& model, const std::string& name, const at::Tensor& whole, int shard,
                   int shards, Chance& chance) {
  const int64_t kind = chance.between(0, 4);
  const at::Tensor cut = kind % 2 == 0 ? whole : whole.flatten();
  std::vector<int64_t> starts{0, cut.size(0)};
  for (int i = 1; i < shards; ++i) starts.push_back(chance.between(0, cut.size(0)));
  std::ranges::sort(starts);
  model.tensors[name] = kind == 4 ? whole : cut.slice(0, starts[shard], starts[shard + 1]).clone();
  if (kind == 4) return;
  Shard& place = model.shards[name] = {whole.sizes().vec()};
  if (cut.dim() == 1) {
    place.flat_offset = starts[shard];
  } else {
    place.offsets = {starts[shard], 0};
  }
}

class C10d : public testing::TestWithParam<at::DeviceType> {};

INSTANTIATE_TEST_SUITE_P(Each, C10d, testing::Values(at::kCPU, at::kCUDA),
                         [](const auto& info) { return cat(info.param); });

TEST_P(C10d, AnyShardsAndReplicasOfAWeightAndItsFactorsArriveMerged) {
  if (GetParam() == at::kCUDA && !at::hasCUDA()) GTEST_SKIP() << "it needs a GPU";
  at::manual_seed(0);
  const at::Tensor w = at::randn({9, 11}, GetParam());
  const at::Tensor a = at::randn({3, 11}, GetParam());
  const at::Tensor b = at::randn({9, 3}, GetParam());
  const at::Tensor served = at::zeros_like(w);
  const Receiver receiver({.tensors = {{"w", served}}}, {.listen = "127.0.0.1:0"});
  on_ranks(4, [&](const Gloo& gloo, int rank) {
    const auto group = c10::make_intrusive<c10d::ProcessGroup>(rank, 4);
    group->setBackend(at::kCPU, c10d::ProcessGroup::BackendType::GLOO, gloo);
    group->setBackend(at::kCUDA, c10d::ProcessGroup::BackendType::GLOO, gloo);
    for (int seed = 0; seed < 40; ++seed) {
      Chance chance(seed);
      const auto shards = static_cast<int>(chance.between(1, 4));
      const auto scale = static_cast<float>(seed);
      Model model{.adapters = {{"w", {"a", "b", scale}}}};
      for (const auto& [name, whole] : {std::pair("w", w), {"a", a}, {"b", b}})
        add_any_shard(model, name, whole, rank % shards, shards, chance);
      PublisherOptions options{
          .engines = {receiver.url()}, .transport = seed % 3 == 0 ? "tcp" : "auto", .group = gloo};
      if (seed % 2 == 0) options.group = group;
      Publisher publisher(model, options);
      publisher.publish(seed).wait();
      EXPECT_TRUE(served.allclose(w + scale * b.mm(a), 1e-4, 1e-4)) << "seed " << seed;
      publisher.close();
    }
  });
}

TEST(C10dRanks, AreTheWorkersOfOneEngine) {
  const at::Tensor whole = at::arange(12, at::kFloat).view({4, 3});
  on_ranks(2, [&](const Gloo& group, int rank) {
    const at::Tensor rows = at::zeros({2, 3});
    const Receiver receiver({.tensors = {{"w", rows}}, .shards = {{"w", {{4, 3}, {2 * rank, 0}}}}},
                            {.listen = "127.0.0.1:0"}, group);
    Publisher publisher({.tensors = {{"w", whole}}}, {.engines = {receiver.url()}, .group = group});
    publisher.publish(1).wait();
    EXPECT_TRUE(rows.equal(whole.slice(0, 2 * rank, 2 * rank + 2)));
    publisher.close();
  });
}

TEST(C10dRanks, AFaultOnOneIsAnErrorOnAll) {
  on_ranks(2, [](const Gloo& group, int rank) {
    const auto refuses = [&](const std::string& text, int64_t first_row, int64_t rows) {
      const Model model{.tensors = {{"w", at::zeros({rank == 0 ? 2 : rows, 3})}},
                        .shards = {{"w", {{4, 3}, {rank == 0 ? 0 : first_row, 0}}}}};
      return fails_with(text, [&] { Publisher(model, {.group = group}); });
    };
    EXPECT_TRUE(refuses("w [4, 3] overlap from element 3", 1, 3));
    EXPECT_TRUE(refuses("w [4, 3] leave a gap from element 6", 3, 1));
    EXPECT_TRUE(refuses("on rank 1: the shard [2, 3] at [3, 0] does not fit w", 3, 2));

    const Model model{.tensors = {{"w", at::zeros({2})}}};
    EXPECT_TRUE(fails_with("on rank 1: timeout must be", [&] {
      Publisher(model, {.group = group, .timeout = 60.0 - 60 * rank});
    }));
    Publisher publisher(model, {.group = group});
    EXPECT_TRUE(fails_with("on rank 1: step must not", [&] { publisher.publish(-rank); }));
    EXPECT_TRUE(fails_with("rank 1 called publish(1)", [&] { publisher.publish(rank); }));
  });
}

TEST(C10dRanks, OneThatNeverCallsIsAnErrorAndNotAHang) {
  std::promise<void> given_up;
  on_ranks(2, [&](const Gloo& group, int rank) {
    Publisher publisher({.tensors = {{"w", at::zeros({2})}}}, {.group = group, .timeout = 0.5});
    if (rank == 1) return given_up.get_future().wait();
    EXPECT_TRUE(fails_with("did not make this call", [&] { publisher.publish(1); }));
    given_up.set_value();
  });
}

}  // namespace
}  // namespace weightsync::libtorch
