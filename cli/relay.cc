#include <csignal>
#include <iostream>

#include "cli/follower.h"
#include "cli/forwarder.h"
#include "server_side/receiver.h"

namespace weightsync::cli {
namespace {

constexpr double kLookEvery = 0.5;  // seconds

// Threads that are made afterwards leave the signals to this one.
class Signals {
 public:
  Signals() {
    sigemptyset(&ending_);
    sigaddset(&ending_, SIGINT);
    sigaddset(&ending_, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &ending_, nullptr);
  }
  /// Whether one has come by then, which is less than a second.
  bool await(double seconds) const {
    const timespec patience{0, static_cast<long>(seconds * 1e9)};
    return sigtimedwait(&ending_, nullptr, &patience) > 0;
  }

 private:
  sigset_t ending_{};
};

}  // namespace

int relay(const RelayArguments& arguments, const Access& access) {
  log::set_default_level(log::kInfo);
  const server_side::ListenPolicy fails_before_the_wait(arguments.receiver);
  std::optional<Follower> follower;
  if (!arguments.follow.empty()) follower.emplace(arguments.follow, access.timeout);
  const Signals signals;
  Interrupt ending([&] { return signals.await(0); });
  const Interrupt::Scope scope(&ending);

  Forwarder forwarder(arguments, access);
  ReceiverOptions options = arguments.receiver;
  options.swap_timeout = access.timeout;  // it has no pins, and its engines have their own limits
  const server_side::RelayHooks hooks{
      .amend_status =
          [&](Json& status) {
            status["relay"] = {{"engines", forwarder.urls()}};
            if (follower) status["follow"] = follower->status();
          },
      .on_leave = [&](const std::string& incarnation) { forwarder.pass_on_leave(incarnation); }};
  const server_side::Receiver receiver([&] { return forwarder.declared(); }, options,
                                       {.relay = hooks});
  const std::vector<Json> engines = forwarder.start(receiver.own_coordinator());
  if (follower) follower->start(engines);
  std::cout << "Relaying at " << receiver.url() << '\n' << std::flush;
  do {
    if (follower) follower->look(receiver.control());
  } while (!ending.is_raised() && !signals.await(kLookEvery));
  return 0;
}

}  // namespace weightsync::cli
