// Tests when checkpoints are saved, and which are kept.
#include <gtest/gtest.h>

#include <set>

#include "sync/net/socket.h"
#include "tests/support/chance.h"
#include "trainer_side/checkpoint/training_run.h"

namespace weightsync::trainer_side {
namespace {

using Steps = std::vector<int64_t>;

// Each step takes a minute, and ten make an epoch. A step with state counts as its negative.
Steps saved(const SaveInterval& interval, const Steps& calls, std::optional<int64_t> resumed = {}) {
  const auto at = [](int64_t step) {
    return TrainingProgress{step, static_cast<double>(step) / 10, static_cast<double>(step)};
  };
  Schedule schedule(interval, at(resumed.value_or(calls.front())), resumed.has_value());
  Steps steps;
  for (const int64_t step : calls) {
    const Schedule::SaveDecision due =
        schedule.at(at(step), std::nullopt, interval.state_steps > 0);
    schedule.note(at(step), due);
    if (due.checkpoint) steps.push_back(due.state ? -step : step);
  }
  return steps;
}

TEST(Schedule, IsDueAtEachMultipleOrAtTheFirstCallPastIt) {
  EXPECT_EQ(saved({.steps = 2}, {0, 1, 2, 2, 3, 4}), (Steps{2, 4}));
  EXPECT_EQ(saved({.steps = 1}, {1, 2}), (Steps{1, 2}));
  EXPECT_EQ(saved({.steps = 10}, {7, 14, 21, 28, 35}), (Steps{14, 21, 35}));
  EXPECT_EQ(saved({.epochs = 2}, {5, 10, 15, 20, 25, 41}), (Steps{20, 41}));
  EXPECT_EQ(saved({.epochs = 1}, {10, 20}), (Steps{10, 20}));
  EXPECT_EQ(saved({.minutes = 3}, {1, 2, 3, 4, 5, 8, 9}), (Steps{4, 8}));
  EXPECT_EQ(saved({.steps = 2, .state_steps = 5}, {1, 2, 3, 4, 5, 6, 10}),
            (Steps{-2, 4, -5, 6, -10}));
}

TEST(Schedule, DoesNotSaveAgainWhereItResumed) {
  EXPECT_EQ(saved({.steps = 4, .first = true}, {3, 4, 5}), (Steps{3, 4}));
  EXPECT_EQ(saved({.steps = 4, .epochs = 1, .first = true}, {20, 21, 24}, 20), (Steps{24}));
}

FolderEntry listed(int64_t step, bool can_resume, Metrics metrics = {}) {
  FolderEntry made{cat(step), {}, CheckpointMetadata{.step = step, .metrics = std::move(metrics)}};
  if (can_resume) made.metadata->files["resume/rank-0.json"] = {};
  return made;
}

std::set<int64_t> kept(const std::vector<FolderEntry>& all, const Retention& retention,
                       const std::set<int64_t>& damaged = {}) {
  std::set<int64_t> steps;
  for (const FolderEntry& each : all) steps.insert(each.metadata->step);
  const auto is_intact = [&](const FolderEntry& each) {
    return !damaged.contains(each.metadata->step);
  };
  for (const FolderEntry& each : surplus_of(all, retention, is_intact))
    steps.erase(each.metadata->step);
  return steps;
}

TEST(Retention, KeepsTheLastEveryKthAndTheBest) {
  std::vector<FolderEntry> all;
  for (int step = 1; step <= 9; ++step)
    all.push_back(listed(step, true, {{"loss", std::abs(step - 3.1)}}));
  EXPECT_EQ(kept(all, {}).size(), 9);
  EXPECT_EQ(kept(all, {.last = 2, .every = 5}), (std::set<int64_t>{5, 8, 9}));
  EXPECT_EQ(kept(all, {.best = 2, .metric = "loss"}), (std::set<int64_t>{3, 4, 9}));
  EXPECT_EQ(kept(all, {.best = 2, .metric = "loss", .higher_is_better = true}),
            (std::set<int64_t>{8, 9}));
}

TEST(Retention, NeverDropsTheLastGoodOneOrTheLastThatResumes) {
  for (int seed = 0; seed < 500; ++seed) {
    Chance chance(seed);
    std::vector<FolderEntry> all;
    std::set<int64_t> damaged;
    std::array<int64_t, 2> last_good{};
    for (int64_t step = 1, count = chance.between(1, 8); step <= count; ++step) {
      const bool can_resume = chance.between(0, 1) == 1;
      all.push_back(listed(step, can_resume));
      if (chance.between(0, 2) == 0) damaged.insert(step);
      if (!damaged.contains(step)) last_good = {step, can_resume ? step : last_good[1]};
    }
    const Retention retention{.last = chance.between(1, 3), .every = chance.between(0, 4)};
    std::set<int64_t> expected(last_good.begin(), last_good.end());
    expected.erase(0);
    for (int64_t step = 1; step <= std::ssize(all); ++step) {
      if (step > std::ssize(all) - retention.last ||
          (retention.every > 0 && step % retention.every == 0))
        expected.insert(step);
    }
    EXPECT_EQ(kept(all, retention, damaged), expected) << seed;
  }
}

TEST(Retention, KeepsOneCheckpointOfEachMultipleHoweverOftenTheRunTookThatStep) {
  std::vector<FolderEntry> all{listed(10, true), listed(10, true), listed(11, true)};
  all[1].metadata->restarts = all[2].metadata->restarts = 1;
  const auto surplus =
      surplus_of(all, {.every = 10}, [](const FolderEntry& /*each*/) { return true; });
  ASSERT_EQ(surplus.size(), 1);
  EXPECT_EQ(surplus[0].metadata->restarts, 0);
}

TEST(Retention, ReplacesTheBestOnlyByABetterOneOrIfItIsDamaged) {
  const auto destination = [](double loss, bool is_intact) {
    FolderEntry incoming = listed(13, false, {{"loss", loss}});
    incoming.digest = "other weights";
    incoming.metadata->name = incoming.name;
    incoming.metadata->restarts = 1;
    return destination_of(incoming, {listed(10, true), listed(13, false, {{"loss", 1}})},
                          {.retention = {.best = 1, .metric = "loss"}, .resumed_step = 10},
                          [&](const FolderEntry& /*each*/) { return is_intact; });
  };
  EXPECT_EQ(destination(2, true), NameDecision{"13-v2"});
  EXPECT_EQ(destination(1, true), NameDecision{"13-v2"});
  EXPECT_EQ(destination(0, true), NameDecision{"13"});
  EXPECT_EQ(destination(2, false), NameDecision{"13"});
}

TEST(TrainingRun, IsTheNewestThoughTheClockOfTheRunBeforeWasAhead) {
  const Path folder = std::filesystem::temp_directory_path() / random_key();
  Disk disk;
  {
    CheckpointDir checkpoint_dir(folder, disk);
    const CheckpointMetadata earlier{
        .step = 9, .run = "a", .restarts = 5, .time = INT64_MAX / 2, .name = "a"};
    checkpoint_dir.complete(checkpoint_dir.begin("a"), earlier, "a");
  }
  TrainingRun run(folder, {.overwrite = true}, disk);
  run.plan(1, std::nullopt, true, false);
  CheckpointMetadata metadata{.step = 1, .name = "b"};
  const std::optional<Path> draft = run.begin(run.start(), metadata);
  run.complete(*draft, metadata);
  run.tidy("b");
  run.close();
  EXPECT_EQ(CheckpointMetadata::read(folder / kLatest).name, "b");
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace weightsync::trainer_side
