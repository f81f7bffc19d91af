// A stand-in for the trainer's process group, among forked processes. The publisher uses it only to
// set up its own sockets.
#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <numeric>

#include "sync/collective/group.h"

namespace weightsync {

/// Makes a T in memory that children forked later will share. It is never freed.
template <typename T>
T& shared_with_children() {
  void* memory =
      mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw system_failure("cannot map shared memory");
  return *new (memory) T;
}

class ForkedGroup final : public Group {
 public:
  /// What the ranks share. Call `open` before they are forked.
  struct Meeting {
    void open(int ranks) {
      pthread_barrierattr_t shared;
      pthread_barrierattr_init(&shared);
      pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
      pthread_barrier_init(&barrier, &shared, ranks);
    }

    pthread_barrier_t barrier{};
    std::array<std::byte, 1 << 20> bytes{};
  };

  ForkedGroup(int rank, int size, Meeting& meeting) : Group(rank, size), meeting_(meeting) {}

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    if (all.size() > meeting_.bytes.size()) throw GroupError("the stand-in gathers too little");
    std::ranges::copy(mine, &meeting_.bytes[rank() * mine.size()]);
    pthread_barrier_wait(&meeting_.barrier);
    std::copy_n(meeting_.bytes.begin(), all.size(), all.begin());
    pthread_barrier_wait(&meeting_.barrier);
  }
  void sum(std::span<int64_t> values) override {
    for (int64_t& value : values) {
      const std::vector<int64_t> all = gather(value);
      value = std::reduce(all.begin(), all.end());
    }
  }

 private:
  Meeting& meeting_;
};

}  // namespace weightsync
