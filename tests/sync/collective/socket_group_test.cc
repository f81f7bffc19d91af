#include <gtest/gtest.h>
#include <sched.h>

#include <latch>

#include "kernels/cpu/parallel.h"
#include "tests/support/chance.h"
#include "tests/support/failure.h"
#include "tests/trainer_side/ranks.h"

namespace weightsync {
namespace {

using trainer_side::on_ranks;

TEST(SocketGroup, EveryCollectiveGivesAllRanksTheSameRightResult) {
  for (const int size : {1, 2, 3, 4, 5, 6, 7, 8, 13, 33}) {
    on_ranks(size, [&](Group& trainer, SocketGroup& group) {
      const int rank = group.rank();
      const auto bytes_of = [&](int other) { return Chance(other).bytes(size * 9001); };
      std::vector<std::byte> expected;
      std::string in_order;
      for (int other = 0; other < size; ++other) {
        std::ranges::copy(bytes_of(other), std::back_inserter(expected));
        in_order += cat(other, ",");
      }
      std::vector<std::byte> all(expected.size());
      group.all_gather(bytes_of(rank), all);
      EXPECT_TRUE(all == expected);

      std::vector<int64_t> values{rank, -1};
      group.sum(values);
      EXPECT_EQ(values, (std::vector<int64_t>{size * (size - 1) / 2, -size}));
      values = {rank, -rank};
      group.max(values);
      EXPECT_EQ(values, (std::vector<int64_t>{size - 1, 0}));
      for (Group* each : {&trainer, static_cast<Group*>(&group)}) {
        std::vector<int32_t> peaks(100'000, 1);
        peaks[99'999 - rank] = 7;
        each->max(peaks);
        EXPECT_EQ(std::count(peaks.end() - size, peaks.end(), 7), size);
        EXPECT_EQ(std::ranges::count(peaks, 1), 100'000 - size);
      }
      EXPECT_EQ(group.bitwise_or(uint64_t{1} << rank), (uint64_t{1} << size) - 1);

      std::string joined = cat(rank, ",");
      group.all_reduce(joined,
                       [](std::string& lower, const std::string& higher) { lower += higher; });
      EXPECT_EQ(joined, in_order);

      EXPECT_EQ(group.broadcast_result([&] { return rank >= size / 2 ? Json(rank) : Json(); }),
                size / 2);
      EXPECT_TRUE(fails_with(cat("from rank ", size / 2, "."), [&] {
        group.broadcast_result([&]() -> Json {
          if (rank >= size / 2) throw Error(cat("from rank ", rank, "."));
          return rank;
        });
      }));
    });
  }
}

TEST(SocketGroup, AllRanksNameTheRankThatHasDied) {
  constexpr int kRanks = 9;
  for (int dead = 0; dead < kRanks; ++dead) {
    std::latch ended(kRanks);
    on_ranks(kRanks, [&](Group& /*trainer*/, SocketGroup& group) {
      if (group.rank() == dead) {
        group.abort();
      } else {
        EXPECT_TRUE(fails_with(cat("lost touch with rank ", dead, ":"), [&] { group.barrier(); }));
        EXPECT_TRUE(group.broken());
      }
      ended.arrive_and_wait();
    });
  }
}

TEST(SocketGroup, AllRanksNameALeafThatIsSilent) {
  constexpr int kRanks = 7;
  std::latch ended(kRanks);
  const Deadline deadline = after(0.5);
  on_ranks(kRanks, [&](Group& /*trainer*/, SocketGroup& group) {
    group.set_deadline(deadline);
    if (group.rank() != kRanks - 1) {
      EXPECT_TRUE(fails_with("lost touch with rank 6: timed out", [&] { group.barrier(); }));
    }
    ended.arrive_and_wait();
  });
}

TEST(SocketGroup, RanksDivideOnlyTheCoresThatTheyShare) {
  const int cores = cpu::thread_share();
  on_ranks(2, [&](Group& /*trainer*/, SocketGroup& group) {
    EXPECT_EQ(group.thread_share(), (cores + 1) / 2);
  });
  // A group on which every other rank is on another host.
  class OnManyHosts final : public Group {
   public:
    OnManyHosts() : Group(0, 256) {}
    void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
      for (int rank = 0; rank < size(); ++rank) {
        std::ranges::copy(mine, &all[rank * mine.size()]);
        all[rank * mine.size()] ^= static_cast<std::byte>(rank);
      }
    }
    void sum(std::span<int64_t> /*values*/) override {}
  };
  EXPECT_EQ(OnManyHosts().thread_share(), cores);
}

}  // namespace
}  // namespace weightsync
