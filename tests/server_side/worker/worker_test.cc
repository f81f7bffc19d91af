// One of several workers, whose lead's calls come late, out of order or not at all.
#include "server_side/worker/worker.h"

#include "tests/support/failure.h"

namespace weightsync::server_side {
namespace {

class Followers : public testing::Test {
 protected:
  void SetUp() override {
    const Json opened = call("open", 0,
                             {{"senders", 1},
                              {"leaders", {0}},
                              {"kept", Json::array()},
                              {"kept_slots", Json::array()},
                              {"transport", "tcp"}});
    sender = tcp_transport().dial({"127.0.0.1", key}, opened["address"], after(10));
    call("accept", 0);
  }

  Json call(const std::string& name, int attempt, Json body = Json::object()) {
    body.update({{"session", key}, {"incarnation", "a"}, {"attempt", attempt}});
    return worker.control(name, body);
  }
  void pause(int attempt) { call("pause", attempt, {{"pins", 0}, {"patience", 30}}); }
  void abort_update(int attempt, bool invalidates) {
    call("abort_update", attempt, {{"reason", "another has failed"}, {"spoils", invalidates}});
  }
  bool grants_a_pin() const { return gate->pin(Gate::kOutermost, after(0)) != nullptr; }

  const std::string key = random_key();
  std::array<std::byte, 4> weights{};
  std::shared_ptr<Gate> gate = std::make_shared<Gate>();
  Worker worker{
      {.slot_regions = {{{{"w"}, {1}}}, {whole_of({1})}},
       .hooks = {.locate =
                     [this] {
                       return std::vector{TensorView::contiguous(weights.data(), DType::kF32, {1})};
                     }}},
      gate,
      {.is_alone = false, .data_host = "127.0.0.1"}};
  std::unique_ptr<Sender> sender;
};

TEST_F(Followers, APauseThatComesAfterItsCallOffHoldsNoPinBack) {
  abort_update(1, false);
  EXPECT_TRUE(fails_with("called off", [&] { pause(1); }));
  EXPECT_TRUE(grants_a_pin());
}

TEST_F(Followers, APauseForASessionThatHasEndedOpensAgain) {
  call("end", 1);
  EXPECT_TRUE(fails_with("session has ended", [&] { pause(1); }));
  EXPECT_TRUE(grants_a_pin());
}

TEST_F(Followers, ALateCallOffLeavesTheNextUpdateAlone) {
  pause(2);
  abort_update(1, true);
  EXPECT_FALSE(grants_a_pin());
  abort_update(2, false);
  EXPECT_TRUE(grants_a_pin());
}

TEST_F(Followers, APauseOfWhichNothingMoreWasHeardSpoilsTheWeightsUntilAVersionComes) {
  pause(1);
  pause(2);
  abort_update(2, false);
  EXPECT_TRUE(fails_with("never committed", [&] { grants_a_pin(); }));
}

TEST_F(Followers, OneThatIsClosedInThePauseDoesNotServeWhatTheOthersMayHaveLeft) {
  pause(1);
  worker.close();
  EXPECT_TRUE(fails_with("closed during an update", [&] { grants_a_pin(); }));
}

}  // namespace
}  // namespace weightsync::server_side
