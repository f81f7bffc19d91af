#include "sync/base/host_memory.h"

#include <gtest/gtest.h>

#include <fstream>

#include "sync/net/socket.h"
#include "tests/support/failure.h"

namespace weightsync {
namespace {

class HostMemory : public testing::Test {
 protected:
  HostMemory() { put("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   800 kB\nHugePages: 0\n"); }
  ~HostMemory() override { std::filesystem::remove_all(root); }

  void put(const Path& path, const std::string& text) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }

  const Path root = std::filesystem::temp_directory_path() / random_key();
};

TEST_F(HostMemory, WithNoLimitItIsWhatTheHostHasAvailable) {
  put("proc/self/cgroup", "0::/job\n");
  put("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(available_host_memory(root), 800 * 1024);
}

TEST_F(HostMemory, AnyCgroupAboveTheProcessLimitsItAndThePageCacheCountsAsFree) {
  put("proc/self/cgroup", "0::/pod/container\n");
  put("sys/fs/cgroup/pod/container/memory.max", "max\n");
  put("sys/fs/cgroup/pod/memory.max", "5000\n");
  put("sys/fs/cgroup/pod/memory.current", "4000\n");
  put("sys/fs/cgroup/pod/memory.stat", "anon 3700\nactive_file 100\ninactive_file 200\n");
  EXPECT_EQ(available_host_memory(root), 1300);
}

TEST_F(HostMemory, ACgroupOfVersion1LimitsItToo) {
  put("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/id\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
  put("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n");
  EXPECT_EQ(available_host_memory(root), 1200);
}

TEST(ResidentMemory, MoreThanTheHostHasIsRefusedBeforeAnyIsTaken) {
  EXPECT_TRUE(
      fails_with("too little free memory to pin", [] { resident_memory(int64_t{1} << 46); }));
}

}  // namespace
}  // namespace weightsync
