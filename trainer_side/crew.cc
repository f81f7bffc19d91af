#include "trainer_side/crew.h"

#include <map>

namespace weightsync::trainer_side {

Crew::Crew(Group& trainer, Deadline deadline)
    : Group(trainer.rank(), trainer.size()), deadline_(deadline) {
  if (size() == 1) return;
  std::shared_ptr<Listener> listener;
  const Json door = trainer.ask([&]() -> Json {
    if (rank() != 0) return nullptr;
    listener = Listener::local();
    return {{"address", listener->address()}, {"key", random_key()}};
  });
  trainer.agree([&] {
    if (rank() == 0) return;
    try {
      peers_.push_back(Socket::dial_local(door["address"], door["key"], deadline));
      peers_.back().send_value(rank(), deadline);
    } catch (const Error& error) {
      throw Error(cat("rank ", rank(), " cannot reach rank 0 (", error.what(),
                      "). All ranks of a publisher must be on one host"));
    }
  });
  trainer.agree([&] {
    std::map<int, Socket> by_rank;
    for (int i = 1; listener && i < size(); ++i) {
      Socket socket = listener->accept(door["key"], deadline);
      const int peer = socket.receive_value<int>(deadline);
      by_rank.emplace(peer, std::move(socket));
    }
    for (auto& [peer, socket] : by_rank) peers_.push_back(std::move(socket));
  });
}

void Crew::with_peers(const std::function<void(Socket&, size_t)>& talk) {
  if (patience_) deadline_ = after(*patience_);
  for (size_t i = 0; i < peers_.size(); ++i) {
    const size_t peer = rank() == 0 ? i + 1 : 0;
    try {
      talk(peers_[i], peer);
    } catch (const std::exception& error) {
      broken_ = true;
      for (Socket& socket : peers_) socket.shut_down();
      throw GroupError(cat("rank ", rank(), " lost touch with rank ", peer, ": ", error.what()));
    }
  }
}

void Crew::all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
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

void Crew::sum(std::span<int64_t> values) {
  std::vector<int64_t> all(values.size() * size());
  all_gather(std::as_bytes(values), std::as_writable_bytes(std::span(all)));
  std::ranges::fill(values, 0);
  for (size_t i = 0; i < all.size(); ++i) values[i % values.size()] += all[i];
}

Fd Crew::common_file(int64_t size) {
  Fd descriptor;
  agree([&] {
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

std::shared_ptr<Mapping> Crew::common_memory(int64_t size) {
  std::shared_ptr<Mapping> memory;
  const auto forbidden = failure_of([&] {
    const Fd file = common_file(size);
    agree([&] { memory = Mapping::shared(file); });
  });
  return forbidden ? nullptr : memory;
}

}  // namespace weightsync::trainer_side
