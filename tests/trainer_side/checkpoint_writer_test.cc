#include "trainer_side/checkpoint_writer.h"

#include "sync/checkpoint_folder.h"
#include "sync/socket.h"
#include "tests/chance.h"
#include "tests/failure.h"
#include "tests/trainer_side/ranks.h"

namespace weightsync::trainer_side {
namespace {

namespace fs = std::filesystem;

class Checkpoints : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(request.folder); }

  /// Three ranks each hold a third of five tensors.
  void save(const std::function<void(Crew&, const Captured&, SnapshotReader&)>& write) {
    on_ranks(3, [&](Group& /*trainer*/, Crew& crew) {
      Model model{.positions = {crew.rank()}};
      for (int i = 0; i < 5; ++i) {
        std::byte* mine = &values[300 * i + 100 * crew.rank()];
        model.tensors.push_back({{.info = {{cat("t", i)}, {300}, DType::kU8},
                                  .sharding = {.chunk = 100},
                                  .view = TensorView::contiguous(mine, DType::kU8, {100})}});
      }
      Capturers capturers(crew, crew);
      const Roll roll = call_roll(crew, {}, [&] { return model; }, {});
      SnapshotReader reader;
      write(crew,
            *Snapshots(crew, capturers)
                 .capture(roll, own_form(model, {}), Placement::kAnywhere)
                 .captured,
            reader);
    });
  }

  std::vector<std::byte> values = Chance(0).bytes(1500);
  SaveRequest request{.folder = fs::temp_directory_path() / random_key(), .version = {.step = 9}};
};

TEST_F(Checkpoints, ALargeModelIsSplitIntoFilesThatTheIndexLists) {
  request.shard_bytes = 600;
  save([&](Crew& crew, const Captured& captured, SnapshotReader& reader) {
    write_checkpoint(crew, captured, request, reader);
  });
  EXPECT_TRUE(fs::exists(request.folder / "step-9/model-00003-of-00003.safetensors"));
  const CheckpointFolder saved(request.folder / "step-9");
  std::vector<std::byte> found;
  for (const TensorView& view : saved.views) found.insert(found.end(), view.data, view.data + 300);
  EXPECT_EQ(found, values);
  EXPECT_TRUE(saved.record && saved.damage(digests_of(saved.tensors, saved.views)).empty());
}

TEST_F(Checkpoints, AFailureAtTheLastStepReachesAllRanksAndLeavesNothing) {
  request.sidecars.files = {{"model.safetensors", "in the way"}};
  save([&](Crew& crew, const Captured& captured, SnapshotReader& reader) {
    EXPECT_TRUE(
        fails_with("File exists", [&] { write_checkpoint(crew, captured, request, reader); }));
  });
  EXPECT_TRUE(fs::is_empty(request.folder));
}

}  // namespace
}  // namespace weightsync::trainer_side
