#include "sync/base/log.h"

#include <spdlog/details/null_mutex.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <iomanip>
#include <optional>

#include "sync/base/environment.h"

namespace weightsync {

std::string printable(std::string_view text) {
  std::string shown;
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    shown += code < 0x20 || code == 0x7f
                 ? cat("\\x", std::hex, std::setw(2), std::setfill('0'), +code)
                 : std::string(1, c);
  }
  return shown;
}

namespace log {
namespace {

// In the order of Level.
constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn};

// This sink takes no lock, which a fork could leave held. It needs none, because short writes to a
// pipe are atomic.
class PipeSink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  std::atomic<int> pipe = -1;

 protected:
  void sink_it_(const spdlog::details::log_msg& message) override {
    const std::string_view text(message.payload.data(), message.payload.size());
    const std::string line = cat(std::ranges::find(kLevels, message.level) - kLevels.begin(),
                                 text.substr(0, PIPE_BUF - 2), '\n');
    [[maybe_unused]] const ssize_t written = ::write(pipe, line.data(), line.size());
  }
  void flush_() override {}
};

std::optional<spdlog::level::level_enum> level_in_environment() {
  std::string name = environment_variable("WEIGHTSYNC_LOG");
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  const spdlog::level::level_enum level = spdlog::level::from_str(name);
  return level != spdlog::level::off || name == "off" ? std::optional(level) : std::nullopt;
}

struct Log {
  Log() {
    logger.set_level(spdlog::level::debug);
    console->set_level(level_in_environment().value_or(spdlog::level::warn));
    diverted->set_level(spdlog::level::off);
  }
  spdlog::sink_ptr console = std::make_shared<spdlog::sinks::stderr_sink_mt>();
  std::shared_ptr<PipeSink> diverted = std::make_shared<PipeSink>();
  spdlog::logger logger{"weightsync", {console, diverted}};
};

// The log is never destroyed, because threads may log while the process exits.
Log& the_log() {
  static Log& log = *new Log;
  return log;
}

}  // namespace

void write(Level level, std::string_view message) {
  const std::string line = printable(message);
  the_log().logger.log(kLevels[level], spdlog::string_view_t(line));
}

void set_default_level(Level level) {
  the_log().console->set_level(level_in_environment().value_or(kLevels[level]));
}

void divert_to(int pipe) {
  the_log().diverted->pipe = pipe;
  the_log().diverted->set_level(spdlog::level::debug);
  the_log().console->set_level(spdlog::level::off);
}

}  // namespace log
}  // namespace weightsync
