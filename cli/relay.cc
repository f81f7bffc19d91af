// `weightsync relay`: receives each version once, and shares it with the engines on this host.
#include <csignal>
#include <iostream>

#include "cli/downloads.h"
#include "cli/follower.h"
#include "cli/forwarder.h"
#include "server_side/receiver.h"

namespace weightsync::cli {
namespace {

constexpr double kPollInterval = 0.5;  // seconds

// Blocks SIGINT and SIGTERM, so that `await` can poll for them. Threads that are created afterwards
// inherit the mask.
class Signals {
 public:
  Signals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    sigaddset(&signals_, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }
  /// Returns whether a signal arrives within `seconds`, which must be less than 1.
  bool await(double seconds) const {
    const timespec timeout{0, static_cast<long>(seconds * 1e9)};
    return sigtimedwait(&signals_, nullptr, &timeout) > 0;
  }

 private:
  sigset_t signals_{};
};

}  // namespace

int relay(const RelayArguments& arguments, const CallOptions& access) {
  log::set_default_level(log::kInfo);
  // Checks the listen options now, so that a mistake shows before the wait for the engines.
  const server_side::ListenPolicy listen_policy(arguments.receiver);
  std::optional<CheckpointFollower> follower;
  // A folder may not exist yet, and then turn out to be a store or a run's checkpoints.
  const std::string& followed = arguments.receiver.follow;
  if (!followed.empty() && followed.find("://") == std::string::npos)
    follower.emplace(followed, access.timeout);
  const auto follows_checkpoints = [&] { return follower && !is_store_folder(followed); };
  const StoreAccess store = access_to(followed, access);
  const std::shared_ptr<ObjectStorage> objects = followed.empty() ? nullptr : objects_at(store);
  if (objects) server_side::StoreFollower::require_readable(Store(objects), follower.has_value());
  const Signals signals;
  Interrupt interrupt([&] { return signals.await(0); });
  const Interrupt::Scope scope(&interrupt);

  Forwarder forwarder(arguments, access);
  const server_side::RelayHooks hooks{
      .amend_status =
          [&](Json& status) {
            status["relay"] = {{"engines", forwarder.urls()}};
            if (follows_checkpoints()) status["follow"] = follower->status();
          },
      .on_leave = std::bind_front(&Forwarder::pass_on_leave, &forwarder)};
  server_side::Receiver receiver([&] { return forwarder.declared(); }, arguments.receiver,
                                 {.relay = hooks, .store_access = store, .store_objects = objects});
  const std::vector<Json> engines = forwarder.start(receiver.own_coordinator());
  if (follows_checkpoints()) follower->start(engines);
  receiver.start_following(engines);
  std::cout << "Relaying at " << receiver.url() << '\n' << std::flush;
  do {
    if (follows_checkpoints()) follower->poll(receiver.control());
  } while (!interrupt.is_raised() && !signals.await(kPollInterval));
  return 0;
}

}  // namespace weightsync::cli
