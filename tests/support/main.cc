// The test programs' `main`, which also serves as the child process of a RemoteRank.
#include <gtest/gtest.h>

#include "tests/sync/transport/remote_rank.h"

// NOLINTNEXTLINE(bugprone-exception-escape): the test sees its remote rank die
int main(int argc, char** argv) {
  if (weightsync::RemoteRank::serve({argv, static_cast<size_t>(argc)})) return 0;
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
