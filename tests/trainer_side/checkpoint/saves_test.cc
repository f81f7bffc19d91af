// Tests saving checkpoints on a disk that fails, is slow or loses power.
#include <set>

#include "sync/checkpoint/integrity.h"
#include "sync/checkpoint/reader.h"
#include "sync/net/socket.h"
#include "tests/support/chance.h"
#include "tests/support/failure.h"
#include "tests/support/stand_in/disk.h"
#include "tests/trainer_side/ranks.h"
#include "trainer_side/publisher.h"

namespace weightsync::trainer_side {
namespace {

namespace fs = std::filesystem;

// Two ranks each hold a half of three tensors, and have state of their own and a frozen base.
struct Trainer {
  Path folder;
  std::shared_ptr<Disk> disk;
  std::string name;  // of every checkpoint, or else each has its step's
  double timeout = 60;

  static std::vector<std::byte> values_at(int64_t step) { return Chance(step).bytes(600); }

  /// Returns the failure, which must be the same on both ranks.
  std::string save(int64_t step) const {
    std::vector<std::byte> values = values_at(step);
    std::vector<std::byte> base = values_at(0);
    PublisherOptions options{.checkpoints = {folder, {.retention = {.last = 1}}, 400, disk},
                             .timeout = timeout};
    options.checkpoints.policy.overwrite = !name.empty();
    if (const std::vector<FolderEntry> all = list_checkpoints(folder); !all.empty())
      options.checkpoints.policy.resumed = [run = all[0].metadata->run] { return Resumed{run}; };
    options.checkpoints.sidecars = [](const VersionSchema& /*schema*/) {
      return Sidecars{{{"more/config.json", "{}"}}};
    };
    std::array<std::string, 2> failures;
    on_ranks(2, [&](Group& trainer, SocketGroup& /*socket_group*/) {
      const int rank = trainer.rank();
      const ModelSource describe = [&] {
        Model model{.positions = {rank}};
        for (int i = 0; i < 3; ++i) {
          std::byte* mine = &values[200 * i + 100 * rank];
          model.tensors.push_back({{.info = {{cat("t", i)}, {200}, DType::kU8},
                                    .sharding = {.chunk = 100},
                                    .view = TensorView::contiguous(mine, DType::kU8, {100})}});
        }
        return model;
      };
      const auto state = [&] {
        ResumeFile frozen{cat("base-", rank, ".safetensors"),
                          "",
                          {{{"w"}, {300}, DType::kU8}},
                          {TensorView::contiguous(&base[300 * rank], DType::kU8, {300})}};
        frozen.hardlink = checksum_for(frozen.tensors, digests_of(frozen.tensors, frozen.views));
        return ResumeFiles{{{cat("rank-", rank, ".json"), cat(step)}, frozen},
                           std::make_shared<HardlinkIndex>(std::vector{folder})};
      };
      Publisher publisher({&trainer, [](Group* /*borrowed*/) {}}, describe, options);
      publisher.save(describe, step,
                     {.label = [&] { return CheckpointLabel{name}; }, .state = state});
      if (const auto failure = failure_of([&] { publisher.close(true); }))
        failures[rank] = failure->what();
    });
    EXPECT_EQ(failures[0], failures[1]);
    return failures[0];
  }

  /// Expects every checkpoint that a reader sees to be whole.
  int64_t newest_step() const {
    int64_t newest = 0;
    for (const FolderEntry& each : list_checkpoints(folder)) {
      EXPECT_EQ(each.fault, "");
      if (!each.metadata) continue;
      EXPECT_TRUE(damage_in(each.path, *each.metadata).empty()) << each.path;
      std::vector<std::byte> found;
      const CheckpointFolder saved(each.path);
      for (const TensorView& view : saved.views)
        found.insert(found.end(), view.data, view.data + 200);
      newest = each.metadata->step;
      EXPECT_EQ(found, values_at(newest));
      EXPECT_EQ(read_text(each.path / "resume/rank-1.json", 9), cat(newest));
    }
    return newest;
  }

  void expect_the_next_save_to_work() const {
    EXPECT_EQ(save(3), "");
    EXPECT_EQ(newest_step(), 3);
    EXPECT_EQ(list_checkpoints(folder).size(), 1);
    EXPECT_EQ(CheckpointMetadata::read(folder / kLatest).step, 3);
    for (const Path& entry : entries_of(folder))
      EXPECT_FALSE(entry.filename().string().starts_with('.')) << entry;
    EXPECT_EQ(read_text(folder / (name.empty() ? "step-1" : name) / "more/notes", 9), "mine");
  }
};

// A named save replaces the previous checkpoint, and an unnamed save prunes it.
class Saves : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { fs::create_directory(root); }
  void TearDown() override { fs::remove_all(root); }

  /// A folder with step 1, in which the user has put a file.
  Trainer start(const std::shared_ptr<StandInDisk>& disk) {
    Trainer trainer{root / random_key(), disk, GetParam()};
    EXPECT_EQ(trainer.save(1), "");
    const Path more = fs::canonical(trainer.folder / kLatest) / "more";
    disk->write_new_file(more / "notes", "mine");
    disk->sync_folder(more);
    disk->calls = 0;
    return trainer;
  }

  Path root = fs::temp_directory_path() / random_key();
};
INSTANTIATE_TEST_SUITE_P(Named, Saves, testing::Values("", "last"));

TEST_P(Saves, AreSplitIntoFilesThatTheIndexListsAndShareTheirBase) {
  const Trainer trainer = start(std::make_shared<StandInDisk>());
  EXPECT_TRUE(fs::exists(trainer.folder / "latest/model-00002-of-00002.safetensors"));
  const Path base = trainer.folder / "latest/resume/base-1.safetensors";
  fs::create_hard_link(base, root / "first");
  trainer.expect_the_next_save_to_work();
  EXPECT_TRUE(fs::equivalent(base, root / "first"));
}

TEST_P(Saves, SurviveTheFailureOfAnyCall) {
  for (const bool stays_full : {false, true}) {
    int failing = 0;
    int unfailed = 0;
    for (;; ++failing) {
      SCOPED_TRACE(cat("call ", failing));
      const auto disk = std::make_shared<StandInDisk>();
      const Trainer trainer = start(disk);
      disk->before = [&](int call) {
        errno = stays_full ? ENOSPC : EIO;
        if (call == failing || (stays_full && call > failing)) throw system_failure("the disk");
      };
      const std::string failure = trainer.save(2);
      if (disk->calls <= failing) break;
      // A failure to delete old files fails no save.
      if (failure.empty()) {
        EXPECT_EQ(CheckpointMetadata::read(trainer.folder / kLatest).step, 2);
        ++unfailed;
      } else {
        EXPECT_NE(failure.find(stays_full ? "No space left" : "Input/output"), std::string::npos);
      }
      EXPECT_GE(trainer.newest_step(), failure.empty() ? 2 : 1);
      disk->before = [](int /*call*/) {};
      trainer.expect_the_next_save_to_work();
    }
    EXPECT_GT(failing, 60);
    EXPECT_TRUE(stays_full || unfailed > 10) << unfailed;
  }
}

TEST_P(Saves, SurviveAPowerCutAtAnyCall) {
  const auto disk = std::make_shared<StandInDisk>();
  const Trainer trainer = start(disk);
  std::vector<Path> remains;
  const auto cut = [&](int /*call*/) {
    for (const bool keeps_entries : {false, true})
      disk->copy_what_survives(trainer.folder, remains.emplace_back(root / random_key()),
                               keeps_entries);
  };
  disk->before = cut;
  ASSERT_EQ(trainer.save(2), "");
  cut(0);
  std::multiset<int64_t> steps;
  for (size_t i = 0; i < remains.size(); ++i) {
    SCOPED_TRACE(cat("cut ", i));
    const Trainer restarted{remains[i], std::make_shared<StandInDisk>(), GetParam()};
    const int64_t step = *steps.insert(restarted.newest_step());
    EXPECT_GE(step, i + 2 < remains.size() ? 1 : 2);  // a save that has ended is durable
    restarted.expect_the_next_save_to_work();
  }
  EXPECT_GT(steps.count(1), 60);
  EXPECT_GT(steps.count(2), 20);
}

TEST_P(Saves, OutlastTheTimeoutOnASlowDisk) {
  const auto disk = std::make_shared<StandInDisk>();
  Trainer trainer = start(disk);
  trainer.timeout = 0.5;
  disk->before = [](int call) {
    if (call == 10) std::this_thread::sleep_for(std::chrono::seconds(1));
  };
  EXPECT_EQ(trainer.save(2), "");
  EXPECT_EQ(trainer.newest_step(), 2);
}

TEST_P(Saves, AreDamagedByAnyFlippedBitOrCut) {
  const Path path = start(std::make_shared<StandInDisk>()).folder / kLatest;
  const CheckpointMetadata metadata = CheckpointMetadata::read(path);
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(path)) {
    const std::string name = file.path().lexically_relative(path);
    if (file.is_directory() || name == "more/notes") continue;
    const std::string bytes = read_text(file, SIZE_MAX);
    const auto is_told = [&] {
      if (name == kMetadataFile)
        return static_cast<bool>(fails_with(name, [&] { CheckpointMetadata::read(path); }));
      return !change_in(file, metadata.files.at(name)).empty();
    };
    File open(file, File::kWrite);
    for (int64_t bit = 0; bit < std::ssize(bytes) * 8; ++bit) {
      const auto kept = static_cast<std::byte>(bytes[bit / 8]);
      open.write(std::array{kept ^ (std::byte{1} << bit % 8)}, bit / 8);
      ASSERT_TRUE(is_told()) << name << " at bit " << bit;
      open.write(std::array{kept}, bit / 8);
    }
    fs::resize_file(file, bytes.size() - 1);
    EXPECT_TRUE(is_told()) << name;
    open.write(std::as_bytes(std::span(bytes)), 0);
  }
}

}  // namespace
}  // namespace weightsync::trainer_side
