#include "sync/protocol/messages.h"

#include "sync/protocol/calls.h"
#include "tests/support/failure.h"

namespace weightsync {
namespace {

TEST(Messages, AStageRequestArrivesAsItWasSent) {
  const StageRequest sent{.update = {{"key", "relay"}, {7, "trainer", 3, "d"}, InFlight::kKeep, 5},
                          .digests = {Hasher().add(1).digest(), {}},
                          .delta = DeltaSize{12, true}};
  const StageRequest arrived = parse_json(dump_json(sent), "it");
  EXPECT_EQ(arrived.update.session.incarnation, "relay");
  EXPECT_EQ(arrived.update.version.id(), "trainer-3-d");
  EXPECT_EQ(arrived.update.in_flight, InFlight::kKeep);
  EXPECT_EQ(arrived.update.commit_delay, 5);
  EXPECT_EQ(arrived.digests, sent.digests);
  EXPECT_FALSE(arrived.rounds);
  EXPECT_EQ(arrived.delta.value().bytes, 12);
}

TEST(Messages, AnyListOfDigestsArrivesAsOneBlock) {
  for (uint64_t count = 0; count < 200; ++count) {
    StageRequest sent;
    for (uint64_t i = 0; i < count; ++i)
      sent.digests.push_back(split_mix(i + count) % 4 == 0 ? Digest()
                                                           : Hasher().add(count).add(i).digest());
    const Json body = sent;
    EXPECT_EQ(body["digests"].get<std::string>().size(), (count * 16 + 2) / 3 * 4);
    ASSERT_EQ(body.get<StageRequest>().digests, sent.digests) << count;
  }
}

TEST(Messages, ABlockOfDigestsThatIsCutOrIsNotBase64IsRefused) {
  for (const std::string& block :
       {std::string("AAAA"), std::string("A"), std::string("===="), std::string(64, '!')}) {
    Json body = StageRequest();
    body["digests"] = block;
    EXPECT_TRUE(fails_with("malformed", [&] { body.get<StageRequest>(); })) << block;
  }
}

TEST(Messages, ACalleeGetsLessTimeThanItsCallerHas) {
  for (const double seconds : {0.5, 5.0, 600.0}) {
    const Control callee = [&](const std::string& /*name*/, const Json& body, Deadline deadline) {
      EXPECT_LT(body["timeout"], seconds - std::min(seconds / 20, 0.5));
      EXPECT_GT(body["timeout"], seconds_until(deadline) * 0.85);
      return body_of(std::vector<size_t>{3});
    };
    EXPECT_EQ(ask(callee, calls::kStage, {}, after(seconds)), std::vector<size_t>{3});
  }
}

TEST(Messages, AMissingFieldTakesNoDefault) {
  const Json whole = OpenRequest();
  for (const char* part : {"", "/credentials"}) {
    const Json::json_pointer pointer(part);
    for (const auto& field : whole.at(pointer).items()) {
      Json lacking = whole;
      lacking.at(pointer).erase(field.key());
      EXPECT_THROW(lacking.get<OpenRequest>(), Json::exception) << field.key();
    }
  }
}

TEST(Messages, AnUnknownNameIsRefusedAndNotTakenForTheFirst) {
  Json credentials = Credentials();
  credentials["kind"] = "Push";
  EXPECT_TRUE(fails_with("or catch_up, not 'Push'", [&] { credentials.get<Credentials>(); }));
  EXPECT_TRUE(fails_with("not 'kep'", [] { Json("kep").get<InFlight>(); }));
}

}  // namespace
}  // namespace weightsync
