// Arranges the ranks as a binary tree, and connects each rank to its parent and its children.
#pragma once

#include "sync/collective/group.h"
#include "sync/net/socket.h"

namespace weightsync {

/// The ranks [root, end). A subtree's ranks are consecutive, so most edges stay within a host, and
/// a reduction combines the ranks' values in rank order.
struct Subtree {
  int root = 0;
  int end = 0;

  int size() const { return end - root; }
  std::vector<Subtree> children() const;
};

/// A rank's connection to its parent or to a child.
struct TreeEdge {
  Subtree peer;
  Socket socket;
};

struct RankTree {
  Subtree own;
  std::optional<TreeEdge> parent;  // rank 0 has none
  std::vector<TreeEdge> children;  // at most two, in rank order
  bool is_local = true;            // whether all edges of all ranks are Unix sockets
};

/// Collective. Connects over Unix sockets if all ranks can, and otherwise over TCP.
RankTree connect_tree(Group& group, Deadline deadline);

}  // namespace weightsync
