#include "sync/base/deadline.h"

#include <gtest/gtest.h>

#include "tests/support/chance.h"

namespace weightsync {
namespace {

TEST(Deadline, StartsAgainAtEachProgressUpToItsCap) {
  for (int seed = 0; seed < 50; ++seed) {
    Chance chance(seed);
    const auto any_seconds = [&] { return static_cast<double>(chance.between(100, 1000)); };
    const double timeout = any_seconds();
    const double cap = any_seconds();
    const Clock::time_point start = Clock::now();
    const auto progress = std::make_shared<LastProgress>();
    const Deadline fixed = after(timeout);
    const Deadline renewable = fixed.renewed_by(progress);
    const Deadline earlier = renewable.plus(-50);
    const Deadline capped = renewable.capped_at(after(cap));
    double latest = 0;
    for (int i = 0; i < 5; ++i) {
      const double at = any_seconds() - 500;
      progress->note(start + Clock::duration_of(at));
      latest = std::max(latest, at);
      EXPECT_NEAR(seconds_until(fixed), timeout, 5);
      EXPECT_NEAR(seconds_until(renewable), latest + timeout, 5);
      EXPECT_NEAR(seconds_until(earlier), latest + timeout - 50, 5);
      EXPECT_NEAR(seconds_until(capped), std::min(cap, latest + timeout), 5);
    }
  }
}

}  // namespace
}  // namespace weightsync
