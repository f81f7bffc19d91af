#include "sync/protocol/version_order.h"

#include <gtest/gtest.h>

namespace weightsync {
namespace {

TEST(VersionAge, OnlyAVersionThatTheEngineHasNotHadIsNew) {
  Json status{{"version", 40},
              {"order", VersionOrder{.trainer = "b", .sequence = 5}},
              {"trainer", {{"replaces", Json::array({"a"})}}}};
  EXPECT_EQ(version_age_for(status, "a", 9), VersionAge::kOutdated);
  EXPECT_EQ(version_age_for(status, "b", 4), VersionAge::kOutdated);
  EXPECT_EQ(version_age_for(status, "b", 5), VersionAge::kCurrent);
  EXPECT_EQ(version_age_for(status, "b", 6), VersionAge::kNew);
  EXPECT_EQ(version_age_for(status, "c", 1), VersionAge::kNew);

  status["version"] = nullptr;  // a relay that has restarted
  EXPECT_EQ(version_age_for(status, "b", 5), VersionAge::kNew);
  status["order"]["overrides"] = 1;  // after its engines were rolled back
  EXPECT_EQ(version_age_for(status, "b", 5), VersionAge::kCurrent);
}

}  // namespace
}  // namespace weightsync
