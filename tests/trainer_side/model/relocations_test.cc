#include "trainer_side/model/relocations.h"

#include <gtest/gtest.h>

#include "tests/support/chance.h"

namespace weightsync::trainer_side {
namespace {

bool overlap(const AddressRange& a, const AddressRange& b) {
  return std::max(a.begin, b.begin) < std::min(a.end, b.end);
}

TEST(Relocations, FollowEveryTensorUnlessTheTensorsShareMemoryInAnotherWay) {
  int followed = 0;
  for (uint64_t seed = 0; seed < 3000; ++seed) {
    Chance chance(seed);
    std::vector<AddressRange> before(chance.between(1, 5));
    std::vector<AddressRange> now;
    for (AddressRange& range : before) {
      range.begin = chance.between(1, 30);
      range.end = range.begin + chance.between(0, 6);
      const int64_t distance = chance.between(0, 2) * 7;
      now.push_back({range.begin + distance, range.end + distance});
    }
    bool is_shared_alike = true;
    for (size_t i = 0; i < now.size(); ++i) {
      for (size_t j = 0; j < i; ++j) {
        if (overlap(before[i], before[j]) || overlap(now[i], now[j]))
          is_shared_alike &= now[i].begin - now[j].begin == before[i].begin - before[j].begin;
      }
    }
    const auto relocations = relocations_between(before, now);
    ASSERT_EQ(relocations.has_value(), is_shared_alike) << seed;
    if (!relocations) continue;
    ++followed;
    for (size_t i = 0; i < now.size(); ++i) {
      for (intptr_t at = before[i].begin; at < before[i].end; ++at)
        ASSERT_EQ(relocated(at, *relocations), now[i].begin + at - before[i].begin) << seed;
    }
    EXPECT_EQ(relocated(100, *relocations), 100);
  }
  EXPECT_GT(followed, 1000);
}

TEST(Relocations, APartMustLieWithinMemoryThatMovesAsOne) {
  const std::vector<AddressRange> ranges{{10, 20}, {15, 30}, {30, 40}};
  EXPECT_TRUE(are_within(std::vector<AddressRange>{{12, 30}, {30, 31}, {0, 0}}, ranges));
  EXPECT_FALSE(are_within(std::vector<AddressRange>{{25, 35}}, ranges));
  EXPECT_FALSE(are_within(std::vector<AddressRange>{{5, 11}}, ranges));
}

}  // namespace
}  // namespace weightsync::trainer_side
