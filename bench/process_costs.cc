#include "bench/process_costs.h"

#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <ctime>
#include <filesystem>
#include <mutex>

// The linker's option --wrap sends the core's calls through the `counted` functions.
extern "C" {
ssize_t real_send(int fd, const msghdr* message, int flags) asm("__real_sendmsg");
ssize_t real_receive(int fd, void* into, size_t size, int flags) asm("__real_recv");
ssize_t counted_send(int fd, const msghdr* message, int flags) asm("__wrap_sendmsg");
ssize_t counted_receive(int fd, void* into, size_t size, int flags) asm("__wrap_recv");
}

namespace weightsync {
namespace {

std::mutex mutex;
Traffic totals;
int control_port = 0;
bool has_sent = false;

ssize_t count(int fd, ssize_t bytes, bool is_sent) {
  if (bytes <= 0) return bytes;
  sockaddr_in peer{};
  socklen_t size = sizeof peer;
  getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size);
  const std::lock_guard lock(mutex);
  if (peer.sin_family != AF_UNIX) {
    (ntohs(peer.sin_port) == control_port ? totals.call_bytes : totals.data_bytes) += bytes;
    return bytes;
  }
  totals.collective_bytes += bytes;
  if (has_sent && !is_sent) ++totals.rounds;
  has_sent = is_sent;
  return bytes;
}

}  // namespace

void set_control_port(int port) {
  const std::lock_guard lock(mutex);
  control_port = port;
}

Traffic traffic() {
  const std::lock_guard lock(mutex);
  return totals;
}

std::set<std::string> names_in(const std::string& folder) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    names.insert(entry.path().filename());
  return names;
}

double cpu_seconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

int64_t peak_memory() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

}  // namespace weightsync

ssize_t counted_send(int fd, const msghdr* message, int flags) {
  return weightsync::count(fd, real_send(fd, message, flags), true);
}

ssize_t counted_receive(int fd, void* into, size_t size, int flags) {
  return weightsync::count(fd, real_receive(fd, into, size, flags), false);
}
