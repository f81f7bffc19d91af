#include "sync/collective/socket_group.h"

#include <map>

#include "sync/net/listener.h"

namespace weightsync {

namespace {

constexpr double kSecondsForAnAddress = 3;

// Connects to the first of rank 0's addresses that answers. Every host may have its own bridge with
// the same address, where another program listens, so this waits for rank 0 to echo our rank.
Socket dial_any(const Json& endpoint, int rank, Deadline deadline) {
  std::string failures;
  for (const std::string host : endpoint["hosts"]) {
    try {
      const Deadline by = std::min(deadline, after(kSecondsForAnAddress));
      Socket socket = Socket::dial_tcp(host, endpoint["port"], endpoint["key"], by);
      socket.send_value(rank, deadline);
      if (socket.receive_value<int>(deadline) == rank) return socket;
    } catch (const Error& error) {
      failures += cat("; ", host, ": ", error.what());
    }
  }
  throw Error(
      cat("rank ", rank, " is on another host, and cannot reach rank 0 over TCP", failures));
}

std::shared_ptr<Listener> listen_everywhere() {
  try {
    return Listener::tcp("::");
  } catch (const Error&) {
    return Listener::tcp("0.0.0.0");
  }
}

std::vector<Socket> accept_peers(KeyedAcceptor& acceptor, int ranks, bool greets,
                                 Deadline deadline) {
  std::map<int, Socket> by_rank;
  for (int i = 1; i < ranks; ++i) {
    Socket socket = acceptor.accept(deadline);
    const int peer = socket.receive_value<int>(deadline);
    if (greets) socket.send_value(peer, deadline);
    by_rank.emplace(peer, std::move(socket));
  }
  std::vector<Socket> peers;
  peers.reserve(by_rank.size());
  for (auto& [peer, socket] : by_rank) peers.push_back(std::move(socket));
  return peers;
}

}  // namespace

SocketGroup::SocketGroup(Group& trainer, Deadline deadline)
    : Group(trainer.rank(), trainer.size()), deadline_(deadline) {
  if (size() == 1) return;
  std::optional<KeyedAcceptor> acceptor;
  const Json endpoint = trainer.broadcast_result([&]() -> Json {
    if (rank() != 0) return nullptr;
    acceptor.emplace(Listener::local());
    return {{"address", acceptor->address()}, {"key", acceptor->key()}};
  });
  is_local_ = !failure_of([&] {
    trainer.run_on_all([&] {
      if (rank() == 0) return;
      peers_.push_back(Socket::dial_local(endpoint["address"], endpoint["key"], deadline));
      peers_.back().send_value(rank(), deadline);
    });
  });
  if (!is_local_) {
    connect_over_tcp(trainer);
    return;
  }
  trainer.run_on_all([&] {
    if (rank() == 0) peers_ = accept_peers(*acceptor, size(), false, deadline);
  });
}

void SocketGroup::connect_over_tcp(Group& trainer) {
  peers_.clear();
  std::optional<KeyedAcceptor> acceptor;
  const Json endpoint = trainer.broadcast_result([&]() -> Json {
    if (rank() != 0) return nullptr;
    acceptor.emplace(listen_everywhere());
    return {{"hosts", own_addresses()}, {"port", acceptor->address()}, {"key", acceptor->key()}};
  });
  // Rank 0's error is thrown last, because the rank that could not connect knows more about the
  // cause.
  std::optional<Error> accept_error;
  trainer.run_on_all([&] {
    if (rank() != 0) return peers_.push_back(dial_any(endpoint, rank(), deadline_));
    accept_error = failure_of([&] { peers_ = accept_peers(*acceptor, size(), true, deadline_); });
  });
  trainer.run_on_all([&] {
    if (accept_error) throw restated(*accept_error, "rank 0 has not heard from all ranks: ");
  });
}

void SocketGroup::with_peer(size_t index, const std::function<void(Socket&, size_t)>& talk) {
  if (timeout_) deadline_ = after(*timeout_);
  const size_t peer = rank() == 0 ? index + 1 : 0;
  try {
    talk(peers_[index], peer);
  } catch (const std::exception& error) {
    broken_ = true;
    abort();
    throw GroupError(cat("rank ", rank(), " lost touch with rank ", peer, ": ", error.what()));
  }
}

void SocketGroup::abort() {
  for (Socket& socket : peers_) socket.shut_down();
}

void SocketGroup::with_peers(const std::function<void(Socket&, size_t)>& talk) {
  for (size_t i = 0; i < peers_.size(); ++i) with_peer(i, talk);
}

void SocketGroup::send_to_first(std::span<const std::byte> head, std::span<const std::byte> body) {
  with_peer(0, [&](Socket& leader, size_t /*peer*/) { leader.send(head, body, deadline_); });
}

void SocketGroup::receive_from(int rank, std::span<std::byte> into) {
  with_peer(rank - 1, [&](Socket& socket, size_t /*peer*/) { socket.receive(into, deadline_); });
}

void SocketGroup::all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
  if (rank() != 0) {
    with_peers([&](Socket& leader, size_t /*peer*/) {
      leader.send(mine, {}, deadline_);
      leader.receive(all, deadline_);
    });
    return;
  }
  std::ranges::copy(mine, all.begin());
  with_peers([&](Socket& socket, size_t peer) {
    socket.receive(all.subspan(peer * mine.size(), mine.size()), deadline_);
  });
  with_peers([&](Socket& socket, size_t /*peer*/) { socket.send(all, {}, deadline_); });
}

void SocketGroup::sum(std::span<int64_t> values) {
  std::vector<int64_t> all(values.size() * size());
  all_gather(std::as_bytes(values), std::as_writable_bytes(std::span(all)));
  std::ranges::fill(values, 0);
  for (size_t i = 0; i < all.size(); ++i) values[i % values.size()] += all[i];
}

Fd SocketGroup::common_file(int64_t size) {
  if (!is_local_) throw Error("the ranks are on several hosts, and so share no memory");
  Fd descriptor;
  run_on_all([&] {
    if (rank() == 0) descriptor = create_memory_file(size);
  });
  with_peers([&](Socket& socket, size_t /*peer*/) {
    if (rank() == 0) {
      socket.send_descriptor(descriptor, deadline_);
    } else {
      descriptor = socket.receive_descriptor(deadline_);
    }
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
