#pragma once

#include <atomic>
#include <string>
#include <thread>

namespace weightsync::cli {

/// For as long as it lives, a line on stderr says what is being done, if that is a terminal and the
/// work is not over at once. It leaves nothing behind.
class Progress {
 public:
  explicit Progress(const std::string& doing);

  /// From 0 to 1. Until it is set, the line counts seconds.
  void set(double done) { done_ = done; }

 private:
  std::atomic<double> done_ = -1;
  std::jthread drawing_;
};

}  // namespace weightsync::cli
