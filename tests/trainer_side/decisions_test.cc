// The publisher's decisions, on every combination of their inputs.
#include "trainer_side/decisions.h"

#include <gtest/gtest.h>

#include <functional>

#include "trainer_side/checkpoint/saver.h"

namespace weightsync::trainer_side {
namespace {

bool bit(int bits, int i) {
  return (bits >> i & 1) != 0;
}

void for_all_facts(const std::function<void(const CallFacts&, const CallDecision&)>& check) {
  for (int bits = 0; bits < 1 << 7; ++bits) {
    SCOPED_TRACE(bits);
    const CallFacts call{bit(bits, 0),
                         bit(bits, 1),
                         bit(bits, 2),
                         bit(bits, 3),
                         bit(bits, 4),
                         bit(bits, 5),
                         bit(bits, 5) && bit(bits, 6)};
    check(call, decide_call(call));
  }
}

SharedSchema schema_with_hash(const char* hash) {
  return std::make_shared<VersionSchema>(VersionSchema{{.hash = hash}});
}

// The fleet's request comes first, and the checkpoint's second.
using Requests = std::array<CaptureRequest, 2>;
using Decisions = std::vector<CaptureDecision>;

void for_all_requests(
    const std::function<void(const PublishCall&, const Requests&, const Decisions&)>& check) {
  const SaveArgs save_args;
  const GlobalModel published;
  const GlobalModel exported;
  for (int bits = 0; bits < 1 << 6; ++bits) {
    SCOPED_TRACE(bits);
    const PublishCall call{.save_args = save_args,
                           .global = &published,
                           .sends = bit(bits, 0),
                           .schema = schema_with_hash("sent"),
                           .main_pool_is_served = bit(bits, 1)};
    const Requests requests{{{bit(bits, 2) ? call.global : nullptr, call.schema, bit(bits, 3)},
                             {bit(bits, 4) ? call.global : &exported,
                              schema_with_hash(bit(bits, 5) ? "sent" : "other"), true}}};
    check(call, requests, decide_captures(call, requests));
  }
}

TEST(Decisions, OnlyAFailedSaveCancelsASaveAndOnlyThatOfAPublish) {
  for_all_facts([](const CallFacts& call, const CallDecision& decision) {
    if (call.save_is_due && decision.throws_at_once) {
      EXPECT_TRUE(call.is_publish && call.is_failure_of_a_save);
    }
  });
}

TEST(Decisions, AVersionIsDeliveredUnlessAFailureAwaitsItsReport) {
  for_all_facts([](const CallFacts& call, const CallDecision& decision) {
    if (!call.is_publish || call.has_failure) {
      EXPECT_FALSE(decision.delivers);
    } else if (call.has_engines) {
      EXPECT_TRUE(decision.delivers && !decision.only_checks);
      EXPECT_FALSE(decision.throws_at_once);
    }
  });
}

TEST(Decisions, OnlyAVersionThatIsSentMayOverwriteWhatAnEngineKeepsForARollback) {
  for_all_requests(
      [](const PublishCall& call, const Requests& requests, const Decisions& decisions) {
        if (!call.main_pool_is_served) return;
        EXPECT_EQ(decisions[0].uses_main_pool, call.sends && requests[0].global != nullptr);
        EXPECT_TRUE(call.sends || !decisions[1].uses_main_pool);
      });
}

TEST(Decisions, ASaveSharesACaptureOnlyIfThatHasItsTensorsAndASnapshot) {
  for_all_requests([](const PublishCall& call, const Requests& requests,
                      const Decisions& decisions) {
    const bool is_as_sent = requests[1].global == call.global && requests[1].schema->hash == "sent";
    EXPECT_EQ(decisions[1].shares_with == 0, is_as_sent && requests[0].global != nullptr);
    EXPECT_TRUE(decisions[decisions[1].shares_with].needs_snapshot);
    EXPECT_TRUE(is_as_sent || !decisions[1].uses_main_pool);
  });
}

TEST(Decisions, ASaveInOtherDtypesCapturesOnlyOnce) {
  for_all_facts([](const CallFacts& /*call*/, const CallDecision& decision) {
    EXPECT_FALSE(decision.saves_model && decision.only_checks);
  });
}

}  // namespace
}  // namespace weightsync::trainer_side
