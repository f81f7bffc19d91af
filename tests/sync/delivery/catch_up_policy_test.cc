#include "sync/delivery/catch_up_policy.h"

#include <gtest/gtest.h>

#include "tests/support/chance.h"

namespace weightsync {
namespace {

using Urls = std::vector<std::string>;

TEST(VersionOrders, FollowAnyHistoryOnAnyClock) {
  for (uint64_t seed = 0; seed < 50; ++seed) {
    Chance chance(seed);
    std::vector<VersionOrder> history(1);
    for (int event = 1; event < 30; ++event) {
      const VersionOrder last = history.back();
      const int64_t kind = chance.between(0, 2);
      if (kind == 0) {
        history.push_back(last.overridden());
      } else if (kind == 1 && !last.trainer.empty()) {
        history.push_back({last.trainer, last.started, last.sequence + 1});
      } else {
        history.push_back({cat("trainer ", chance.between(0, 999), "-", event), 1.0 * event, 1});
      }
    }
    const auto offset = static_cast<double>(chance.between(-1e9, 1e9));
    // Each translation loses the latency of its own call.
    const auto sent = [&](size_t i) {
      const double latency = static_cast<double>(chance.between(0, 500)) / 1000;
      return Json(history[i].translated(offset - latency)).get<VersionOrder>();
    };
    for (size_t i = 0; i < history.size(); ++i) {
      for (size_t j = 0; j < history.size(); ++j)
        ASSERT_EQ(sent(i).precedes(sent(j)), i < j) << "seed " << seed << ": " << i << ", " << j;
    }
  }
}

class CatchingUp : public testing::Test {
 protected:
  void serves(const std::string& url) { policy.note(url, {"first", order, version.id(), "d"}); }
  void restarts(const std::string& url) { policy.note(url, {"second"}); }
  Urls behind(bool lease_lapsed = false) {
    return policy.behind({version, order, true}, lease_lapsed);
  }

  const Version version{2, "ours", 2, "d"};
  const VersionOrder order{"ours", 100, 2};
  CatchUpPolicy policy;
};

TEST_F(CatchingUp, ARollbackIsRememberedAfterItsEngineHasGoneUnderAnotherUrl) {
  policy.note("a", {"first", order.overridden(), "step 1"});
  policy.forget("a");
  restarts("b");
  EXPECT_EQ(behind(), Urls());
  EXPECT_EQ(policy.behind({{3, "ours", 3, "e"}, {"ours", 100, 3}}, false), Urls{"b"});
}

TEST_F(CatchingUp, ANewerTrainerCountsForAsLongAsItsEngineIsListed) {
  policy.note("a", {"first", {"newer", 200, 1}, "theirs"});
  restarts("a");
  restarts("b");
  EXPECT_EQ(behind(), Urls());
  policy.forget("a");
  EXPECT_EQ(behind(), Urls{"b"});
}

TEST_F(CatchingUp, ATrainerThatWasFencedStaysSoEvenIfItsSuccessorSeemsOlder) {
  policy.note("a", {.instance = "first", .order = {"newer", 100.01, 1}, .fenced = {"ours"}});
  policy.note("a", {.instance = "second", .order = {"newer", 99.99, 1}});
  EXPECT_EQ(behind(), Urls());
}

TEST_F(CatchingUp, AnEngineOfAnEarlierTrainerIsBehindHoweverFarThatTrainerCame) {
  policy.note("a", {"first", {"older", 50, 900, 3}, "theirs"});
  EXPECT_EQ(behind(), Urls{"a"});
}

TEST_F(CatchingUp, AfterALapseOfTheLeaseOnlyAVersionThatIsStillServedIsHandedOut) {
  serves("a");
  serves("b");
  EXPECT_EQ(behind(), Urls());
  restarts("a");
  EXPECT_EQ(behind(true), Urls{"a"});
  policy.note_silence("b");
  EXPECT_EQ(behind(true), Urls());
  EXPECT_EQ(behind(), Urls());
  serves("b");
  EXPECT_EQ(behind(), Urls{"a"});
}

TEST(EngineStates, AreOnOurOwnClock) {
  Json answer{{"instance", "i"},   {"version_id", nullptr},
              {"digest", nullptr}, {"state", "serving"},
              {"clock", 90'000.0}, {"order", VersionOrder{"older", 89'000, 7}},
              {"trainer", nullptr}};
  EXPECT_EQ(EngineState::from(answer, 5000).order.started, 4000);
  answer["trainer"] = {{"incarnation", "newer"}, {"started", 89'990.0}, {"replaces", {"older"}}};
  EXPECT_EQ(EngineState::from(answer, 5000).order.started, 4990);
}

}  // namespace
}  // namespace weightsync
