// Runs another program from a test.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <optional>
#include <vector>

#include "sync/base/deadline.h"
#include "sync/base/fd.h"

namespace weightsync {

/// A child process, with pipes to its stdin and from its stdout. The destructor kills it.
class Process {
 public:
  explicit Process(std::vector<std::string> arguments) {
    std::array<int, 4> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0 || pipe2(&ends[2], O_CLOEXEC) != 0)
      throw system_failure("cannot make a pipe");
    const std::array theirs{Fd(ends[0]), Fd(ends[3])};
    input_ = Fd(ends[1]);
    output_ = Fd(ends[2]);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (const int fd : {0, 1}) posix_spawn_file_actions_adddup2(&actions, theirs[fd].get(), fd);
    std::vector<char*> list(arguments.size() + 1);
    std::ranges::transform(arguments, list.begin(), [](std::string& text) { return text.data(); });
    errno = posix_spawn(&pid_, list[0], &actions, nullptr, list.data(), environ);
    if (errno != 0) throw system_failure("cannot start ", arguments[0]);
    posix_spawn_file_actions_destroy(&actions);
  }
  ~Process() {
    if (pid_ != 0) kill(pid_, SIGKILL);
    if (pid_ != 0) waitpid(pid_, nullptr, 0);
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  void write_line(const std::string& line) {
    if (write(input_.get(), (line + "\n").data(), line.size() + 1) < 0)
      throw system_failure("cannot write");
  }

  /// Returns nothing at the end of the child's output.
  std::optional<std::string> read_line() {
    std::string line;
    for (char c = 0;; line += c) {
      pollfd entry{output_.get(), POLLIN, 0};
      if (poll(&entry, 1, 120'000) == 0) throw Error("a program has gone silent");
      if (read(output_.get(), &c, 1) != 1) return std::nullopt;
      if (c == '\n') return line;
    }
  }

  /// Closes the child's stdin, and returns its exit status and the rest of its output.
  std::pair<int, std::string> finish() {
    input_ = {};
    std::string rest;
    while (const std::optional<std::string> line = read_line()) rest += *line + "\n";
    int status = 0;
    waitpid(std::exchange(pid_, 0), &status, 0);
    return {status, rest};
  }

 private:
  pid_t pid_ = 0;
  Fd input_;
  Fd output_;
};

}  // namespace weightsync
