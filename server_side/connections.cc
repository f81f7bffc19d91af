#include "server_side/connections.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/stat.h>

#include <array>
#include <filesystem>

#include "sync/fd.h"

namespace weightsync::server_side {
namespace {

constexpr size_t kMostOpen = 512;
constexpr double kHalfTheTimeForAHead = 5;  // seconds

// Zero for anything but an end of a TCP connection.
template <typename End>
int port_of(int socket, const End& end) {
  sockaddr_in6 address{};  // IPv4 has its port in the same place
  socklen_t size = sizeof address;
  const bool has_one = end(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
                       (address.sin6_family == AF_INET || address.sin6_family == AF_INET6);
  return has_one ? ntohs(address.sin6_port) : 0;
}

// Another server of this process may have the same port at another address.
bool is_at(int socket, const std::string& host) {
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  std::array<char, NI_MAXHOST> text{};
  auto* own = reinterpret_cast<sockaddr*>(&address);
  return host == "0.0.0.0" || host == "::" ||
         (getsockname(socket, own, &size) == 0 &&
          getnameinfo(own, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0 &&
          host == text.data());
}

}  // namespace

void Connections::serve(const std::function<void()>& task) {
  threads_.remove_if([](const auto& thread) {
    return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  sweep();
  std::unique_lock lock(mutex_);
  while (!ended_.wait_until(lock, after(1), [&] { return open_.size() < kMostOpen; })) {
    lock.unlock();
    sweep();
    lock.lock();
  }
  const auto counted = [this, task, own = open_.emplace(open_.end())] {
    std::unique_lock guard(mutex_);
    own->thread = std::this_thread::get_id();
    guard.unlock();
    task();
    guard.lock();
    open_.erase(own);
    ended_.notify_all();
  };
  lock.unlock();
  try {
    threads_.push_back(std::async(std::launch::async, counted));
  } catch (const std::system_error&) {
    counted();  // out of threads: accept no more connections until this one is served
  }
}

void Connections::note_head(int remote_port) {
  const std::lock_guard lock(mutex_);
  std::ranges::find(open_, std::this_thread::get_id(), &Open::thread)->remote_port = remote_port;
}

bool Connections::is_busy() const {
  const std::lock_guard lock(mutex_);
  return open_.size() > kBusy;
}

// Those that have been seen with no head for so long.
void Connections::cut_headless(double seconds) {
  std::map<uint64_t, Clock::time_point> headless;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int number = std::stoi(entry.path().filename());
    if (port_of(number, getsockname) != port_) continue;
    const Fd socket(fcntl(number, F_DUPFD_CLOEXEC, 0));  // the number may be reused at any time
    const int remote = port_of(socket.get(), getpeername);
    struct stat status{};
    if (remote == 0 || port_of(socket.get(), getsockname) != port_ || !is_at(socket.get(), host_) ||
        fstat(socket.get(), &status) != 0) {
      continue;
    }
    const std::lock_guard lock(mutex_);
    if (std::ranges::find(open_, remote, &Open::remote_port) != open_.end()) continue;
    const auto since = first_seen_.try_emplace(status.st_ino, Clock::now()).first->second;
    headless[status.st_ino] = since;
    if (seconds_since(since) >= seconds) shutdown(socket.get(), SHUT_RDWR);
  }
  first_seen_ = std::move(headless);
}

void Connections::sweep() {
  if (Clock::now() < next_sweep_) return;
  next_sweep_ = after(0.5);
  if (has_headless(kHalfTheTimeForAHead)) cut_headless(kHalfTheTimeForAHead);
}

bool Connections::has_headless(double seconds) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(open_, [&](const Open& open) {
    return open.remote_port == 0 && seconds_since(open.since) >= seconds;
  });
}

void Connections::close() {
  if (has_headless(0)) cut_headless(0);
  threads_.clear();
}

}  // namespace weightsync::server_side
