// Lets an engine detect that a snapshot that it has mapped now holds another version. The
// generation is the modification time of the snapshot's file. So it needs no message, and it is
// correct even if the writer dies in the middle of a capture.
#pragma once

#include <sys/stat.h>

#include <array>
#include <chrono>

#include "sync/base/error.h"
#include "sync/base/fd.h"

namespace weightsync {

inline std::chrono::nanoseconds generation_of(const Fd& snapshot) {
  struct stat found{};
  if (fstat(snapshot.get(), &found) != 0) throw system_failure("cannot read a snapshot's time");
  return std::chrono::seconds(found.st_mtim.tv_sec) +
         std::chrono::nanoseconds(found.st_mtim.tv_nsec);
}

/// A writer calls this before it changes a snapshot.
inline void begin_generation(const Fd& snapshot) {
  const auto last = std::chrono::floor<std::chrono::seconds>(generation_of(snapshot));
  const std::array<timespec, 2> times{{{0, UTIME_OMIT}, {last.count() + 1, 0}}};
  if (futimens(snapshot.get(), times.data()) != 0)
    throw system_failure("cannot set a snapshot's time");
}

}  // namespace weightsync
