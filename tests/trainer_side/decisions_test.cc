// The publisher's decisions, on every combination of their inputs.
#include "trainer_side/decisions.h"

#include <gtest/gtest.h>

#include <functional>

namespace weightsync::trainer_side {
namespace {

void for_all_facts(const std::function<void(const CallFacts&, const CaptureFacts&)>& check) {
  for (int bits = 0; bits < 1 << 11; ++bits) {
    SCOPED_TRACE(bits);
    const auto bit = [&](int i) { return (bits >> i & 1) != 0; };
    const CallFacts call{bit(0), bit(1), bit(2), bit(3), bit(4), bit(5), bit(5) && bit(6)};
    check(call, {decide_call(call), bit(7), bit(8), bit(9), bit(10)});
  }
}

TEST(Decisions, OnlyAFailedSaveCancelsASaveAndOnlyThatOfAPublish) {
  for_all_facts([](const CallFacts& call, const CaptureFacts& capture) {
    if (call.save_is_due && capture.call.throws_at_once) {
      EXPECT_TRUE(call.is_publish && call.is_failure_of_a_save);
    }
  });
}

TEST(Decisions, AVersionIsDeliveredUnlessAFailureAwaitsItsReport) {
  for_all_facts([](const CallFacts& call, const CaptureFacts& capture) {
    if (!call.is_publish || call.has_failure) {
      EXPECT_FALSE(capture.call.delivers);
    } else if (call.has_engines) {
      EXPECT_TRUE(capture.call.delivers && capture.call.reads_model);
      EXPECT_FALSE(capture.call.throws_at_once);
    }
  });
}

TEST(Decisions, OnlyAVersionThatIsSentMayOverwriteWhatAnEngineKeepsForARollback) {
  for_all_facts([](const CallFacts& /*call*/, const CaptureFacts& facts) {
    const CaptureDecision capture = decide_capture(facts);
    if (facts.main_pool_is_served) {
      EXPECT_EQ(capture.as_sent == Pool::kMain, facts.call.delivers && facts.is_connected);
    }
  });
}

TEST(Decisions, ASaveSharesACaptureOnlyIfThatHasItsDtypesAndASnapshot) {
  for_all_facts([](const CallFacts& /*call*/, const CaptureFacts& facts) {
    const CaptureDecision capture = decide_capture(facts);
    if (!capture.saves_as_sent) return;
    EXPECT_TRUE(facts.is_stored_as_sent && capture.needs_snapshot);
    EXPECT_NE(capture.as_sent, Pool::kNone);
  });
}

TEST(Decisions, ASaveInOtherDtypesCapturesOnlyOnce) {
  EXPECT_EQ(decide_capture({.call = {.saves_model = true}}).as_sent, Pool::kNone);
}

}  // namespace
}  // namespace weightsync::trainer_side
