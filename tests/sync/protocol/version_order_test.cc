#include "sync/protocol/version_order.h"

#include <gtest/gtest.h>

#include "sync/protocol/version.h"

namespace weightsync {
namespace {

TEST(VersionId, GivesBackAllButTheStep) {
  const Version version = Version::from_id("9f3a-12-00c0ffee");
  EXPECT_EQ(version.incarnation, "9f3a");
  EXPECT_EQ(version.sequence, 12U);
  EXPECT_EQ(version.digest, "00c0ffee");
  EXPECT_EQ(version.id(), "9f3a-12-00c0ffee");
}

TEST(VersionComparison, OnlyAVersionThatTheEngineHasNotHadIsNew) {
  Json status{{"version", 40},
              {"order", VersionOrder{.trainer = "b", .sequence = 5}},
              {"trainer", {{"replaces", Json::array({"a"})}}}};
  EXPECT_EQ(compare_with_engine(status, "a", 9), VersionComparison::kOutdated);
  EXPECT_EQ(compare_with_engine(status, "b", 4), VersionComparison::kOutdated);
  EXPECT_EQ(compare_with_engine(status, "b", 5), VersionComparison::kCurrent);
  EXPECT_EQ(compare_with_engine(status, "b", 6), VersionComparison::kNew);
  EXPECT_EQ(compare_with_engine(status, "c", 1), VersionComparison::kNew);

  status["version"] = nullptr;  // a relay that has restarted
  EXPECT_EQ(compare_with_engine(status, "b", 5), VersionComparison::kNew);
  status["order"]["overrides"] = 1;  // after its engines were rolled back
  EXPECT_EQ(compare_with_engine(status, "b", 5), VersionComparison::kCurrent);
}

}  // namespace
}  // namespace weightsync
