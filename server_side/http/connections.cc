#include "server_side/http/connections.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <array>

namespace weightsync::server_side {
namespace {

constexpr size_t kMostOpen = 512;
constexpr double kLongestSilence = 5;  // seconds, as are the next three
// No connection is dropped to free resources until its client has kept it waiting this long.
constexpr double kLeastWaitBeforeDrop = 0.25;
constexpr double kLongestWaitForMemory = 0.5;
constexpr double kForAReplyWhenClosing = 1;
constexpr size_t kOwnBytes =
    64 << 10;  // each connection may hold this much outside the shared budget
constexpr size_t kSentAtOnce = 64 << 10;

size_t shared_bytes_for(Caller caller) {
  return caller == Caller::kAdmitted ? size_t{1} << 30 : size_t{256} << 20;
}

// Takes at most half of the descriptor limit, since the engine needs descriptors too.
size_t most_open_here() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<size_t>(kMostOpen, limit.rlim_cur / 2);
}

}  // namespace

double Connection::seconds_waited() const {
  return seconds_waited_before_ + (wait_ == Wait::kNone ? 0 : seconds_since(waits_since_));
}

void Connection::drop() {
  is_dropped_ = true;
  socket_.shut_down();
}

void Connection::allow_seconds(double seconds) {
  may_wait_until_ = seconds_waited() + seconds;
}

size_t Connection::await_client(Wait wait, const std::function<size_t(Deadline)>& transfer) {
  const Deadline deadline = after(std::min(kLongestSilence, may_wait_until_ - seconds_waited()));
  std::unique_lock lock(all_.mutex_);
  if (is_dropped_) throw Error("the connection was closed");
  wait_ = wait;
  waits_since_ = Clock::now();
  lock.unlock();
  const auto stop_waiting = [&](size_t moved) {
    lock.lock();
    seconds_waited_before_ = seconds_waited();
    wait_ = Wait::kNone;
    bytes_moved_ += moved;
    return moved;
  };
  try {
    return stop_waiting(transfer(deadline));
  } catch (const std::exception&) {
    stop_waiting(0);
    throw;
  }
}

size_t Connection::receive(std::span<std::byte> into) {
  if (is_server_closing()) throw Error("the receiver was closed");
  return await_client(Wait::kToReceive,
                      [&](Deadline deadline) { return socket_.receive_some(into, deadline); });
}

void Connection::send(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto piece = bytes.first(std::min(bytes.size(), kSentAtOnce));
    bytes = bytes.subspan(await_client(Wait::kToSend, [&](Deadline deadline) {
      socket_.send(piece, {}, deadline);
      return piece.size();
    }));
  }
}

void Connection::finish(size_t bytes) {
  std::unique_lock lock(all_.mutex_);
  bytes_held_ = 0;
  is_long_ = is_kept_ = false;
  lock.unlock();
  socket_.end_sending();
  allow_seconds(kLongestSilence);
  std::vector<std::byte> discarded(16 << 10);
  while (const size_t size = bytes == 0 ? 0 : receive(discarded)) bytes -= std::min(bytes, size);
}

bool Connection::hold(Caller caller, size_t bytes) {
  bytes -= std::min(bytes, kOwnBytes);
  const auto competes = [&](const Connection& other) {
    return &other != this && other.caller_ == caller && other.bytes_held_ > 0;
  };
  const auto fits = [&] {
    size_t total = bytes;
    for (const Connection& other : all_.open_) total += competes(other) ? other.bytes_held_ : 0;
    return total <= shared_bytes_for(caller);
  };
  const Deadline deadline = after(kLongestWaitForMemory);
  std::unique_lock lock(all_.mutex_);
  while (bytes > 0 && !fits()) {
    if (Clock::now() >= deadline) return false;
    all_.drop_slowest(competes);
    all_.await_change(lock);
  }
  caller_ = caller;
  bytes_held_ = bytes;
  return true;
}

bool Connection::begin_long_request() {
  const std::lock_guard lock(all_.mutex_);
  const size_t others = std::ranges::count_if(all_.open_, &Connection::is_long_);
  return is_long_ = others < all_.most_open_ / 2;
}

bool Connection::keep_open() {
  const std::lock_guard lock(all_.mutex_);
  is_kept_ = false;
  const size_t others = std::ranges::count_if(all_.open_, &Connection::is_kept_);
  return is_kept_ = !all_.is_closing_ && others < all_.most_open_ / 4;
}

void Connection::reset_usage() {
  const std::lock_guard lock(all_.mutex_);
  seconds_waited_before_ = 0;
  bytes_moved_ = bytes_held_ = 0;
  is_long_ = false;
}

bool Connection::is_server_closing() const {
  const std::lock_guard lock(all_.mutex_);
  return all_.is_closing_;
}

Connections::Connections(Fd listening, std::shared_ptr<const Certificate> certificate,
                         std::function<void(Connection&)> serve)
    : listening_(std::move(listening)),
      certificate_(std::move(certificate)),
      serve_(std::move(serve)),
      most_open_(most_open_here()),
      accepting_([this] { accept_all(); }) {}

Connections::~Connections() {
  std::unique_lock lock(mutex_);
  is_closing_ = true;
  lock.unlock();
  shutdown(listening_.get(), SHUT_RDWR);  // ends the poll, and frees the port
  accepting_.join();
  for (lock.lock(); !open_.empty(); await_change(lock)) {
    for (Connection& each : open_) {
      if (each.wait_ == Connection::Wait::kToReceive ||
          (each.wait_ == Connection::Wait::kToSend &&
           each.seconds_waited() > kForAReplyWhenClosing)) {
        each.drop();
      }
    }
  }
  lock.unlock();
  join_ended();
}

void Connections::await_change(std::unique_lock<std::mutex>& lock) {
  changed_.wait_until(
      lock,
      after(0.02).time());  // polls, since a connection can become slow with no event
}

void Connections::drop_slowest(const std::function<bool(const Connection&)>& among) {
  // Among clients that have sent next to nothing, the oldest is the slowest.
  const auto speed = [](const Connection& each) {
    return static_cast<double>(each.bytes_moved_ + 1024) / each.seconds_waited();
  };
  Connection* slowest = nullptr;
  for (Connection& each : open_) {
    if (each.wait_ == Connection::Wait::kNone || !among(each)) continue;
    if (each.is_dropped_) return;
    if (each.seconds_waited() < kLeastWaitBeforeDrop) continue;
    if (slowest == nullptr || speed(each) < speed(*slowest)) slowest = &each;
  }
  if (slowest != nullptr) slowest->drop();
}

void Connections::accept_all() {
  while (true) {
    pollfd entry{listening_.get(), POLLIN, 0};
    const bool has_caller = poll(&entry, 1, 1000) > 0;
    join_ended();
    std::unique_lock lock(mutex_);
    if (is_closing_) return;
    if (!has_caller) continue;
    if (open_.size() < most_open_) {
      try {
        admit();
        continue;
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): no descriptor or no thread
      }
    }
    drop_slowest([](const Connection& each) { return !each.is_kept_; });
    await_change(lock);
  }
}

void Connections::admit() {
  std::optional<Socket> socket = Socket::accept(listening_, certificate_.get());
  if (!socket) return;
  std::list<Connection> made;
  made.emplace_back(*this, std::move(*socket));
  // The thread needs the lock before it looks at the list.
  made.front().thread_ = std::thread([this, connection = made.begin()] { run(connection); });
  open_.splice(open_.end(), made);
}

void Connections::run(std::list<Connection>::iterator connection) {
  try {
    serve_(*connection);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the client has gone
  }
  const std::lock_guard lock(mutex_);
  connection->drop();  // a forked child may have a copy of the descriptor
  connection->socket_ = Socket(Fd());
  ended_.splice(ended_.end(), open_, connection);
  changed_.notify_all();
}

void Connections::join_ended() {
  std::list<Connection> ended;
  std::unique_lock lock(mutex_);
  ended.swap(ended_);
  lock.unlock();
  for (Connection& each : ended) each.thread_.join();
}

}  // namespace weightsync::server_side
