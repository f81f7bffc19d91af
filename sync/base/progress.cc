#include "sync/base/progress.h"

#include <unistd.h>

#include <condition_variable>
#include <iostream>

#include "sync/base/deadline.h"
#include "sync/base/log.h"

namespace weightsync {

Progress::Progress(const std::string& doing) {
  constexpr size_t kLongest = 64;  // a line that wraps cannot be drawn over
  if (isatty(STDERR_FILENO) == 0) return;
  drawing_ = std::jthread([this, text = printable(doing).substr(0, kLongest)](
                              const std::stop_token& stop) {
    const Clock::time_point start = Clock::now();
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    bool is_shown = false;
    for (;
         !stopped.wait_until(lock, stop, after(0.25).time(), [&] { return stop.stop_requested(); });
         is_shown = true) {
      const double done = done_;
      std::cerr << cat("\r\x1b[K", text, ": ",
                       static_cast<int>(done < 0 ? seconds_since(start) : 100 * done),
                       done < 0 ? " s" : "%");
    }
    if (is_shown) std::cerr << "\r\x1b[K";
  });
}

}  // namespace weightsync
