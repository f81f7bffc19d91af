// What is particular to the rdma transport. transport_test.cc has the suite that all transports
// share.
#include "sync/transport/rdma/rdma.h"

#include <gtest/gtest.h>

#include <fstream>

#include "sync/transport/framed.h"
#include "sync/transport/rdma/library.h"
#include "tests/support/chance.h"
#include "tests/support/failure.h"
#include "tests/sync/transport/one_slot.h"
#include "tests/sync/transport/remote_rank.h"

namespace weightsync {
namespace {

// Returns the reads of these chunks, as the receiver plans them.
std::vector<ReadPlan> reads_of(const std::vector<Chunk>& chunks) {
  std::vector<ReadPlan> reads(1);
  for (const Chunk& chunk : chunks) {
    for (int64_t done = reads.back().add(chunk); done < chunk.size;) {
      const int64_t added = reads.emplace_back().add(chunk.part(done, chunk.size - done));
      if (added == 0) throw Error("an empty read takes nothing");
      done += added;
    }
  }
  return reads;
}

TEST(RdmaReads, BringEveryByteOfAnyChunksAndKeepTheirAlignment) {
  constexpr int64_t kSnapshot = 24 << 20;
  const std::vector<std::byte> snapshot = pattern(1, kSnapshot);
  for (int seed = 0; seed < 150; ++seed) {
    Chance chance(seed);
    const auto any_size = [&](int64_t bits) {
      return 4 * chance.between(1, 1 << chance.between(0, bits));
    };
    std::vector<Chunk> chunks;
    std::vector<std::byte> expected;
    for (int64_t at = 0; chunks.size() < 40;) {
      at = chance.between(0, 3) > 0 ? at + any_size(9) - 4 : any_size(22);
      const Gaps gaps = chance.between(0, 1) == 0 ? Gaps() : Gaps{any_size(11), any_size(11)};
      const Chunk chunk{0, std::ssize(expected), any_size(17), at, gaps};
      if (!chunk.lies_within(kSnapshot)) continue;
      for (int64_t i = 0; i < chunk.size; ++i)
        expected.push_back(snapshot[at + gaps.distance(chunk.offset, i)]);
      at = chunks.emplace_back(chunk).end();
    }
    OneSlot sink(Device(), std::ssize(expected));
    for (const ReadPlan& read : reads_of(chunks)) {
      ASSERT_LE(read.ranges.size(), kMostReadRanges);
      const auto memory = Mapping::anonymous(kReadBytes);
      for (const auto& [from, to, size] : read.ranges) {
        ASSERT_TRUE(to + size <= kReadBytes && from + size <= kSnapshot) << seed;
        std::memcpy(memory->data() + to, &snapshot[from], size);
      }
      for (const Chunk& chunk : read.chunks) {
        ASSERT_TRUE(chunk.at % 4 == 0 && chunk.size % 4 == 0 && chunk.lies_within(kReadBytes));
        copy_to_sink(chunk, *memory, sink);
      }
    }
    EXPECT_TRUE(sink.count == std::ssize(expected) && sink.holds(expected)) << seed;
  }
}

TEST(RdmaReads, JoinSmallTensorsAndSkipOtherWorkersColumns) {
  std::vector<Chunk> small;
  small.reserve(10'000);
  for (uint64_t slot = 0; slot < 10'000; ++slot)
    small.push_back({slot, 0, 100, static_cast<int64_t>(slot) * 128});
  const std::vector<ReadPlan> joined = reads_of(small);
  ASSERT_EQ(joined.size(), 1);
  EXPECT_EQ(joined[0].ranges, std::vector<ReadRange>({{0, 0, 9'999 * 128 + 100}}));

  const std::vector<ReadPlan> columns = reads_of({{0, 0, 4096, 2048, {2048, 14336}}});
  EXPECT_EQ(columns.at(0).ranges, std::vector<ReadRange>({{2048, 0, 2048}, {18432, 2048, 2048}}));
}

TEST(RdmaDevices, AreTheActiveOnesOfTheFastestKindThatTheUserAdmits) {
  const Path sysfs = Path(testing::TempDir()) / random_key();
  const auto add = [&](const char* name, const char* state, const char* link) {
    std::filesystem::create_directories(sysfs / name / "ports/1");
    std::filesystem::create_directory(sysfs / name / link);
    std::ofstream(sysfs / name / "ports/1/state") << state << '\n';
  };
  const auto backend = [&](const char* allowed) {
    const RdmaDevices found = RdmaDevices::find(sysfs, allowed);
    return found.kind == RdmaDevices::kNone ? "none" : found.backend();
  };
  EXPECT_EQ(backend("all"), "none");
  add("mlx5_2", "1: DOWN", "device");
  add("rxe0", "4: ACTIVE", "parent");
  EXPECT_EQ(backend("all"), "UCX on rxe0 (RDMA in software)");
  add("mlx5_1", "4: ACTIVE", "device");
  add("mlx5_10", "4: ACTIVE", "device");
  EXPECT_EQ(backend("all"), "UCX on mlx5_1, mlx5_10");
  EXPECT_EQ(backend("eth0,mlx5_1:1,mlx5_2:1"), "UCX on mlx5_1");
  EXPECT_EQ(backend("^mlx5_1:1"), "UCX on mlx5_10");
  EXPECT_EQ(backend("eth0"), "none") << "UCX would open the process's memory to that network";
  EXPECT_EQ(backend("lo"), "UCX on lo (TCP or shared memory, not RDMA)");
  std::filesystem::remove_all(sysfs);
}

TEST(NixlWheel, OfTwoTheOneForTorchsCudaIsTaken) {
  const Path packages = Path(testing::TempDir()) / random_key();
  const auto install = [&](const Path& file) {
    std::filesystem::create_directories((packages / file).parent_path());
    std::ofstream(packages / file).flush();
    return packages / file;
  };
  EXPECT_EQ(nixl::file_in_wheel({packages}), Path());
  const Path for_13 = install(".nixl_cu13.mesonpy.libs/libnixl_capi.so");
  EXPECT_EQ(nixl::file_in_wheel({packages}), for_13);
  const Path for_12 = install(".nixl_cu12.mesonpy.libs/libnixl_capi.so");
  EXPECT_EQ(nixl::file_in_wheel({packages}), for_12);
  install("nvidia/cu13/lib/libcudart.so.13");
  EXPECT_EQ(nixl::file_in_wheel({packages}), for_13);
  std::filesystem::remove_all(packages);
}

TEST(RdmaPlan, TakesOnlyCardsAndNoEncryptedEngineUnlessItIsNamed) {
  const RdmaDevices card{RdmaDevices::kCard, {"mlx5_0"}};
  const RdmaDevices software{RdmaDevices::kSoftware, {"rxe0"}};
  const auto plan = [&](bool is_auto, const RdmaDevices& engine, bool has_certificate = false) {
    return rdma_transport()
        .plan({RdmaEndpointInfo{"a", card, is_auto}, nullptr},
              {RdmaEndpointInfo{"b", engine, false, has_certificate}})
        .at("backend");
  };
  EXPECT_EQ(plan(true, card), "UCX on mlx5_0");
  EXPECT_TRUE(fails_with("b has no RDMA card", [&] { plan(true, software); }));
  EXPECT_EQ(plan(false, software), "UCX on mlx5_0, rxe0 (RDMA in software)");
  EXPECT_TRUE(fails_with("cannot encrypt", [&] { plan(true, card, true); }));
  EXPECT_EQ(plan(false, card, true), "UCX on mlx5_0");
  EXPECT_TRUE(
      fails_with("same UCX_NET_DEVICES", [&] { plan(false, {RdmaDevices::kLoopback, {"lo"}}); }));
}

class RdmaLink : public testing::Test {
 protected:
  static constexpr int64_t kSize = 9 << 20;

  void connect() {
    const Endpoint end{"127.0.0.1", random_key()};
    receiver = transport.listen(end);
    sender = transport.dial(end, receiver->address(), after(60));
    receiver->accept(1, after(60));
    receiver->join(after(60));
  }

  // Returns whether the bytes have arrived.
  bool sends(const std::shared_ptr<Snapshot>& snapshot, uint64_t slot = 0) {
    const std::vector<std::byte> bytes = pattern(++sequence, kSize);
    std::ranges::copy(bytes, snapshot->memory->data());
    sender->start({sequence, snapshot, {{slot, 0, kSize, 0}}}, after(60));
    auto sending = std::async(std::launch::async, [&] { sender->finish(after(60)); });
    try {
      receiver->receive(sequence, sink, after(60));
    } catch (const Error&) {
      EXPECT_THROW(sending.get(), Error);
    }
    return sink.holds(bytes);
  }

  const Transport transport = rdma_transport();
  std::unique_ptr<TransportReceiver> receiver;
  std::unique_ptr<Sender> sender;
  OneSlot sink{Device(), kSize};
  uint64_t sequence = 0;
};

TEST_F(RdmaLink, RegistersASnapshotOnceAndRevokesItAfterAFailure) {
  const auto snapshot = make_snapshot(transport, Device(), kSize);
  connect();
  ASSERT_TRUE(sends(snapshot));
  const std::weak_ptr<void> registered = snapshot->registration->state;
  connect();  // another worker joins
  ASSERT_TRUE(sends(snapshot) && sends(snapshot));
  EXPECT_FALSE(registered.expired());

  EXPECT_FALSE(sends(snapshot, 7));
  EXPECT_TRUE(registered.expired());
  EXPECT_EQ(snapshot.use_count(), 1);
  connect();
  EXPECT_TRUE(sends(snapshot));
}

TEST_F(RdmaLink, ReadsFromNewSnapshotsAtTheAddressesOfOldOnes) {
  connect();
  for (int i = 0; i < 7; ++i) {
    EXPECT_TRUE(sends(make_snapshot(transport, Device(), kSize)));
    if (i == 5) receiver->release();
  }
}

}  // namespace
}  // namespace weightsync
