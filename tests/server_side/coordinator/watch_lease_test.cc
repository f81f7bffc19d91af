#include "server_side/coordinator/watch_lease.h"

#include <gtest/gtest.h>

#include "sync/protocol/credentials.h"

namespace weightsync::server_side {
namespace {

TEST(WatchLeases, ATrainerCountsAsLiveOnlyWhileItsOwnCallsRenewTheLease) {
  WatchLease lease;
  lease.grant("trainer", true);
  for (int call = 0; call < 3; ++call) {
    Clock::advance(kWatchLease / 2);
    EXPECT_EQ(lease.live_trainer(), "trainer");
    lease.renew("trainer", "");
  }
  Clock::advance(kWatchLease / 2);
  lease.renew("another", "");
  Clock::advance(kWatchLease / 2);
  EXPECT_EQ(lease.live_trainer(), "");
}

}  // namespace
}  // namespace weightsync::server_side
