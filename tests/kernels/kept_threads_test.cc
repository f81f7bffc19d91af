#include "kernels/cpu/kept_threads.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <latch>
#include <set>
#include <thread>

namespace weightsync {
namespace {

pid_t thread_of_a_task() {
  pid_t id = 0;
  Task([&] { id = gettid(); }).get();
  return id;
}

TEST(KeptThreads, AreReusedUntilTheyAreEnded) {
  end_idle_threads();
  std::set<pid_t> ids;
  for (int i = 0; i < 1000; ++i) ids.insert(thread_of_a_task());
  EXPECT_EQ(ids.size(), 1);
  EXPECT_FALSE(ids.contains(gettid()));
  end_idle_threads();
  EXPECT_FALSE(ids.contains(thread_of_a_task()));
}

TEST(KeptThreads, TasksThatWaitForEachOtherAllRun) {
  std::latch all(20);
  std::vector<Task> tasks(20);
  for (Task& task : tasks) task = Task([&] { all.arrive_and_wait(); });
  tasks.clear();
  EXPECT_TRUE(all.try_wait());
}

TEST(KeptThreads, ATaskOutlivesTheThreadThatStartedIt) {
  std::latch owner_has_ended(1);
  Task task;
  std::thread([&] {
    task = Task([&] {
      owner_has_ended.wait();
      throw std::range_error("late");
    });
  }).join();
  owner_has_ended.count_down();
  EXPECT_THROW(task.get(), std::range_error);
}

TEST(KeptThreads, FollowTheirOwnersAffinity) {
  std::thread([] {
    thread_of_a_task();
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    cpu_set_t found{};
    Task([&] { sched_getaffinity(0, sizeof found, &found); }).get();
    EXPECT_TRUE(CPU_EQUAL(&found, &one));
  }).join();
}

TEST(KeptThreads, RunTasksForDestructorsThatRunAfterTheirOwn) {
  static std::atomic<pid_t> ran_on = 0;
  struct Late {
    ~Late() {
      end_idle_threads();
      ran_on = thread_of_a_task();
    }
  };
  std::thread([] {
    thread_local const Late late;
    thread_of_a_task();
  }).join();
  EXPECT_NE(ran_on, 0);
}

#ifdef __has_feature
#if __has_feature(thread_sanitizer)
#define HAS_THREAD_SANITIZER
#endif
#endif

#ifndef HAS_THREAD_SANITIZER  // it cannot start a thread after a fork
TEST(KeptThreads, AForkedChildStartsItsOwn) {
  const pid_t parents = thread_of_a_task();
  EXPECT_EXIT(
      {
        alarm(10);
        _exit(thread_of_a_task() != parents ? 0 : 1);
      },
      testing::ExitedWithCode(0), "");
}
#endif

}  // namespace
}  // namespace weightsync
