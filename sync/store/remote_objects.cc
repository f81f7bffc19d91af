// Objects at a URL. A Python program of ours calls fsspec for them (weightsync/_remote/objects.py).
// It is a process of its own, so that it takes neither the GIL nor random numbers from a trainer or
// an engine, and so that a call which hangs can be ended.
//
// The program's standard input is a socket. It gets the settings on that, and then one more socket
// for each call that runs beside others. A message is a length and JSON, followed by an object's
// bytes.
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <mutex>
#include <regex>

#include "sync/base/interrupt.h"
#include "sync/base/json.h"
#include "sync/net/socket.h"
#include "sync/store/objects.h"

namespace weightsync {
namespace {

constexpr double kSlowestRequest = 250e3;  // bytes a second
constexpr int64_t kMostBytesInFlight = 64 << 20;
constexpr double kSecondsToStart = 30;
constexpr double kFirstRetryPause = 0.05;
constexpr double kLongestRetryPause = 4;
constexpr uint64_t kLargestAnswer = 1 << 30;

// As without_secrets in weightsync/_remote/locations.py.
std::string without_password(const std::string& text) {
  static const std::regex secrets(R"(://(?:[^/@\s:]*:\S*@|[^/@\s]*@)?([^\s?]*)(?:\?\S*)?)");
  return std::regex_replace(text.substr(0, 4096), secrets, "://$1");
}

// Returns our end, which never blocks, and the program's.
std::pair<Socket, Fd> socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) != 0)
    throw system_failure("cannot make a socket");
  return {Socket(Fd(ends[0])), Fd(ends[1])};
}

void send_message(Socket& socket, const Json& message, Deadline deadline) {
  const std::string text = dump_json(message);
  const uint64_t size = text.size();
  socket.send(std::as_bytes(std::span(&size, 1)), std::as_bytes(std::span(text)), deadline);
}

// The program has answered with a failure that may pass.
class PassingFailure : public Error {
 public:
  using Error::Error;
};

class RefusedCredentials : public PermanentStoreError {
 public:
  using PermanentStoreError::PermanentStoreError;
};

Json receive_answer(Socket& socket, Deadline deadline) {
  std::string text(std::min(socket.receive_value<uint64_t>(deadline), kLargestAnswer), '\0');
  socket.receive(std::as_writable_bytes(std::span(text)), deadline);
  Json answer = parse_json(text, "the answer of the program that calls fsspec");
  if (!answer.contains("failure")) return answer;
  const std::string cause = without_password(answer["failure"]);
  if (answer.at("is_refused") == true) throw RefusedCredentials(cause);
  if (answer.at("is_permanent") == true) throw PermanentStoreError(cause);
  throw PassingFailure(cause);
}

// The running program. It is killed with this object, and ends by itself if this process dies.
class StoreProgram {
 public:
  explicit StoreProgram(const StoreAccess& access) {
    auto [ours, theirs] = socket_pair();
    control_.emplace(std::move(ours));
    std::vector<char*> arguments;
    std::vector<std::string> words = access.program;
    arguments.reserve(words.size() + 1);
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    posix_spawn_file_actions_t actions{};
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    // In a process group of its own, it is not hit by the Ctrl-C that is meant for its parent.
    posix_spawnattr_t attributes{};
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    errno = posix_spawnp(&id_, arguments[0], &actions, &attributes, arguments.data(), environ);
    const int code = errno;
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    if (code == 0) return;
    throw PermanentStoreError(cat("a URL needs weightsync's Python package, and ", words[0],
                                  " cannot be run: ", std::generic_category().message(code)));
  }
  ~StoreProgram() {
    end();
    while (waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }
  StoreProgram(const StoreProgram&) = delete;
  StoreProgram& operator=(const StoreProgram&) = delete;

  void set_up(const StoreAccess& access) {
    Json settings =
        access.settings.empty() ? Json::object() : parse_json(access.settings, "the settings");
    settings["url"] = access.location;
    const Deadline deadline = after(access.timeout + kSecondsToStart);
    send_message(*control_, settings, deadline);
    receive_answer(*control_, deadline);
  }
  void end() const { kill(id_, SIGKILL); }

  /// `borrow` and `give_back` are thread-safe.
  Socket borrow(Deadline deadline) {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) {
      auto [ours, theirs] = socket_pair();
      control_->send_descriptor(theirs, deadline);
      return std::move(ours);
    }
    Socket socket = std::move(idle_.back());
    idle_.pop_back();
    return socket;
  }
  void give_back(Socket socket) {
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(socket));
    has_worked_ = true;
  }
  /// The program has read its credentials once, and they may have been replaced since.
  bool may_have_old_credentials() const {
    return has_worked_ || seconds_since(started_) > kSecondsToStart;
  }

 private:
  const Clock::time_point started_ = Clock::now();
  std::atomic<bool> has_worked_ = false;
  pid_t id_ = 0;
  std::optional<Socket> control_;
  std::mutex mutex_;
  std::vector<Socket> idle_;
};

class RemoteObjects final : public ObjectStorage {
 public:
  explicit RemoteObjects(const StoreAccess& access)
      : ObjectStorage(without_password(access.location.substr(
            0,
            std::max(access.location.find_last_not_of('/'), access.location.find("://") + 2) + 1))),
        access_(access) {}

  void require_bucket() override {
    try {
      ask({{"call", "require_bucket"}});
    } catch (const PermanentStoreError& error) {
      throw PermanentStoreError(cat("cannot use ", shown(), ": ", error.what()));
    }
  }

 protected:
  std::vector<std::string> list_names(const std::string& folder) override {
    return ask({{"call", "list"}, {"name", folder}}).at("names");
  }

  void read_object(const std::string& name, int64_t offset, int64_t most,
                   const Place& place) override {
    call([&](Socket& socket) {
      const Deadline deadline = deadline_for(most);
      send_message(socket, {{"call", "read"}, {"name", name}, {"offset", offset}, {"most", most}},
                   deadline);
      const int64_t size = receive_answer(socket, deadline).at("size");
      if (size < 0 || size > most)
        throw PermanentStoreError("the store has sent more than was asked for");
      socket.receive(place(size), deadline);
    });
  }

  void write_object(const std::string& name, int64_t size, const Fill& fill) override {
    const Fill without_retry = [&](int64_t offset, std::span<std::byte> into) {
      try {
        fill(offset, into);
      } catch (const std::exception& error) {
        throw PermanentStoreError(error.what());
      }
    };
    call([&](Socket& socket) {
      send_message(socket, {{"call", "write"}, {"name", name}, {"size", size}}, deadline_for(0));
      for_each_window(size, without_retry, [&](std::span<const std::byte> bytes) {
        socket.send(bytes, {}, deadline_for(size));
      });
      receive_answer(socket, deadline_for(size));
    });
  }

  void remove_tree(const std::string& name) override { ask({{"call", "remove"}, {"name", name}}); }

 private:
  Deadline deadline_for(int64_t bytes) const {
    return after(access_.timeout +
                 static_cast<double>(std::min(bytes, kMostBytesInFlight)) / kSlowestRequest);
  }

  Json ask(const Json& request) {
    Json answer;
    call([&](Socket& socket) {
      send_message(socket, request, deadline_for(0));
      answer = receive_answer(socket, deadline_for(0));
    });
    return answer;
  }

  std::shared_ptr<StoreProgram> running_program() {
    std::unique_lock lock(mutex_, std::defer_lock);
    while (!lock.try_lock_until(std::min(next_check(), after(1).time()))) check_interrupt();
    if (program_) return program_;
    const auto started = std::make_shared<StoreProgram>(access_);
    started->set_up(access_);
    return program_ = started;
  }

  void forget(const std::shared_ptr<StoreProgram>& program) {
    const std::lock_guard lock(mutex_);
    if (program_ == program) program_.reset();
  }

  // A program that has died or hangs is replaced, and its other calls are then tried again too.
  void call_once(const std::function<void(Socket&)>& talk, bool may_restart) {
    const std::shared_ptr<StoreProgram> program = running_program();
    try {
      Socket socket = program->borrow(deadline_for(0));
      talk(socket);
      program->give_back(std::move(socket));
    } catch (const RefusedCredentials&) {
      if (!may_restart || !program->may_have_old_credentials()) throw;
      forget(program);
      call_once(talk, false);
    } catch (const PermanentStoreError&) {
      throw;
    } catch (const PassingFailure&) {
      throw;
    } catch (const Error&) {
      check_interrupt();
      program->end();
      forget(program);
      throw;
    }
  }

  // Tries a second time even if the first try has failed only after the timeout, as a long upload
  // may.
  void call(const std::function<void(Socket&)>& talk) {
    const Deadline deadline = after(access_.timeout);
    for (double pause = kFirstRetryPause;; pause = std::min(2 * pause, kLongestRetryPause)) {
      try {
        return call_once(talk, true);
      } catch (const PermanentStoreError&) {
        throw;
      } catch (const Error&) {
        check_interrupt();
        if (pause > kFirstRetryPause && after(pause) >= deadline) throw;
      }
      for (const Deadline until = after(pause); Clock::now() < until; check_interrupt())
        std::this_thread::sleep_until(next_check(until));
    }
  }

  const StoreAccess access_;
  std::timed_mutex mutex_;
  std::shared_ptr<StoreProgram> program_;  // null until the first call, and after it has failed
};

}  // namespace

std::shared_ptr<ObjectStorage> remote_objects(const StoreAccess& access) {
  return std::make_shared<RemoteObjects>(access);
}

}  // namespace weightsync
