#include "server_side/http/connections.h"

#include <gtest/gtest.h>

#include <future>

#include "tests/support/failure.h"

namespace weightsync::server_side {
namespace {

// A client sends one letter, and the server answers 'y' or 'n' and then waits.
class LimitedServer : public testing::Test {
 protected:
  static constexpr size_t kOverHalf = 160 << 20;  // of the memory for anyone

  void TearDown() override { may_end_.set_value(); }

  Socket dial() { return Socket::connect("127.0.0.1", port_, after(10)); }
  std::pair<Socket, char> ask(char what) {
    Socket socket = dial();
    socket.send_value(what, after(10));
    const char answer = socket.receive_value<char>(after(10));
    return {std::move(socket), answer};
  }

 private:
  void serve(Connection& connection) {
    std::array<std::byte, 1> letter{};
    connection.allow_seconds(1000);
    connection.receive(letter);
    const auto what = static_cast<char>(letter[0]);
    bool is_granted = true;
    if (what == 'w' || what == 's') is_granted = connection.hold(Caller::kAnyone, kOverHalf);
    if (what == 'a') is_granted = connection.hold(Caller::kAdmitted, kOverHalf);
    if (what == 'l') is_granted = connection.begin_long_request();
    connection.send(std::array{static_cast<std::byte>(is_granted ? 'y' : 'n')});
    if (what == 'w' || what == 'l') return ending_.wait();  // it works
    if (what == 't') connection.allow_seconds(0.1);
    while (connection.receive(letter) > 0) {
    }
  }

  std::promise<void> may_end_;
  std::shared_future<void> ending_ = may_end_.get_future();
  Fd listening_ = listen_tcp("127.0.0.1", 0);
  std::string port_ = std::to_string(port_of(listening_));
  Connections connections_{std::move(listening_), nullptr,
                           [this](Connection& connection) { serve(connection); }};
};

TEST_F(LimitedServer, TakesMemoryFromAClientThatStallsButNotFromARequestThatWorks) {
  auto [stalling, first] = ask('s');
  const auto [working, second] = ask('w');
  EXPECT_EQ(first, 'y');
  EXPECT_EQ(second, 'y');
  EXPECT_TRUE(fails_with("closed", [&] { stalling.receive_value<char>(after(10)); }));
  EXPECT_EQ(ask('w').second, 'n');
  EXPECT_EQ(ask('a').second, 'y');
  EXPECT_TRUE(working.connected());
}

TEST_F(LimitedServer, LeavesHalfOfItsConnectionsToShortRequests) {
  std::vector<Socket> long_ones;
  for (char answer = 'y'; answer == 'y' && long_ones.size() < 300;) {
    auto asked = ask('l');
    answer = asked.second;
    long_ones.push_back(std::move(asked.first));
  }
  EXPECT_EQ(long_ones.size(), 257);
  EXPECT_EQ(ask('a').second, 'y');
}

TEST_F(LimitedServer, AddsUpTheTimeThatAClientKeepsItWaiting) {
  Socket dripping = ask('t').first;
  EXPECT_TRUE(fails_with("closed", [&] {
    for (const Deadline deadline = after(60); Clock::now() < deadline;) {
      dripping.send_value('.', deadline);
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }));
}

}  // namespace
}  // namespace weightsync::server_side
