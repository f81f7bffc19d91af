#include "trainer_side/checkpoint/shard_writer.h"

#include <gtest/gtest.h>

#include "tests/support/chance.h"
#include "tests/trainer_side/ranks.h"

namespace weightsync::trainer_side {
namespace {

TEST(ShardWriter, TheBytesOfRanksThatCannotSeeTheDraftReachItThroughOtherRanks) {
  constexpr int kRanks = 9;
  constexpr int64_t kEach = 300'000;  // more than a socket holds
  for (uint64_t seed = 0; seed < 6; ++seed) {
    const Path draft = Path(testing::TempDir()) / random_key();
    Disk disk;
    disk.make_folder(draft);
    disk.write_new_file(draft / "common", "");
    Chance chance(seed);
    const int64_t seeing = seed == 0 ? 1 : chance.between(0, 1 << kRanks) | 1;
    const std::vector<std::byte> all = chance.bytes(kRanks * kEach);
    const auto part_of = [&](int rank) { return std::span(all).subspan(rank * kEach, kEach); };
    on_ranks(kRanks, [&](Group& /*trainer*/, SocketGroup& group) {
      const int rank = group.rank();
      ShardWriter writer(group, disk, (seeing >> rank & 1) != 0 ? draft : draft / "elsewhere");
      writer.write("common", ShardWriter::kCommon, part_of(rank), rank * kEach);
      writer.relay();
      writer.write(cat("own-", rank), ShardWriter::kOwn, part_of(rank), 0);
      writer.finish();
    });
    const auto holds = [&](const std::string& name, std::span<const std::byte> expected) {
      const auto found = File(draft / name, File::kRead).map();
      return std::ranges::equal(std::span(found->data(), found->size()), expected);
    };
    EXPECT_TRUE(holds("common", all)) << seed;
    for (int rank = 0; rank < kRanks; ++rank)
      EXPECT_TRUE(holds(cat("own-", rank), part_of(rank))) << seed;
    disk.remove_tree(draft);
  }
}

}  // namespace
}  // namespace weightsync::trainer_side
