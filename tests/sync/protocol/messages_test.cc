#include "sync/protocol/messages.h"

#include "tests/support/failure.h"

namespace weightsync {
namespace {

TEST(Messages, AStageRequestArrivesAsItWasSent) {
  const StageRequest sent{.update = {"key", "relay", {7, "trainer", 3, "d"}, InFlight::kKeep, 5},
                          .digests = {"a", ""},
                          .delta = DeltaSize{12, true}};
  const StageRequest arrived = parse_json(dump_json(sent), "it");
  EXPECT_EQ(arrived.update.incarnation, "relay");
  EXPECT_EQ(arrived.update.version.id(), "trainer-3-d");
  EXPECT_EQ(arrived.update.in_flight, InFlight::kKeep);
  EXPECT_EQ(arrived.update.commit_delay, 5);
  EXPECT_EQ(arrived.digests, sent.digests);
  EXPECT_FALSE(arrived.rounds);
  EXPECT_EQ(arrived.delta.value().bytes, 12);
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
  EXPECT_TRUE(fails_with("no kind of session 'Push'", [&] { credentials.get<Credentials>(); }));
  EXPECT_TRUE(fails_with("not 'kep'", [] { Json("kep").get<InFlight>(); }));
}

}  // namespace
}  // namespace weightsync
