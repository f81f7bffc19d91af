#include "server_side/memory/shard_layout.h"

#include <set>

#include "server_side/memory/overlap.h"
#include "tests/support/failure.h"
#include "tests/support/regions.h"

namespace weightsync::server_side {
namespace {

std::vector<SlotRegions> one_each(const Shape& shape, const std::vector<Region>& regions) {
  std::vector<SlotRegions> workers(regions.size());
  for (size_t i = 0; i < regions.size(); ++i) workers[i] = {{{{"w"}, shape}}, {regions[i]}};
  return workers;
}

TEST(Coverage, TakesAnyTilingWithReplicasAndNamesAnyOneFault) {
  for (int seed = 0; seed < 300; ++seed) {
    Chance chance(seed);
    const Shape shape = any_shape(chance);
    std::vector<Region> boxes = any_tiling(shape, chance.between(2, 8), chance);
    std::vector<Region> twice = boxes;
    twice.insert(twice.end(), boxes.begin(), boxes.end());
    ASSERT_EQ(lay_out(one_each(shape, twice)).first, (Manifest{{{"w"}, shape}})) << "seed " << seed;

    Region& box =
        *std::ranges::find_if(boxes, [](const Region& r) { return element_count(r.extents) > 0; });
    const Region right = box;
    const auto refuses = [&](const std::string& text) {
      return fails_with(text, [&] { lay_out(one_each(shape, boxes)); });
    };
    --box.extents[0];
    Shape missing = right.offsets;
    missing[0] += box.extents[0];
    ASSERT_TRUE(refuses("w " + to_string(shape) + " leave a gap: none holds its element " +
                        to_string(missing)))
        << "seed " << seed;

    box.extents[0] += 2;
    if (box.offsets[0] + box.extents[0] > shape[0]) {
      ASSERT_TRUE(
          fails_with("falls outside w", [&] { require_inside(one_each(shape, {box})[0]); }));
    } else {
      ASSERT_TRUE(refuses("the slots of w overlap")) << "seed " << seed;
    }
  }
}

TEST(Coverage, OneWorkerMayNotHoldARegionTwice) {
  const SlotRegions once{{{{"w"}, {4}}}, {{{0}, {4}}}};
  const SlotRegions twice{{once.tensors[0], once.tensors[0]}, {once.regions[0], once.regions[0]}};
  EXPECT_TRUE(fails_with("overlap: [0:4] on worker 1 and [0:4] on worker 1",
                         [&] { lay_out({once, twice}); }));
}

TEST(Coverage, WorkersMustAgreeOnShapeDtypeAndTyingButAnEmptySlotTiesNothing) {
  const SlotRegions tied{{{{"embed", "head"}, {4}}}, {{{0}, {4}}}};
  const auto apart = [](int64_t extent, const TensorInfo& embed) {
    return SlotRegions{{embed, {{"head"}, {4}}}, {{{0}, {extent}}, {{0}, {extent}}}};
  };
  EXPECT_EQ(lay_out({apart(0, {{"embed"}, {4}}), tied}).first, tied.tensors);
  EXPECT_TRUE(fails_with("embed is tied", [&] { lay_out({tied, apart(4, {{"embed"}, {4}})}); }));
  EXPECT_TRUE(fails_with("but F32 [5]", [&] { lay_out({tied, apart(0, {{"embed"}, {5}})}); }));
  EXPECT_TRUE(
      fails_with("but F16 [4]", [&] { lay_out({tied, apart(0, {{"embed"}, {4}, DType::kF16})}); }));
}

TEST(Overlap, IsFoundBetweenAnyTwoStridedViewsThatShareAByteAndNoOthers) {
  std::array<std::byte, 4096> memory{};
  int shared = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    Chance chance(seed);
    std::array<TensorView, 2> views;
    std::array<std::set<const std::byte*>, 2> bytes;
    for (int i = 0; i < 2; ++i) {
      const TensorView& view = views[i] = {&memory[chance.between(0, 60)],
                                           chance.castable(),
                                           {chance.between(1, 4), chance.between(1, 4)},
                                           {chance.between(1, 30), chance.between(1, 9)}};
      for (int64_t n = 0; n < view.count(); ++n) {
        const int64_t at =
            n / view.shape[1] * view.strides[0] + n % view.shape[1] * view.strides[1];
        for (int b = 0; b < size_of(view.dtype); ++b)
          bytes[i].insert(view.data + at * size_of(view.dtype) + b);
      }
    }
    const bool expected =
        std::ranges::any_of(bytes[0], [&](auto* b) { return bytes[1].contains(b); });
    ASSERT_EQ(share_memory(views[0], views[1]), expected) << "seed " << seed;
    shared += expected ? 1 : 0;
  }
  EXPECT_TRUE(shared > 200 && shared < 1800) << shared;
}

TEST(Overlap, InterleavedColumnsOfAHugeTensorAreApart) {
  std::array<std::byte, 8> start{};
  const auto columns = [&](int first) {
    return TensorView{&start[2 * first], DType::kBF16, {128, 2880, 2880}, {2880 * 5760, 5760, 2}};
  };
  const Manifest names{{{"gate"}}, {{"up"}}};
  EXPECT_NO_THROW(require_apart(names, std::vector{columns(0), columns(1)}));
  EXPECT_TRUE(fails_with("gate and up overlap in memory",
                         [&] { require_apart(names, std::vector{columns(0), columns(2)}); }));
}

}  // namespace
}  // namespace weightsync::server_side
