#include "server_side/swap/gate.h"

#include <future>

#include "tests/support/failure.h"

namespace weightsync::server_side {
namespace {

class Gates : public testing::Test {
 protected:
  std::unique_ptr<Pin> try_pin(Gate::Nesting nesting = Gate::kOutermost) const {
    return gate->pin(nesting, after(0));
  }
  /// Returns once the swap is waiting.
  std::future<void> begin_swap() const {
    auto swap = std::async(std::launch::async, [this] { gate->close({}, after(30)); });
    const Deadline deadline = after(30);
    while (try_pin() && Clock::now() < deadline) std::this_thread::yield();
    return swap;
  }

  std::shared_ptr<Gate> gate = std::make_shared<Gate>();
};

TEST_F(Gates, ASwapWaitsForOpenPinsAndGoesAheadOfNewOnes) {
  auto pin = try_pin();
  auto swap = begin_swap();
  EXPECT_FALSE(gate->state().closed);
  EXPECT_TRUE(try_pin(Gate::kByThread));
  EXPECT_FALSE(std::async(std::launch::async, [&] { return try_pin(Gate::kByThread); }).get());
  pin.reset();
  swap.get();
  EXPECT_FALSE(try_pin(Gate::kNested));
  gate->install({.step = 4}, [&] { EXPECT_TRUE(try_pin()); });
  EXPECT_FALSE(try_pin());
  gate->open();
  EXPECT_EQ(try_pin()->version().value_or(Version()).step, 4);
}

TEST_F(Gates, ASwapThatGivesUpLetsPinsInAgain) {
  const auto pin = try_pin();
  EXPECT_TRUE(fails_with("1 pin(s) still open", [&] { gate->close({}, after(0.01)); }));
  EXPECT_TRUE(try_pin());
}

TEST_F(Gates, APinBehindAnUpdateThatNeverEndsIsRefused) {
  gate->close(0, after(1));
  gate->invalidate_at(after(0.02));
  EXPECT_TRUE(fails_with("never committed", [&] { gate->pin(Gate::kOutermost, after(1000)); }));
  EXPECT_TRUE(fails_with("timed out", [&] { gate->stop_timer(); }));
  gate->open();
  EXPECT_TRUE(fails_with("never committed", [&] { try_pin(); }));
}

TEST_F(Gates, PinsComeInUpToTheFurthestWorkersCountAndNoFurther) {
  auto pin = try_pin();
  EXPECT_EQ(gate->close(0, after(30)), 1);
  EXPECT_FALSE(try_pin());
  auto swap = std::async(std::launch::async, [this] { return gate->close(3, after(30)); });
  for (int i = 0; i < 2; ++i) {
    pin.reset();
    pin = gate->pin(Gate::kOutermost, after(30));
    ASSERT_TRUE(pin);
  }
  EXPECT_FALSE(try_pin());
  EXPECT_TRUE(try_pin(Gate::kNested));
  EXPECT_EQ(swap.get(), 4);
  EXPECT_FALSE(gate->state().closed);
  pin.reset();
  EXPECT_EQ(gate->close(4, after(30)), 4);
  EXPECT_TRUE(gate->state().closed);
}

TEST_F(Gates, ARefusedPinCountsAndOneThatIsHeldBackForNothingGoesOn) {
  gate->invalidate("it was told so");
  EXPECT_THROW(try_pin(), Error);
  EXPECT_EQ(gate->close(0, after(0.02)), 1);
  EXPECT_THROW(gate->pin(Gate::kOutermost, after(1000)), Error);
}

}  // namespace
}  // namespace weightsync::server_side
