#include "sync/collective/rank_tree.h"

#include "sync/net/listener.h"

namespace weightsync {
namespace {

constexpr double kSecondsForAnAddress = 3;

// Connects to the first of the parent's addresses that answers. Every host may have its own bridge
// with the same address, where another program listens, so this waits for the parent to echo our
// rank.
Socket dial_any(const Json& endpoint, int rank, int parent, Deadline deadline) {
  std::string failures;
  for (const std::string host : endpoint["hosts"]) {
    try {
      const Deadline by = std::min(deadline, after(kSecondsForAnAddress));
      Socket socket = Socket::dial_tcp(host, endpoint["address"], endpoint["key"], by);
      socket.send_value(rank, deadline);
      if (socket.receive_value<int>(deadline) == rank) return socket;
    } catch (const Error& error) {
      failures += cat("; ", host, ": ", error.what());
    }
  }
  throw Error(cat("the ranks are on several hosts, and rank ", rank, " cannot reach rank ", parent,
                  " over TCP", failures));
}

std::shared_ptr<Listener> listen_everywhere() {
  try {
    return Listener::tcp("::");
  } catch (const Error&) {
    return Listener::tcp("0.0.0.0");
  }
}

void accept_children(KeyedAcceptor& acceptor, RankTree& tree, Deadline deadline) {
  const std::vector<Subtree> expected = tree.own.children();
  while (tree.children.size() < expected.size()) {
    Socket socket = acceptor.accept(deadline);
    const auto child =
        std::ranges::find(expected, socket.receive_value<int>(deadline), &Subtree::root);
    if (child == expected.end()) throw Error("a rank has dialled that is not its child");
    if (!tree.is_local) socket.send_value(child->root, deadline);
    tree.children.push_back({*child, std::move(socket)});
  }
  std::ranges::sort(tree.children, {}, [](const TreeEdge& edge) { return edge.peer.root; });
}

// Collective. Each rank that has children listens. Returns where this rank's parent does.
Json listen_for_children(Group& group, const RankTree& tree, int parent,
                         std::optional<KeyedAcceptor>& acceptor) {
  return group.all_gather_json([&]() -> Json {
    if (tree.own.size() == 1) return nullptr;
    acceptor.emplace(tree.is_local ? Listener::local() : listen_everywhere());
    return {{"hosts", tree.is_local ? Json() : Json(own_addresses())},
            {"address", acceptor->address()},
            {"key", acceptor->key()}};
  })[parent];
}

}  // namespace

std::vector<Subtree> Subtree::children() const {
  const int middle = root + 1 + size() / 2;
  std::vector<Subtree> found{{root + 1, middle}, {middle, end}};
  std::erase_if(found, [](const Subtree& child) { return child.size() == 0; });
  return found;
}

RankTree connect_tree(Group& group, Deadline deadline) {
  const int rank = group.rank();
  RankTree tree{.own = {0, group.size()}};
  if (group.size() == 1) return tree;
  Subtree parent;
  while (tree.own.root != rank) {
    const std::vector<Subtree> children = tree.own.children();
    parent = std::exchange(tree.own, rank < children[0].end ? children[0] : children[1]);
  }

  std::optional<KeyedAcceptor> acceptor;
  Json endpoint = listen_for_children(group, tree, parent.root, acceptor);
  tree.is_local = !failure_of([&] {
    group.run_on_all([&] {
      if (rank == 0) return;
      tree.parent = {parent, Socket::dial_local(endpoint["address"], endpoint["key"], deadline)};
      tree.parent->socket.send_value(rank, deadline);
    });
  });
  std::optional<Error> dial_error;
  if (!tree.is_local) {
    endpoint = listen_for_children(group, tree, parent.root, acceptor);
    dial_error = failure_of([&] {
      if (rank > 0) tree.parent = {parent, dial_any(endpoint, rank, parent.root, deadline)};
    });
  }
  const std::optional<Error> accept_error = failure_of([&] {
    if (acceptor) accept_children(*acceptor, tree, deadline);
  });
  // A rank that could not connect knows more about the cause than its parent, so it reports first.
  if (!tree.is_local) {
    group.run_on_all([&] {
      if (dial_error) throw Error(*dial_error);
    });
  }
  group.run_on_all([&] {
    if (accept_error)
      throw restated(*accept_error, cat("rank ", rank, " has not heard from all ranks: "));
  });
  return tree;
}

}  // namespace weightsync
