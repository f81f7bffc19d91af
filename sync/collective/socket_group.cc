#include "sync/collective/socket_group.h"

#include <bit>
#include <cstring>
#include <map>

#include "sync/net/locality.h"

namespace weightsync {
namespace {

// A rank waits this much longer for each level of the tree that its peer waits for. The parent of a
// stalled rank then times out first, and all ranks report that rank.
constexpr double kSecondsForALevel = 0.1;

// Precedes each message.
struct MessageHeader {
  uint64_t size = 0;
  uint64_t is_failure = 0;  // the message says why the group is broken
};

void send_message(Socket& socket, std::span<const std::byte> head, std::span<const std::byte> body,
                  bool is_failure, Deadline deadline) {
  const MessageHeader header{head.size() + body.size(), is_failure ? 1U : 0U};
  socket.send(std::as_bytes(std::span(&header, 1)), head, deadline);
  socket.send(body, {}, deadline);
}

std::string receive_text(Socket& socket, size_t size, Deadline deadline) {
  std::string text(size, '\0');
  socket.receive(std::as_writable_bytes(std::span(text)), deadline);
  return text;
}

// Returns the size of the next message, or throws the failure that the peer has sent instead.
size_t receive_size(Socket& socket, Deadline deadline) {
  const auto [size, is_failure] = socket.receive_value<MessageHeader>(deadline);
  if (is_failure != 0) throw GroupError(receive_text(socket, size, deadline));
  return size;
}

template <typename T, typename Operation>
void reduce_elements(SocketGroup& group, std::span<T> values, const Operation& operation) {
  const std::span<std::byte> bytes = std::as_writable_bytes(values);
  std::string packed(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  group.all_reduce(packed, [&](std::string& lower, const std::string& higher) {
    if (higher.size() != lower.size()) throw Error("it is in another collective");
    for (size_t at = 0; at < lower.size(); at += sizeof(T)) {
      std::array<T, 2> pair{};
      std::memcpy(pair.data(), &lower[at], sizeof(T));
      std::memcpy(&pair[1], &higher[at], sizeof(T));
      const T result = operation(pair[0], pair[1]);
      std::memcpy(&lower[at], &result, sizeof(T));
    }
  });
  std::ranges::copy(std::as_bytes(std::span(packed).first(std::min(packed.size(), bytes.size()))),
                    bytes.begin());
}

}  // namespace

SocketGroup::SocketGroup(Group& trainer, Deadline deadline)
    : Group(trainer.rank(), trainer.size()),
      tree_(connect_tree(trainer, deadline)),
      deadline_(deadline) {}

void SocketGroup::with_peer(TreeEdge& edge, const std::function<void(Socket&, Deadline)>& talk) {
  if (timeout_) deadline_ = after(*timeout_);
  // A parent's answer depends on the whole tree.
  const unsigned awaited = edge.peer.root < rank() ? size() : edge.peer.size();
  const auto levels = static_cast<double>(std::bit_width(awaited) - 1);
  try {
    talk(edge.socket, deadline_.plus(levels * kSecondsForALevel));
  } catch (const GroupError& reported) {
    fail(edge, reported.what());
  } catch (const std::exception& error) {
    fail(edge, cat("rank ", rank(), " lost touch with rank ", edge.peer.root, ": ", error.what()));
  }
}

void SocketGroup::fail(const TreeEdge& failed, const std::string& cause) {
  broken_ = true;
  const auto tell = [&](TreeEdge& edge) {
    if (&edge == &failed) return;
    failure_of([&] {
      send_message(edge.socket, std::as_bytes(std::span(cause)), {}, true, Clock::now());
    });
  };
  if (tree_.parent) tell(*tree_.parent);
  std::ranges::for_each(tree_.children, tell);
  abort();
  throw GroupError(cause);
}

void SocketGroup::abort() {
  if (tree_.parent) tree_.parent->socket.shut_down();
  for (TreeEdge& child : tree_.children) child.socket.shut_down();
}

void SocketGroup::send(TreeEdge& edge, std::span<const std::byte> head,
                       std::span<const std::byte> body) {
  with_peer(edge, [&](Socket& socket, Deadline deadline) {
    const auto failure = failure_of([&] { send_message(socket, head, body, false, deadline); });
    if (!failure) return;
    failure_of([&] { receive_size(socket, Clock::now()); });  // the peer may have said why it left
    throw Error(*failure);
  });
}

std::string SocketGroup::receive(TreeEdge& edge) {
  std::string message;
  with_peer(edge, [&](Socket& socket, Deadline deadline) {
    message = receive_text(socket, receive_size(socket, deadline), deadline);
  });
  return message;
}

void SocketGroup::receive(TreeEdge& edge, std::span<std::byte> head, std::span<std::byte> body) {
  with_peer(edge, [&](Socket& socket, Deadline deadline) {
    if (receive_size(socket, deadline) != head.size() + body.size())
      throw Error("it is in another collective");
    socket.receive(head, deadline);
    socket.receive(body, deadline);
  });
}

// An edge within a host may use an address that only that host has, such as a bridge's. But every
// host also has an edge to another host.
std::vector<std::string> SocketGroup::host_addresses() {
  std::vector<std::string> addresses(size(), "127.0.0.1");
  if (is_local()) return addresses;
  const std::vector<Locality> hosts = gather(own_locality());
  const std::vector<Json> edges = all_gather_json([&]() -> Json {
    if (!tree_.parent || hosts[tree_.parent->peer.root] == hosts[rank()]) return Json::array();
    const auto& [peer, socket] = *tree_.parent;
    return {Json::array({hosts[rank()], socket.own_address()}),
            Json::array({hosts[peer.root], socket.peer_address()})};
  });
  std::map<Locality, std::string> found;
  for (const Json& ends : edges) {
    for (const Json& end : ends)
      found.emplace(end.at(0).get<Locality>(), end.at(1).get<std::string>());
  }
  for (size_t i = 0; i < hosts.size(); ++i) {
    if (found.contains(hosts[i])) addresses[i] = found[hosts[i]];
  }
  return addresses;
}

void SocketGroup::send_to_parent(std::span<const std::byte> head, std::span<const std::byte> body) {
  send(tree_.parent.value(), head, body);
}

std::string SocketGroup::receive_from_child(size_t child) {
  return receive(tree_.children.at(child));
}

void SocketGroup::all_reduce(std::string& value, const Combine& combine) {
  for (TreeEdge& child : tree_.children) {
    std::string higher = receive(child);
    with_peer(child, [&](Socket& /*socket*/, Deadline /*deadline*/) {
      combine(value, std::move(higher));
    });
  }
  if (tree_.parent) {
    send(*tree_.parent, std::as_bytes(std::span(value)));
    value = receive(*tree_.parent);
  }
  for (TreeEdge& child : tree_.children) send(child, std::as_bytes(std::span(value)));
}

// A subtree's bytes go up, and the bytes of all other ranks come down.
void SocketGroup::all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
  const auto of_ranks = [&](int first, int end) {
    return all.subspan(first * mine.size(), (end - first) * mine.size());
  };
  std::ranges::copy(mine, of_ranks(rank(), rank() + 1).begin());
  for (TreeEdge& child : tree_.children) receive(child, of_ranks(child.peer.root, child.peer.end));
  if (tree_.parent) {
    send(*tree_.parent, of_ranks(rank(), tree_.own.end));
    receive(*tree_.parent, of_ranks(0, rank()), of_ranks(tree_.own.end, size()));
  }
  for (TreeEdge& child : tree_.children)
    send(child, of_ranks(0, child.peer.root), of_ranks(child.peer.end, size()));
}

void SocketGroup::sum(std::span<int64_t> values) {
  reduce_elements(*this, values, std::plus<>());
}

void SocketGroup::max(std::span<int32_t> values) {
  reduce_elements(*this, values, std::ranges::max);
}

void SocketGroup::max(std::span<int64_t> values) {
  reduce_elements(*this, values, std::ranges::max);
}

void SocketGroup::combine_bits(std::span<std::byte> bits) {
  reduce_elements(*this, bits, std::bit_or<>());
}

// The last byte of a value is its priority.
Group::RankResult SocketGroup::first_result(RankResult mine) {
  enum Priority : char { kNone, kResult, kFailure };
  std::string& value = mine.text;
  value.push_back(mine.is_failure ? kFailure : value.empty() ? kNone : kResult);
  all_reduce(value, [](std::string& lower, std::string higher) {
    if (higher.empty()) throw Error("it is in another collective");
    if (higher.back() > lower.back()) lower = std::move(higher);
  });
  mine.is_failure = value.ends_with(kFailure);
  if (!value.empty()) value.pop_back();
  return mine;
}

Fd SocketGroup::common_file(int64_t size) {
  if (!is_local()) throw Error("the ranks are on several hosts, and so share no memory");
  Fd descriptor;
  run_on_all([&] {
    if (rank() == 0) descriptor = create_memory_file(size);
  });
  if (tree_.parent) {
    with_peer(*tree_.parent, [&](Socket& socket, Deadline deadline) {
      descriptor = socket.receive_descriptor(deadline);
    });
  }
  for (TreeEdge& child : tree_.children)
    with_peer(child, [&](Socket& socket, Deadline deadline) {
      socket.send_descriptor(descriptor, deadline);
    });
  return descriptor;
}

std::shared_ptr<Mapping> SocketGroup::common_memory(int64_t size) {
  std::shared_ptr<Mapping> memory;
  const auto forbidden = failure_of([&] {
    const Fd file = common_file(size);
    run_on_all([&] { memory = Mapping::shared(file); });
  });
  return forbidden ? nullptr : memory;
}

}  // namespace weightsync
