#include "sync/delivery/chains.h"

#include <gtest/gtest.h>

#include "sync/base/error.h"
#include "tests/support/chance.h"

namespace weightsync {
namespace {

// `per_host` replicas share each host, or each replica has `hosts_each` hosts of its own.
size_t copies_from_sender(size_t sender_hosts, size_t count, size_t per_host,
                          size_t hosts_each = 1) {
  std::vector<Replica> replicas;
  for (size_t i = 0; i < count; ++i) {
    Replica& replica = replicas.emplace_back(Replica{"", cat(i / per_host), cat(i)});
    for (size_t n = 0; n < hosts_each; ++n)
      replica.worker_hosts.push_back(i / per_host * hosts_each + n);
  }
  return chains_for(replicas, sender_hosts, false).size();
}

TEST(Chains, FormWhereALinkWouldCarrySeveralCopies) {
  EXPECT_EQ(copies_from_sender(1, 2, 1), 1);
  EXPECT_EQ(copies_from_sender(4, 8, 1), 1);
  EXPECT_EQ(copies_from_sender(32, 8, 1), 8) << "the engines' own links are the limit";
  EXPECT_EQ(copies_from_sender(32, 8, 4), 1);
  EXPECT_EQ(copies_from_sender(4, 2, 1, 4), 1);
}

TEST(Chains, AutoLeavesOutSmallVersionsAndEnginesOnTheSendersHosts) {
  FanOutPolicy policy{std::nullopt, {1, 2}};
  EXPECT_TRUE(policy.admits(kLeastBytesToFanOut, {3, 4}));
  EXPECT_FALSE(policy.admits(kLeastBytesToFanOut - 1, {3, 4}));
  EXPECT_FALSE(policy.admits(kLeastBytesToFanOut, {3, 2}));
  policy.setting = true;
  EXPECT_TRUE(policy.admits(1, {1}));
}

TEST(Chains, HoldEachReplicaOnceAndEnterEachHostOnce) {
  for (int seed = 0; seed < 200; ++seed) {
    Chance chance(seed);
    std::vector<Replica> replicas;
    std::set<std::string> kinds;
    for (int64_t i = chance.between(1, 30); i > 0; --i) {
      const Locality host = chance.between(0, 5);
      replicas.push_back(
          {cat(chance.between(0, 2)), cat("host", host), cat(chance.between(0, 1 << 30)), {host}});
      kinds.insert(replicas.back().payload_key);
    }
    const auto chains = chains_for(replicas, 1, true);
    EXPECT_EQ(chains.size(), kinds.size());
    std::set<size_t> seen;
    for (const std::vector<size_t>& chain : chains) {
      std::set<std::string> entered;
      for (size_t i = 0; i < chain.size(); ++i) {
        const Replica& replica = replicas[chain[i]];
        EXPECT_TRUE(seen.insert(chain[i]).second &&
                    replica.payload_key == replicas[chain[0]].payload_key);
        EXPECT_TRUE(entered.insert(replica.host).second ||
                    replica.host == replicas[chain[i - 1]].host);
        EXPECT_LT(stall_timeout_for(i, chain.size(), 60),
                  stall_timeout_for(i + 1, chain.size(), 60));
        EXPECT_LT(stall_timeout_for(i, chain.size(), 60), 30);
      }
    }
    EXPECT_EQ(seen.size(), replicas.size());
  }
}

}  // namespace
}  // namespace weightsync
