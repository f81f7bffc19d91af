// A stand-in for NCCL, whose ranks talk over local sockets. Like real NCCL, it waits for a dead
// peer until it is aborted, and a pair's first transfer stays in progress until both have asked for
// it.
//
// It allows concurrent communicators no more than NCCL's manual promises:
// - A GPU runs one NCCL kernel at a time, and a kernel does its transfers one after another. So
//   launches that could deadlock on some GPU do deadlock here.
// - A send must be ordered with all other NCCL kernels of its GPU. It is a breach to launch either
//   while the other has not ended.
// - Two ranks of a communicator on one GPU are a breach.
#include "sync/gpu/nccl.h"

#include <atomic>
#include <future>
#include <map>
#include <set>
#include <thread>

#include "sync/base/environment.h"
#include "sync/net/listener.h"
#include "tests/support/stand_in/stand_in.h"

namespace weightsync::gpu::nccl {
namespace {

constexpr double kForever = 1e9;

struct Hello {
  int rank;
  int size;
  int version;
  uint64_t gpu;
};

// The NCCL kernels of this process on one GPU.
struct Gpu {
  std::mutex mutex;
  std::multimap<const void*, bool> unfinished;  // each one's communicator, and whether it sends
  std::timed_mutex running;
  std::atomic<int> communicators = 0;

  static Gpu& of(int device) {
    static std::mutex mutex;
    static auto& all = *new std::map<int, Gpu>;  // streams may outlive `main`
    const std::lock_guard lock(mutex);
    return all[device];
  }

  auto note_launch(const void* communicator, bool sends) {
    const std::lock_guard lock(mutex);
    for (const auto& [other, other_sends] : unfinished) {
      if (other != communicator && (sends || other_sends))
        stand_in::breach("a send and another communicator's kernel were launched in no order");
    }
    return unfinished.emplace(communicator, sends);
  }
};

class Communicator {
 public:
  Communicator(int device, const Id& id, int rank, int size)
      : gpu_(Gpu::of(device)),
        id_(id.begin(), std::ranges::find(id, 0)),
        own_{rank, size, version(),
             Hasher().add(device).add(environment_variable("NCCL_HOSTID")).digest().low},
        acceptor_(Listener::local(cat(id_, rank)), id_) {
    ++gpu_.communicators;
    in_background([this] { meet_all(); });
  }
  ~Communicator() { --gpu_.communicators; }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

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

  void complete() {
    const ExclusiveUse exclusive(*this);
    if (pending_.valid() || caller_ != std::this_thread::get_id())
      stand_in::breach("a call was completed too early, or on another thread");
    caller_ = {};
  }

  void transfer(Handle stream, std::span<const Transfer> transfers) {
    const ExclusiveUse exclusive(*this);
    if (std::exchange(caller_, std::this_thread::get_id()) != std::thread::id())
      stand_in::breach("NCCL was called while a call was in progress");
    std::vector<int> strangers;
    const auto add = [&](int peer, const Transfer& one) {
      if (peer < 0 || peer >= own_.size || peer == own_.rank)
        stand_in::breach("a transfer names no peer");
      group_.push_back({one.direction, peer, one.data, one.size});
      if (met_.insert(peer).second) strangers.push_back(peer);
    };
    for (const Transfer& one : transfers) {
      if (one.direction < Transfer::kBroadcast || own_.rank != 0) {
        add(one.peer, one);
        continue;
      }
      if (one.peer != 0) stand_in::breach("the stand-in broadcasts only from rank 0");
      for (int peer = 1; peer < own_.size; ++peer) add(peer, one);
    }
    stream_ = stream;
    stand_in::set_launch_pending(stream, true);
    in_background([this, strangers] {
      for (const int peer : strangers) connect(peer).send_value('!', after(kForever));
      for (const int peer : strangers) socket_of(peer)->receive_value<char>(after(kForever));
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

  void in_background(std::function<void()> step) {
    polls_ = 0;
    pending_ = std::async(std::launch::async, [this, step = std::move(step)] { or_hang(step); });
  }

  Socket* socket_of(int peer) {
    const std::lock_guard lock(mutex_);
    const auto found = peers_.find(peer);
    return found == peers_.end() ? nullptr : &found->second;
  }

  void add_peer(int rank, Socket socket) {
    const std::lock_guard lock(mutex_);
    if (aborted_) socket.shut_down();
    if (!peers_.emplace(rank, std::move(socket)).second) stand_in::breach("a rank came twice");
  }

  void accept_one() {
    Socket socket = acceptor_.accept(after(0.02));
    const auto hello = socket.receive_value<Hello>(after(kForever));
    if (hello.size != own_.size || hello.version != own_.version)
      stand_in::breach("NCCL's ranks differ in their count or version");
    if (!gpus_.insert(hello.gpu).second) stand_in::breach("two of NCCL's ranks are on one GPU");
    add_peer(hello.rank, std::move(socket));
  }

  void dial(int peer) {
    Socket socket = Socket::dial_local(cat(id_, peer), id_, after(kForever));
    socket.send_value(own_, after(kForever));
    add_peer(peer, std::move(socket));
  }

  // The higher rank of a pair dials.
  Socket& connect(int peer) {
    while (socket_of(peer) == nullptr) {
      if (aborted_) throw Error("aborted");
      try {
        peer < own_.rank ? dial(peer) : accept_one();
      } catch (const Error&) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
    return *socket_of(peer);
  }

  void meet_all() {
    if (own_.rank != 0) return static_cast<void>(connect(0).receive_value<char>(after(kForever)));
    for (int peer = 1; peer < own_.size; ++peer) connect(peer);
    for (int peer = 1; peer < own_.size; ++peer) connect(peer).send_value('!', after(kForever));
  }

  // Neither end goes on before the other has come, and their sizes must agree.
  void exchange(const Transfer& one) {
    Socket& socket = *socket_of(one.peer);
    const bool is_collective = one.direction >= Transfer::kBroadcast;
    const bool sends = is_collective ? own_.rank == 0 : one.direction == Transfer::kSend;
    const int64_t terms = one.size * 4 + (is_collective ? one.direction : 0);
    socket.send_value(sends ? terms : -terms, after(kForever));
    if (socket.receive_value<int64_t>(after(kForever)) != (sends ? -terms : terms))
      stand_in::breach("a send and a receive do not match");
    const std::span bytes(stand_in::reach(one.data, one.size), one.size);
    if (one.direction == Transfer::kSum && std::ranges::count(bytes, std::byte{}) < one.size)
      stand_in::breach("the stand-in sums only zeros");
    sends ? socket.send(bytes, {}, after(kForever)) : socket.receive(bytes, after(kForever));
  }

  void run_kernel(const std::vector<Transfer>& group) {
    std::unique_lock running(gpu_.running, std::defer_lock);
    while (
        !running.try_lock_until(std::chrono::system_clock::now() + std::chrono::milliseconds(5))) {
      if (aborted_) return;
    }
    or_hang([&] {
      for (const Transfer& one : group) exchange(one);
    });
  }

  void launch() {
    auto done = std::make_shared<std::promise<void>>();
    launched_ = done->get_future();
    const auto kernel = gpu_.note_launch(
        this, std::ranges::count(group_, Transfer::kSend, &Transfer::direction) > 0);
    stand_in::set_launch_pending(stream_, false);
    stand_in::enqueue(std::exchange(stream_, nullptr),
                      [this, done, kernel, group = std::exchange(group_, {})] {
                        run_kernel(group);
                        {
                          const std::lock_guard lock(gpu_.mutex);
                          gpu_.unfinished.erase(kernel);
                        }
                        done->set_value();
                      });
  }

  std::thread::id caller_ = std::this_thread::get_id();  // of the call that is not yet complete
  Gpu& gpu_;
  const std::string id_;
  const Hello own_;
  KeyedAcceptor acceptor_;
  std::set<uint64_t> gpus_{own_.gpu};
  std::atomic<bool> aborted_ = false;
  std::atomic<bool> in_use_ = false;
  std::mutex mutex_;
  std::map<int, Socket> peers_;
  std::set<int> met_;
  int polls_ = 0;
  std::future<void> pending_;
  std::future<void> launched_;
  Handle stream_ = nullptr;  // of the group that is in progress
  std::vector<Transfer> group_;
};

}  // namespace

int version() {
  const char* told = std::getenv("STAND_IN_NCCL_VERSION");  // NOLINT(concurrency-mt-unsafe)
  return told != nullptr ? std::stoi(told) : 22809;
}

Id new_id() {
  stand_in::may_fail("open a rendezvous");
  Id id{};
  std::ranges::copy(random_key(), id.begin());
  return id;
}

Handle begin(int device, const Id& id, int rank, int size) {
  stand_in::may_fail("connect");
  return new Communicator(device, id, rank, size);
}

bool is_ready(Handle communicator) {
  return static_cast<Communicator*>(communicator)->is_ready();
}

void complete(Handle communicator) {
  static_cast<Communicator*>(communicator)->complete();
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

int weightsync::stand_in::communicators(int device) {
  return gpu::nccl::Gpu::of(device).communicators;
}
