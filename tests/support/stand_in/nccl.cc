// A stand-in for NCCL. Ranks talk over local sockets, each only with rank 0. Like real NCCL, it
// waits for a dead peer until it is aborted, and a pair's first transfer stays in progress until
// both ranks have asked for it.
#include "sync/gpu/nccl.h"

#include <atomic>
#include <future>
#include <map>
#include <set>
#include <thread>

#include "sync/net/listener.h"
#include "tests/support/stand_in/stand_in.h"

namespace weightsync::gpu::nccl {
namespace {

constexpr double kForever = 1e9;

struct Hello {
  int rank;
  int size;
  int version;
};

class Communicator {
 public:
  Communicator(int rank, int size) : rank_(rank), size_(size) {}

  void begin(const std::string& address, std::shared_ptr<KeyedAcceptor> acceptor) {
    pending_ = std::async(std::launch::async, [=, this, door = std::move(acceptor)]() mutable {
      or_hang([&] { door ? admit(*door) : dial(address); });
    });
  }

  bool is_ready() {
    const ExclusiveUse exclusive(*this);
    if (!pending_.valid()) return true;
    if (polls_++ == 0 || pending_.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
      return false;
    pending_.get();
    stand_in::may_fail("go on");
    if (stream_ != nullptr) launch();
    return true;
  }

  void transfer(Handle stream, std::span<const Transfer> transfers) {
    const ExclusiveUse exclusive(*this);
    if (pending_.valid()) stand_in::breach("NCCL was called while a call was in progress");
    std::vector<int> strangers;
    const auto add = [&](int peer, const Transfer& one) {
      if (!peers_.contains(peer)) stand_in::breach("a transfer names no peer");
      group_[peer].push_back(one);
      if (met_.insert(peer).second) strangers.push_back(peer);
    };
    for (const Transfer& one : transfers) {
      if (one.direction < Transfer::kBroadcast || rank_ != 0) {
        add(one.peer, one);
        continue;
      }
      if (one.peer != 0) stand_in::breach("the stand-in broadcasts only from rank 0");
      for (int peer = 1; peer < size_; ++peer) add(peer, one);
    }
    stream_ = stream;
    stand_in::set_launch_pending(stream, true);
    polls_ = 0;
    pending_ = std::async(std::launch::async, [this, strangers] {
      or_hang([&] {
        for (const int peer : strangers) peers_.at(peer).send_value('!', after(kForever));
        for (const int peer : strangers) peers_.at(peer).receive_value<char>(after(kForever));
      });
    });
  }

  void abort() {
    const ExclusiveUse exclusive(*this);
    aborted_ = true;
    aborted_.notify_all();
    {
      const std::lock_guard lock(mutex_);
      for (auto& [peer, socket] : peers_) socket.shut_down();
    }
    if (pending_.valid()) pending_.get();
    if (stream_ != nullptr) stand_in::set_launch_pending(stream_, false);
    if (launched_.valid()) launched_.wait();
  }

 private:
  class ExclusiveUse {
   public:
    explicit ExclusiveUse(Communicator& of) : in_use_(of.in_use_) {
      if (in_use_.exchange(true)) stand_in::breach("two threads are inside one communicator");
    }
    ~ExclusiveUse() { in_use_ = false; }
    ExclusiveUse(const ExclusiveUse&) = delete;
    ExclusiveUse& operator=(const ExclusiveUse&) = delete;

   private:
    std::atomic<bool>& in_use_;
  };

  void or_hang(const std::function<void()>& step) {
    try {
      step();
    } catch (const Error&) {
      aborted_.wait(false);
    }
  }

  void add_peer(int rank, Socket socket) {
    const std::lock_guard lock(mutex_);
    if (aborted_) socket.shut_down();
    if (!peers_.emplace(rank, std::move(socket)).second) stand_in::breach("a rank came twice");
  }

  void admit(KeyedAcceptor& acceptor) {
    while (std::ssize(peers_) < size_ - 1 && !aborted_) {
      std::optional<Socket> socket;
      try {
        socket = acceptor.accept(after(0.02));
      } catch (const Error&) {
        continue;
      }
      const auto hello = socket->receive_value<Hello>(after(kForever));
      if (hello.size != size_ || hello.version != version())
        stand_in::breach("NCCL's ranks differ in their count or version");
      add_peer(hello.rank, std::move(*socket));
    }
    for (auto& [peer, socket] : peers_) socket.send_value('!', after(kForever));
  }

  void dial(const std::string& address) {
    add_peer(0, Socket::dial_local(address, address, after(kForever)));
    peers_.at(0).send_value(Hello{rank_, size_, version()}, after(kForever));
    peers_.at(0).receive_value<char>(after(kForever));
  }

  // Neither end goes on before the other has come, and their sizes must agree.
  void exchange(Socket& socket, const Transfer& one) {
    const bool is_collective = one.direction >= Transfer::kBroadcast;
    const bool sends = is_collective ? rank_ == 0 : one.direction == Transfer::kSend;
    const int64_t terms = one.size * 4 + (is_collective ? one.direction : 0);
    socket.send_value(sends ? terms : -terms, after(kForever));
    if (socket.receive_value<int64_t>(after(kForever)) != (sends ? -terms : terms))
      stand_in::breach("a send and a receive do not match");
    const std::span bytes(stand_in::reach(one.data, one.size), one.size);
    if (one.direction == Transfer::kSum && std::ranges::count(bytes, std::byte{}) < one.size)
      stand_in::breach("the stand-in sums only zeros");
    sends ? socket.send(bytes, {}, after(kForever)) : socket.receive(bytes, after(kForever));
  }

  void launch() {
    auto done = std::make_shared<std::promise<void>>();
    launched_ = done->get_future();
    stand_in::set_launch_pending(stream_, false);
    stand_in::enqueue(std::exchange(stream_, nullptr),
                      [this, done, group = std::exchange(group_, {})] {
                        std::vector<std::jthread> threads;
                        threads.reserve(group.size());
                        for (const auto& of_peer : group) {
                          threads.emplace_back([&] {
                            or_hang([&] {
                              for (const Transfer& one : of_peer.second)
                                exchange(peers_.at(of_peer.first), one);
                            });
                          });
                        }
                        threads.clear();
                        done->set_value();
                      });
  }

  int rank_;
  int size_;
  std::atomic<bool> aborted_ = false;
  std::atomic<bool> in_use_ = false;
  std::mutex mutex_;
  std::map<int, Socket> peers_;
  std::set<int> met_;
  int polls_ = 0;
  std::future<void> pending_;
  std::future<void> launched_;
  Handle stream_ = nullptr;  // of the group that is in progress
  std::map<int, std::vector<Transfer>> group_;
};

// Rank 0 begins on the thread that made the id.
thread_local std::shared_ptr<KeyedAcceptor> rendezvous;

}  // namespace

int version() {
  const char* told = std::getenv("STAND_IN_NCCL_VERSION");  // NOLINT(concurrency-mt-unsafe)
  return told != nullptr ? std::stoi(told) : 22809;
}

Id new_id() {
  stand_in::may_fail("open a rendezvous");
  const auto listener = Listener::local();
  rendezvous = std::make_shared<KeyedAcceptor>(listener, listener->address());
  Id id{};
  rendezvous->address().copy(id.data(), id.size());
  return id;
}

Handle begin(int /*device*/, const Id& id, int rank, int size) {
  auto acceptor = std::exchange(rendezvous, nullptr);
  stand_in::may_fail("connect");
  auto* communicator = new Communicator(rank, size);
  communicator->begin(id.data(), rank == 0 ? std::move(acceptor) : nullptr);
  return communicator;
}

bool is_ready(Handle communicator) {
  return static_cast<Communicator*>(communicator)->is_ready();
}

void transfer(int /*device*/, Handle communicator, Handle stream,
              std::span<const Transfer> transfers) {
  stand_in::may_fail("queue a transfer");
  static_cast<Communicator*>(communicator)->transfer(stream, transfers);
}

void abort(Handle communicator) noexcept {
  const std::unique_ptr<Communicator> ended(static_cast<Communicator*>(communicator));
  ended->abort();
}

}  // namespace weightsync::gpu::nccl
