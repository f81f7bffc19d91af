#include "trainer_side/model/global_model.h"

#include <gtest/gtest.h>

#include "tests/support/failure.h"
#include "tests/trainer_side/ranks.h"

namespace weightsync::trainer_side {
namespace {

// A pipeline stage with a layer of its own, and weights that it ties to the other stages'.
struct FingerprintedStage {
  explicit FingerprintedStage(int rank) {
    describe = [this, rank] {
      ++walks;
      Model model;
      const std::vector<std::string> tied{"embeddings", "head"};
      for (const auto& names : {tied, {cat("layer.", rank)}}) {
        auto* data = reinterpret_cast<std::byte*>(&values.at(at + model.tensors.size()));
        model.tensors.push_back(
            {{.info = {names, {1}}, .view = TensorView::contiguous(data, DType::kF32, {1})}});
      }
      return model;
    };
    describe.refresh = [this] { return std::exchange(refresh, AddressUpdate()); };
  }

  /// Moves the tensors to the second half of `values`, and has `refresh` report that.
  void move() {
    const auto begin = std::bit_cast<intptr_t>(values.data());
    refresh = AddressUpdate{.relocations = {{{begin, begin + 8}, 8}}};
    at = 2;
  }

  std::array<float, 4> values{1, 2, 1, 2};
  size_t at = 0;
  int walks = 0;
  std::optional<AddressUpdate> refresh = AddressUpdate();
  ModelSource describe;
};

TEST(GlobalModelCache, IsBuiltAgainOnAllRanksOnlyIfSomeRanksModelHasChanged) {
  on_ranks(3, [](Group& /*trainer*/, SocketGroup& group) {
    FingerprintedStage stage(group.rank());
    GlobalModelCache cache;
    const auto id_after_a_call = [&] {
      cache.open_call(group, {}, stage.describe);
      return cache.global().id;
    };
    const uint64_t first = id_after_a_call();
    EXPECT_EQ(id_after_a_call(), first);
    EXPECT_EQ(stage.walks, 1);

    // A model that has no fingerprint is walked at each call, which alone changes nothing.
    const auto refresh = stage.describe.refresh;
    if (group.rank() == 2) stage.describe.refresh = nullptr;
    EXPECT_EQ(id_after_a_call(), first);
    EXPECT_EQ(stage.walks, group.rank() == 2 ? 2 : 1);
    stage.describe.refresh = refresh;

    if (group.rank() == 2) stage.refresh.reset();  // as if a layer were replaced by one like it
    const uint64_t second = id_after_a_call();
    EXPECT_NE(second, first);

    stage.walks = 0;
    if (group.rank() == 2) {
      stage.refresh.reset();
      stage.describe.walk = [&, walk = stage.describe.walk] {
        Model model = walk();
        model.tensors.back().info.names = {"another layer"};
        return model;
      };
    }
    EXPECT_NE(id_after_a_call(), second);
    EXPECT_EQ(stage.walks, 1);
    EXPECT_EQ(cache.global().model.tensors.back().info.name(), "another layer");
  });
}

TEST(GlobalModelCache, FollowsTheTensorsOfAStageAndStillComparesItsTiedWeights) {
  for (const bool can_refresh : {true, false}) {
    on_ranks(2, [&](Group& /*trainer*/, SocketGroup& group) {
      FingerprintedStage stage(group.rank());
      if (!can_refresh) stage.describe.refresh = nullptr;
      GlobalModelCache cache;
      cache.open_call(group, {}, stage.describe);
      stage.move();
      stage.values[0] = static_cast<float>(group.rank());
      cache.open_call(group, {}, stage.describe);
      EXPECT_EQ(cache.global().model.tensors.at(1 + group.rank()).view.data,
                static_cast<void*>(&stage.values[3]));
      stage.values[2] = static_cast<float>(group.rank());
      EXPECT_TRUE(fails_with("tied weights must stay equal",
                             [&] { cache.open_call(group, {}, stage.describe); }));
    });
  }
}

}  // namespace
}  // namespace weightsync::trainer_side
