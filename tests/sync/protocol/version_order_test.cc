#include "sync/protocol/version_order.h"

#include <gtest/gtest.h>

namespace weightsync {
namespace {

TEST(Novelty, OnlyAVersionThatTheEngineHasNotHadIsNew) {
  Json status{{"version", 40},
              {"order", VersionOrder{.trainer = "b", .sequence = 5}},
              {"trainer", {{"replaces", Json::array({"a"})}}}};
  EXPECT_EQ(novelty_for(status, "a", 9), Novelty::kOutdated);
  EXPECT_EQ(novelty_for(status, "b", 4), Novelty::kOutdated);
  EXPECT_EQ(novelty_for(status, "b", 5), Novelty::kCurrent);
  EXPECT_EQ(novelty_for(status, "b", 6), Novelty::kNew);
  EXPECT_EQ(novelty_for(status, "c", 1), Novelty::kNew);

  status["version"] = nullptr;  // a relay that has restarted
  EXPECT_EQ(novelty_for(status, "b", 5), Novelty::kNew);
  status["order"]["overrides"] = 1;  // after its engines were rolled back
  EXPECT_EQ(novelty_for(status, "b", 5), Novelty::kCurrent);
}

}  // namespace
}  // namespace weightsync
