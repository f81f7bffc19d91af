#include "sync/net/listener.h"

#include <poll.h>
#include <sys/socket.h>

#include "sync/base/interrupt.h"
#include "sync/net/token.h"

namespace weightsync {
namespace {

constexpr size_t kMostPending = 256;
constexpr double kSecondsForAKey = 30;
// If kMostPending connections are pending, a new one evicts the oldest once that has had this long.
constexpr double kLeastSecondsForAKey = 0.5;
constexpr size_t kMostArrived = 1 << 16;  // for one key

}  // namespace

struct Listener::PendingConnection {
  Socket socket;
  Clock::time_point since = Clock::now();
  std::string key = std::string(kKeyBytes, '\0');
  size_t received = 0;
  short awaits = POLLIN;
};

std::shared_ptr<Listener> Listener::local(const std::string& name) {
  return std::make_shared<Listener>(listen_local(name), name, nullptr);
}

std::shared_ptr<Listener> Listener::tcp_for_known_key(
    const std::string& host, int port, std::shared_ptr<const Certificate> certificate) {
  Fd fd = listen_tcp(host, port);
  if (!fd) throw system_failure("cannot listen for data on ", host, " port ", port);
  std::string address = cat(port_of(fd), certificate ? kEncryptedPort : "");
  return std::make_shared<Listener>(std::move(fd), std::move(address), std::move(certificate));
}

std::shared_ptr<Listener> Listener::tcp(const std::string& host, int port,
                                        std::shared_ptr<const Certificate> certificate) {
  auto listener = tcp_for_known_key(host, port, std::move(certificate));
  listener->thread_ = std::thread(&Listener::run, listener.get());
  return listener;
}

Listener::~Listener() {
  is_closing_ = true;
  shutdown(fd_.get(), SHUT_RDWR);  // wakes the thread from its poll
  if (thread_.joinable()) thread_.join();
}

void Listener::run() {
  std::list<PendingConnection> pending;  // the oldest first
  while (!is_closing_) {
    const bool can_accept = pending.size() < kMostPending ||
                            seconds_since(pending.front().since) >= kLeastSecondsForAKey;
    std::vector<pollfd> entries{{fd_.get(), static_cast<short>(can_accept ? POLLIN : 0), 0}};
    for (const PendingConnection& each : pending)
      entries.push_back({each.socket.descriptor(), static_cast<short>(each.awaits | POLLRDHUP), 0});
    const Clock::time_point polled = Clock::now();
    poll(entries.data(), entries.size(), can_accept ? 1000 : 20);
    auto connection = pending.begin();
    for (const pollfd& entry : std::span(entries).subspan(1)) {
      const bool is_done = (entry.revents != 0 && advance(*connection)) ||
                           seconds_since(connection->since) > kSecondsForAKey;
      connection = is_done ? pending.erase(connection) : std::next(connection);
    }
    if (entries.front().revents != 0 && !is_closing_) accept_waiting(pending, polled);
  }
}

// A connection's age is measured at `polled`, because it has not been read since then.
void Listener::accept_waiting(std::list<PendingConnection>& pending, Clock::time_point polled) {
  const auto may_evict_oldest = [&] {
    const std::chrono::duration<double> least(kLeastSecondsForAKey);
    return !pending.empty() && polled - pending.front().since >= least;
  };
  while (pending.size() < kMostPending || may_evict_oldest()) {
    std::string failure;
    try {
      std::optional<Socket> socket = Socket::accept(fd_, certificate_.get());
      if (!socket) return;
      if (pending.size() == kMostPending) pending.pop_front();
      pending.push_back({std::move(*socket)});
    } catch (const Error& error) {
      failure = error.what();
    }
    std::unique_lock lock(mutex_);
    failure_ = failure;
    lock.unlock();
    if (failure.empty()) continue;
    if (may_evict_oldest()) return pending.pop_front();  // frees a descriptor
    return std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

bool Listener::advance(PendingConnection& connection) {
  if (connection.received == kKeyBytes) return true;  // its key was wrong, and it has closed
  try {
    while (connection.received < kKeyBytes) {
      const IoResult read = connection.socket.try_receive(
          std::as_writable_bytes(std::span(connection.key)).subspan(connection.received));
      connection.received += read.size;
      connection.awaits = read.awaits;
      if (read.size == 0) return read.awaits == 0;
    }
  } catch (const Error&) {
    return true;
  }
  const std::lock_guard lock(mutex_);
  for (AwaitedKey& expected : awaited_keys_) {
    if (!is_same_secret(connection.key, expected.key)) continue;
    if (expected.arrived.size() < kMostArrived)
      expected.arrived.push_back(std::move(connection.socket));
    has_arrived_.notify_all();
    return true;
  }
  return false;
}

KeyedAcceptor::KeyedAcceptor(std::shared_ptr<Listener> listener, std::string key)
    : listener_(std::move(listener)), key_(std::move(key)) {
  Listener& shared = *listener_;
  const std::lock_guard lock(shared.mutex_);
  if (!shared.thread_.joinable()) shared.thread_ = std::thread(&Listener::run, &shared);
  registration_ = shared.awaited_keys_.insert(shared.awaited_keys_.end(), {key_as_sent(key_)});
}

KeyedAcceptor::~KeyedAcceptor() {
  const std::lock_guard lock(listener_->mutex_);
  listener_->awaited_keys_.erase(registration_);
}

Socket KeyedAcceptor::accept(Deadline deadline) {
  std::deque<Socket>& arrived = registration_->arrived;
  for (;; check_interrupt()) {
    std::unique_lock lock(listener_->mutex_);
    if (listener_->has_arrived_.wait_until(lock, next_check(deadline),
                                           [&] { return !arrived.empty(); })) {
      Socket socket = std::move(arrived.front());
      arrived.pop_front();
      return socket;
    }
    if (Clock::now() >= deadline)
      throw Error(listener_->failure_.empty() ? "timed out" : listener_->failure_);
  }
}

}  // namespace weightsync
