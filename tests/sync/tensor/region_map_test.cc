#include "sync/tensor/region_map.h"

#include <gtest/gtest.h>

#include "kernels/cpu/kernels.h"
#include "sync/transport/chunk.h"
#include "tests/support/regions.h"

namespace weightsync {
namespace {

TEST(RegionMaps, FindEachElementOfAnyRegionAndTheirSumsAddUpToTheTensors) {
  for (int seed = 0; seed < 500; ++seed) {
    Chance chance(seed);
    const Shape shape = any_shape(chance);
    const auto dtype = static_cast<DType>(seed % 16);
    const int64_t size = size_of(dtype);
    const std::vector<std::byte> tensor = chance.bytes(element_count(shape) * size);
    DigestSum sum;
    for (const Region& region : any_tiling(shape, chance.between(1, 6), chance)) {
      const RegionMap cut(shape, region);
      const std::vector<int64_t> indices = indices_of(region, shape);
      for (int64_t i = 0; i <= element_count(shape); ++i)
        ASSERT_EQ(cut.before(i), std::ranges::lower_bound(indices, i) - indices.begin()) << seed;

      const int64_t middle = chance.between(0, std::ssize(indices));
      std::vector<int64_t> found(indices.begin(), indices.begin() + middle);
      for (const auto& [first, count, index, gaps] :
           cut.stripes(middle, std::ssize(indices) - middle)) {
        for (int64_t i = 0; i < count; ++i) found.push_back(index + gaps.distance(first, i));
      }
      ASSERT_EQ(found, indices) << "seed " << seed;

      std::vector<std::byte> packed;
      for (const int64_t i : indices)
        packed.insert(packed.end(), tensor.begin() + i * size, tensor.begin() + (i + 1) * size);
      sum += cut.sum(packed.data(), dtype, 0, middle);
      sum += cut.sum(packed.data() + middle * size, dtype, middle, std::ssize(indices) - middle);
    }
    ASSERT_EQ(sum, cpu::digest(tensor.data(), dtype, 0, element_count(shape))) << "seed " << seed;
  }
}

TEST(RegionMaps, ASliceOfStackedExpertsIsOneStripe) {
  for (const Region& region : {Region{{0, 0, 32}, {128, 64, 32}}, {{0, 16, 0}, {128, 16, 64}}})
    EXPECT_EQ(RegionMap({128, 64, 64}, region).stripes(0, element_count(region.extents)).size(), 1);
}

TEST(Chunks, LieWithinASnapshotUpToTheirLastByteAndNeverWithImpossibleGaps) {
  const Chunk columns{0, 6, 12, 100, {8, 50}};  // 2, 8 and 2 bytes
  EXPECT_TRUE(columns.lies_within(212));
  EXPECT_FALSE(columns.lies_within(211));
  for (const Gaps& gaps :
       {Gaps{0, 8}, {-8, 8}, {8, -8}, {1, INT64_MAX}, {INT64_MAX, 1}, {1, int64_t{1} << 59}})
    EXPECT_FALSE((Chunk{0, 6, 40, 100, gaps}.lies_within(1 << 20)));
}

}  // namespace
}  // namespace weightsync
