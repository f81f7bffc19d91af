// A progress line for slow commands and downloads.
#pragma once

#include <atomic>
#include <string>
#include <thread>

namespace weightsync {

/// While this object lives, a background thread draws a progress line on stderr. It draws only if
/// stderr is a terminal and the work takes a while, and it erases the line at the end.
class Progress {
 public:
  explicit Progress(const std::string& doing);

  /// Sets the fraction done, from 0 to 1. Until the first call, the line shows elapsed seconds.
  void set(double done) { done_ = done; }

 private:
  std::atomic<double> done_ = -1;
  std::jthread drawing_;
};

}  // namespace weightsync
