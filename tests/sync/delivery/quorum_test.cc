#include "sync/delivery/quorum.h"

#include <gtest/gtest.h>

namespace weightsync {
namespace {

TEST(Shortfall, AnEngineThatIsDownDoesNotHideThatTheTrainerIsFenced) {
  std::vector<EngineFailure> absent(4, {"down", Error(Error::kEngine, "connection refused")});
  EXPECT_EQ(shortfall(absent, 8, 6).kind(), Error::kEngine);
  absent.push_back({"taken", Error(Error::kFenced, "a newer trainer has it")});
  const Error error = shortfall(absent, 8, 6);
  EXPECT_EQ(error.kind(), Error::kFenced);
  const std::string text = error.what();
  EXPECT_TRUE(text.starts_with("taken: a newer trainer has it\n")) << text;
  EXPECT_TRUE(text.ends_with("at most 3 of 8 engines, and 6 are required.")) << text;
}

}  // namespace
}  // namespace weightsync
