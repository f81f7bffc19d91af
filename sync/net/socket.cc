#include "sync/net/socket.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cmath>
#include <cstring>
#include <memory>

#include "sync/base/error.h"
#include "sync/base/interrupt.h"
#include "sync/net/peer_user.h"

namespace weightsync {
namespace {

constexpr int kStream = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;
constexpr int kBacklog = 1024;
constexpr const char* kNoDescriptors =
    "this process has run out of file descriptors. Raise its limit, as with ulimit -n";

// Returns the index of an entry that has an event.
size_t await_any(std::span<pollfd> entries, Deadline deadline) {
  while (true) {
    const double left = seconds_until(deadline);
    const double slice = std::min(seconds_until(next_check(deadline)), 3600.0);
    const int ready =
        poll(entries.data(), entries.size(), static_cast<int>(std::ceil(slice * 1000)));
    if (ready > 0) return std::ranges::find_if(entries, &pollfd::revents) - entries.begin();
    if (ready < 0 && errno != EINTR) throw system_failure("cannot poll a socket");
    if (left == 0) throw Error("timed out");
    check_interrupt();
  }
}

void await(const Fd& fd, short events, Deadline deadline) {
  pollfd entry{fd.get(), static_cast<short>(events | POLLRDHUP), 0};
  await_any({&entry, 1}, deadline);
  // A TCP peer that has shut down but not yet closed will never read, so a send would wait forever.
  if (entry.revents == POLLRDHUP) throw Error("the connection was closed");
}

// Converts the result of a non-blocking read or write. `events` is what to poll for before a retry.
IoResult outcome_of(ssize_t moved, short events) {
  if (moved > 0) return {static_cast<size_t>(moved)};
  if (moved == 0 || errno == EPIPE || errno == ECONNRESET) return {};
  if (errno != EAGAIN && errno != EINTR) throw system_failure("the connection failed");
  return {0, events};
}

// Repeats an attempt until it has moved some bytes, or the peer has closed.
template <typename Attempt>
size_t transfer_or_end(const Fd& fd, Deadline deadline, const Attempt& attempt) {
  while (true) {
    const IoResult outcome = attempt();
    if (outcome.awaits == 0) return outcome.size;
    await(fd, outcome.awaits, deadline);
  }
}

template <typename Attempt>
size_t transfer(const Fd& fd, Deadline deadline, const Attempt& attempt) {
  const size_t size = transfer_or_end(fd, deadline, attempt);
  if (size == 0) throw Error("the connection was closed");
  return size;
}

struct LocalAddress {
  explicit LocalAddress(const std::string& name) {
    const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
    size = offsetof(sockaddr_un, sun_path) + 1 + length;
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{AF_UNIX, {}};
  socklen_t size;
};

std::shared_ptr<addrinfo> resolve(const std::string& host, const std::string& port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), port.c_str(), &hints, &found);
  if (status != 0)
    throw ConnectionRefused(Error(cat("cannot resolve ", host, ": ", gai_strerror(status))));
  return {found, freeaddrinfo};
}

// TCP_NODELAY has no effect on a local socket.
void set_no_delay(const Fd& fd) {
  const int on = 1;
  setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

// Sets errno when it fails.
bool connect_to(const Fd& fd, const sockaddr* address, socklen_t size, Deadline deadline) {
  if (!fd) return false;
  if (connect(fd.get(), address, size) == 0) return true;
  if (errno != EINPROGRESS) return false;
  await(fd, POLLOUT, deadline);
  int code = 0;
  socklen_t length = sizeof code;
  getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &code, &length);
  errno = code;
  return code == 0;
}

std::string numeric_text(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

// `query` is getsockname or getpeername.
std::string address_of(const Fd& fd, int (*query)(int, sockaddr*, socklen_t*)) {
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  if (query(fd.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0)
    throw system_failure("cannot learn a socket's address");
  return numeric_text(reinterpret_cast<sockaddr*>(&address), size);
}

// A message with one byte of data and space for one descriptor.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

std::string key_as_sent(std::string key) {
  key.resize(kKeyBytes);
  return key;
}

Socket Socket::dial_local(const std::string& name, const std::string& key, Deadline deadline) {
  Fd fd(::socket(AF_UNIX, kStream, 0));
  const LocalAddress address(name);
  if (!connect_to(fd, address.get(), address.size, deadline)) {
    throw system_failure("cannot reach a local socket, as happens across hosts and containers");
  }
  Socket socket(std::move(fd));
  socket.send_key(key, deadline);
  return socket;
}

Socket Socket::dial_tcp(const std::string& host, const std::string& port, const std::string& key,
                        Deadline deadline, const std::optional<std::string>& certified_host) {
  Socket socket = connect(host, port.substr(0, port.find(kEncryptedPort)), deadline);
  if (port.ends_with(kEncryptedPort)) socket.encrypt(certified_host.value_or(host), deadline);
  socket.send_key(key, deadline);
  return socket;
}

Socket Socket::connect(const std::string& host, const std::string& port, Deadline deadline) {
  const auto found = resolve(host, port);
  for (const addrinfo* entry = found.get();; entry = entry->ai_next) {
    Fd fd(socket(entry->ai_family, kStream, 0));
    if (!fd && errno == EMFILE) throw Error(kNoDescriptors);
    if (connect_to(fd, entry->ai_addr, entry->ai_addrlen, deadline)) {
      set_no_delay(fd);
      return Socket(std::move(fd));
    }
    if (entry->ai_next == nullptr)
      throw ConnectionRefused(system_failure("cannot connect to ", host, " port ", port));
  }
}

void Socket::encrypt(const std::string& host, Deadline deadline) {
  tls_ = tls_client(fd_.get(), host);
  while (const short awaits = tls_->handshake()) await(fd_, awaits, deadline);
}

void Socket::encrypt(const Certificate& certificate, Deadline deadline) {
  tls_ = certificate.connect(fd_.get());
  while (const short awaits = tls_->handshake()) await(fd_, awaits, deadline);
}

void Socket::send_key(const std::string& key, Deadline deadline) {
  const std::string sent = key_as_sent(key);
  send(std::as_bytes(std::span(sent)), {}, deadline);
}

std::optional<Socket> Socket::accept(const Fd& listening, const Certificate* certificate) {
  Fd fd(accept4(listening.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!fd && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) return std::nullopt;
  if (!fd && errno == EMFILE) throw Error(kNoDescriptors);
  if (!fd) throw system_failure("cannot accept a connection");
  set_no_delay(fd);
  Socket socket(std::move(fd));
  if (certificate != nullptr) socket.tls_ = certificate->serve(socket.descriptor());
  return socket;
}

void Socket::send(std::span<const std::byte> head, std::span<const std::byte> body,
                  Deadline deadline) {
  while (!head.empty() || !body.empty()) {
    const size_t sent = transfer(fd_, deadline, [&] {
      if (tls_) return head.empty() ? tls_->write(body, false) : tls_->write(head, !body.empty());
      std::array<iovec, 2> parts{{{const_cast<std::byte*>(head.data()), head.size()},
                                  {const_cast<std::byte*>(body.data()), body.size()}}};
      msghdr message{};
      message.msg_iov = parts.data();
      message.msg_iovlen = parts.size();
      return outcome_of(sendmsg(fd_.get(), &message, MSG_NOSIGNAL), POLLOUT);
    });
    const size_t head_bytes = std::min(sent, head.size());
    head = head.subspan(head_bytes);
    body = body.subspan(sent - head_bytes);
  }
}

IoResult Socket::try_receive(std::span<std::byte> into) {
  return tls_ ? tls_->read(into) : outcome_of(recv(fd_.get(), into.data(), into.size(), 0), POLLIN);
}

void Socket::receive(std::span<std::byte> into, Deadline deadline) {
  while (!into.empty())
    into = into.subspan(transfer(fd_, deadline, [&] { return try_receive(into); }));
}

size_t Socket::receive_some(std::span<std::byte> into, Deadline deadline) {
  return transfer_or_end(fd_, deadline, [&] { return try_receive(into); });
}

Socket& Socket::await_readable(std::span<Socket* const> sockets, Deadline deadline) {
  if (sockets.size() == 1) return *sockets.front();  // the read that follows waits just as well
  std::vector<pollfd> entries;
  entries.reserve(sockets.size());
  for (const Socket* socket : sockets) entries.push_back({socket->descriptor(), POLLIN, 0});
  return *sockets[await_any(entries, deadline)];
}

size_t Socket::receive_ready(std::span<std::byte> into) {
  size_t size = 0;
  while (size < into.size()) {
    const size_t more = try_receive(into.subspan(size)).size;
    if (more == 0) break;
    size += more;
  }
  return size;
}

void Socket::send_descriptor(const Fd& fd, Deadline deadline) {
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = fd.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  transfer(fd_, deadline,
           [&] { return outcome_of(sendmsg(fd_.get(), &message.header, MSG_NOSIGNAL), POLLOUT); });
}

Fd Socket::receive_descriptor(Deadline deadline) {
  DescriptorMessage message;
  transfer(fd_, deadline, [&] {
    return outcome_of(recvmsg(fd_.get(), &message.header, MSG_CMSG_CLOEXEC), POLLIN);
  });
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) {
    throw Error("no file descriptor arrived. Has this process run out of them?");
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  return Fd(number);
}

bool Socket::leads_to_same_user() const {
  return peer_user(fd_.get()) == geteuid();
}

bool Socket::is_local() const {
  int family = 0;
  socklen_t size = sizeof family;
  return getsockopt(fd_.get(), SOL_SOCKET, SO_DOMAIN, &family, &size) == 0 && family == AF_UNIX;
}

std::string Socket::own_address() const {
  return address_of(fd_, getsockname);
}

std::string Socket::peer_address() const {
  return address_of(fd_, getpeername);
}

void Socket::keep_alive() {
  const auto set = [&](int level, int option, int value) {
    setsockopt(fd_.get(), level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_KEEPCNT, 10);
}

bool Socket::connected() const {
  pollfd entry{fd_.get(), POLLRDHUP, 0};
  return poll(&entry, 1, 0) <= 0;
}

void Socket::await_closing() const {
  pollfd entry{fd_.get(), POLLRDHUP, 0};
  while (poll(&entry, 1, -1) < 0 && errno == EINTR) {
  }
}

void Socket::end_sending() {
  if (tls_) tls_->end_writing();
  shutdown(fd_.get(), SHUT_WR);
}

void Socket::shut_down() {
  shutdown(fd_.get(), SHUT_RDWR);
}

Fd listen_local(const std::string& name) {
  Fd fd(socket(AF_UNIX, kStream, 0));
  const LocalAddress address(name);
  if (!fd || bind(fd.get(), address.get(), address.size) != 0 || listen(fd.get(), kBacklog) != 0) {
    throw system_failure("cannot listen on a local socket");
  }
  return fd;
}

Fd listen_tcp(const std::string& host, int port) {
  const auto found = resolve(host, std::to_string(port));
  Fd fd(socket(found->ai_family, kStream, 0));
  const int on = 1;  // an engine that restarts gets its port back at once
  const int off = 0;
  if (fd && found->ai_family == AF_INET6)
    setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  const bool listens = fd && setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
                       bind(fd.get(), found->ai_addr, found->ai_addrlen) == 0 &&
                       listen(fd.get(), kBacklog) == 0;
  return listens ? std::move(fd) : Fd();
}

int port_of(const Fd& listening) {
  sockaddr_in6 address{};  // IPv4 has its port in the same place
  socklen_t size = sizeof address;
  if (getsockname(listening.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0)
    throw system_failure("cannot learn a socket's port");
  return ntohs(address.sin6_port);
}

std::string numeric_address(const std::string& host) {
  std::vector<std::string> all;
  const auto found = resolve(host, "0");
  for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
    all.push_back(numeric_text(entry->ai_addr, entry->ai_addrlen));
  }
  return std::ranges::min(all, {}, [](const std::string& numeric) {
    return std::pair(!is_loopback(numeric), numeric.find(':') != std::string::npos);
  });
}

std::vector<std::string> own_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw system_failure("cannot list this host's addresses");
  const std::shared_ptr<ifaddrs> owner(first, freeifaddrs);
  std::vector<std::string> addresses;
  for (const auto& [family, size] :
       {std::pair(AF_INET, sizeof(sockaddr_in)), {AF_INET6, sizeof(sockaddr_in6)}}) {
    for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != family) continue;
      const std::string address = numeric_text(each->ifa_addr, size);
      if (!is_loopback(address) && !address.starts_with("fe80:")) addresses.push_back(address);
    }
  }
  return addresses;
}

bool is_loopback(std::string_view numeric) {
  return numeric.starts_with("127.") || numeric == "::1";
}

}  // namespace weightsync
