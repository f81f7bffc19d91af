#include "server_side/staging/shared_check.h"

#include <gtest/gtest.h>

#include "sync/transport/check_table.h"
#include "tests/support/chance.h"

namespace weightsync::server_side {
namespace {

// A snapshot of random tensors, and the engines' mappings of it.
class SharedCheck : public testing::Test {
 protected:
  SharedCheck() {
    Chance chance(0);
    for (int i = 0; i < 40; ++i)
      slots.push_back({{std::to_string(i)},
                       {chance.between(0, 1 << chance.between(1, 20))},
                       chance.castable()});
    offsets = WeightBuffer::offsets_of(slots);
    file = create_memory_file(offsets.back());
    snapshot = Mapping::shared(file);
    std::ranges::copy(chance.bytes(offsets.back()), snapshot->data());
    offsets.pop_back();
    table = create_memory_file(check_table_bytes(snapshot->size()));
  }

  WeightBuffer mapped() const { return {Mapping::copy_on_write(file), offsets}; }
  std::vector<DigestSum> sums_in(const WeightBuffer& buffer) const {
    return sum_tensors(buffer.views(slots));
  }
  /// Changes the first word of the largest tensor.
  void damage(std::byte* memory) const {
    memory[offsets[std::ranges::max_element(slots, {}, &TensorInfo::bytes) - slots.begin()]] ^=
        std::byte{1};
  }

  Manifest slots;
  std::vector<int64_t> offsets;
  Fd file;
  std::shared_ptr<Mapping> snapshot;
  Fd table;
};

TEST_F(SharedCheck, ASecondEngineTakesTheSumsOfTheFirst) {
  const std::vector<DigestSum> expected = sums_in(mapped());
  EXPECT_EQ(sum_snapshot(slots, mapped(), table), expected);
  damage(snapshot->data());  // shows whether the pages are read again
  EXPECT_EQ(sum_snapshot(slots, mapped(), table), expected);
  EXPECT_NE(sum_snapshot(slots, mapped(), Fd()), expected);
}

TEST_F(SharedCheck, EnginesThatCheckAtOnceAllSeeADamagedSnapshot) {
  damage(snapshot->data());
  const std::vector<DigestSum> expected = sums_in(mapped());
  std::vector<std::jthread> engines(8);
  for (std::jthread& engine : engines)
    engine = std::jthread([&] { EXPECT_EQ(sum_snapshot(slots, mapped(), table), expected); });
}

TEST_F(SharedCheck, AnEngineThatHasWrittenToItsPagesNeitherGivesNorTakesSums) {
  const WeightBuffer written = mapped();
  damage(written.memory->data());
  ASSERT_NE(sums_in(written), sums_in(mapped()));
  EXPECT_EQ(sum_snapshot(slots, written, table), sums_in(written));
  EXPECT_EQ(sum_snapshot(slots, mapped(), table), sums_in(mapped()));
  EXPECT_EQ(sum_snapshot(slots, written, table), sums_in(written));
}

TEST_F(SharedCheck, TheTasksOfAnEngineThatHasDiedAreDoneAgain) {
  const std::shared_ptr<Mapping> memory = Mapping::shared(table);
  reinterpret_cast<CheckTableHeader*>(memory->data())->next_task = 3;
  EXPECT_EQ(sum_snapshot(slots, mapped(), table), sums_in(mapped()));
}

TEST_F(SharedCheck, EnginesMayListOtherTensorsOrListThemInAnotherOrder) {
  sum_snapshot(slots, mapped(), table);
  std::ranges::reverse(slots);
  std::ranges::reverse(offsets);
  EXPECT_EQ(sum_snapshot(slots, mapped(), table), sums_in(mapped()));
  slots.resize(20);
  offsets.resize(20);
  EXPECT_EQ(sum_snapshot(slots, mapped(), table), sums_in(mapped()));
}

}  // namespace
}  // namespace weightsync::server_side
