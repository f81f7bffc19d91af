// Tests one worker of several, when the coordinator's calls come late, out of order or not at all.
#include "server_side/worker/worker.h"

#include "tests/support/failure.h"

namespace weightsync::server_side {
namespace {

class OneOfSeveralWorkers : public testing::Test {
 protected:
  void SetUp() override {
    const OpenAnswer opened =
        worker.open({{.credentials = {"a"}, .leaders = {0}, .transport = "tcp"}, key}, after(60));
    sender = tcp_transport().dial({"127.0.0.1", key}, opened.addresses.at(0).address, after(10));
    worker.accept(key, after(60));
  }

  void pause(uint64_t attempt) {
    worker.pause({.step = {attempt, {{key, "a"}}}, .pin_timeout = 30}, after(60));
  }
  void abort_update(uint64_t attempt, bool invalidates) {
    worker.abort_update({attempt, "another has failed", invalidates}, after(60));
  }
  bool grants_a_pin() const { return gate->pin(Gate::kOutermost, after(0)) != nullptr; }

  const std::string key = random_key();
  std::array<std::byte, 4> weights{};
  std::shared_ptr<Gate> gate = std::make_shared<Gate>();
  Worker worker{{.slot_regions = {{{{"w"}, {1}}}, {whole_of({1})}},
                 .hooks = {.locate =
                               [this](bool /*is_paused*/) {
                                 return share_views(
                                     {TensorView::contiguous(weights.data(), DType::kF32, {1})});
                               }}},
                gate,
                {.is_alone = false, .listen_host = "127.0.0.1"}};
  std::unique_ptr<Sender> sender;
};

TEST_F(OneOfSeveralWorkers, APauseThatComesAfterItsAbortHoldsNoPinBack) {
  abort_update(1, false);
  EXPECT_TRUE(fails_with("was aborted", [&] { pause(1); }));
  EXPECT_TRUE(grants_a_pin());
}

TEST_F(OneOfSeveralWorkers, APauseForASessionThatHasEndedOpensAgain) {
  worker.end(key, after(60));
  EXPECT_TRUE(fails_with("session has ended", [&] { pause(1); }));
  EXPECT_TRUE(grants_a_pin());
}

TEST_F(OneOfSeveralWorkers, ALateAbortLeavesTheNextUpdateAlone) {
  pause(2);
  abort_update(1, true);
  EXPECT_FALSE(grants_a_pin());
  abort_update(2, false);
  EXPECT_TRUE(grants_a_pin());
}

TEST_F(OneOfSeveralWorkers,
       APauseOfWhichNothingMoreWasHeardInvalidatesTheWeightsUntilAVersionComes) {
  pause(1);
  pause(2);
  abort_update(2, false);
  EXPECT_TRUE(fails_with("never committed", [&] { grants_a_pin(); }));
}

TEST_F(OneOfSeveralWorkers, APausedWorkerInvalidatesItsWeightsOnlyAfterTheDeadlineAndTheGrace) {
  pause(1);
  Clock::advance(60);
  EXPECT_FALSE(grants_a_pin());
  Clock::advance(kGraceSeconds + 1);
  EXPECT_TRUE(fails_with("never committed", [&] { grants_a_pin(); }));
}

TEST_F(OneOfSeveralWorkers, OneThatIsClosedInThePauseDoesNotServeWhatTheOthersMayHaveLeft) {
  pause(1);
  worker.close();
  EXPECT_TRUE(fails_with("closed during an update", [&] { grants_a_pin(); }));
}

}  // namespace
}  // namespace weightsync::server_side
