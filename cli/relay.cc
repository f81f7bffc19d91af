#include <csignal>
#include <iostream>

#include "cli/forwarder.h"
#include "cli/source.h"
#include "server_side/receiver.h"
#include "sync/run_folder.h"

namespace weightsync::cli {
namespace {

constexpr double kLookEvery = 0.5;  // seconds
constexpr double kRetryAfter = 10;

// Serves the newest checkpoint of a run's folder, unless a trainer holds the relay.
class Follower {
 public:
  Follower(Path folder, Control relay, double timeout)
      : folder_(std::move(folder)), relay_(std::move(relay)), timeout_(timeout) {}

  void look() {
    if (Clock::now() < rests_until_) return;
    std::string id;
    try {
      listed_ = list_checkpoints(folder_, listed_);
      const auto newest = std::find_if(listed_.rbegin(), listed_.rend(), [&](const Listed& each) {
        return each.record && each.record->exported == "model" &&
               !damaged_.contains(each.record->version_id);
      });
      if (newest == listed_.rend() || newest->record->version_id == done_) return;
      id = newest->record->version_id;
      if (!is_outdated(id)) {
        const Source source = source_in(newest->path);
        if (!is_outdated(id)) {
          push_to(source, relay_("slots", nullptr, after(timeout_)), {},
                  {.receivers = {relay_}, .snapshot = false, .timeout = timeout_});
        }
      }
      done_ = id;
    } catch (const std::exception& error) {
      log::warning("cannot follow ", folder_.string(), ": ", error.what());
      const bool is_damaged = !id.empty() && restated(error).kind() == Error::kCheckpoint;
      if (is_damaged) damaged_.insert(id);
      rests_until_ = after(is_damaged ? 0 : kRetryAfter);
    }
  }

 private:
  // What a trainer has sent may be newer, also after it has gone.
  bool is_outdated(const std::string& id) const {
    const Json status = relay_("", nullptr, after(timeout_));
    if (status.at("trainer_connected") == true) return true;
    const Json& sent = status.at("newest");
    const std::string prefix =
        sent.is_null() ? "" : sent.at("incarnation").get<std::string>() + "-";
    return !sent.is_null() && id.starts_with(prefix) &&
           std::stoull(id.substr(prefix.size())) <= sent.at("sequence").get<uint64_t>();
  }

  Path folder_;
  Control relay_;
  double timeout_;
  std::vector<Listed> listed_;
  std::string done_;
  std::set<std::string> damaged_;
  Deadline rests_until_;
};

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
  const server_side::Exposure fails_before_the_wait(arguments.receiver);
  if (std::filesystem::exists(arguments.follow) && !std::filesystem::is_directory(arguments.follow))
    throw Error(cat("--follow needs a run's folder of checkpoints, unlike ", arguments.follow));
  const Signals signals;
  Interrupt ending([&] { return signals.await(0); });
  const Interrupt::Scope scope(&ending);

  Forwarder forwarder(arguments, access);
  ReceiverOptions options = arguments.receiver;
  options.swap_timeout = access.timeout;  // it has no pins, and its engines have their own limits
  const server_side::Receiver receiver([&] { return forwarder.declared(); }, options);
  std::cout << "Relaying at " << receiver.url() << '\n' << std::flush;
  Follower follower(arguments.follow, receiver.control(), access.timeout);
  do {
    if (!arguments.follow.empty()) follower.look();
  } while (!ending.is_raised() && !signals.await(kLookEvery));
  return 0;
}

}  // namespace weightsync::cli
