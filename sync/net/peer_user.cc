#include "sync/net/peer_user.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>

#include <array>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <sstream>

#include "sync/base/fd.h"

// A socket that its process has closed stays in the kernel's tables for a while, as root's. So an
// entry counts only while it has an inode.
namespace weightsync {
namespace {

// An address and a port in network byte order. An IPv4 address is mapped into IPv6.
struct IpEndpoint {
  std::array<uint32_t, 4> words{};
  uint16_t port = 0;

  bool is_v4() const { return words[0] == 0 && words[1] == 0 && words[2] == htonl(0xffff); }
};

std::optional<IpEndpoint> endpoint_of(int socket, decltype(getpeername) ask) {
  sockaddr_in6 ipv6{};
  socklen_t size = sizeof ipv6;
  if (ask(socket, reinterpret_cast<sockaddr*>(&ipv6), &size) != 0) return std::nullopt;
  if (ipv6.sin6_family == AF_INET) {
    sockaddr_in ipv4{};
    std::memcpy(&ipv4, &ipv6, sizeof ipv4);
    return IpEndpoint{{0, 0, htonl(0xffff), ipv4.sin_addr.s_addr}, ipv4.sin_port};
  }
  if (ipv6.sin6_family != AF_INET6) return std::nullopt;
  IpEndpoint endpoint{.port = ipv6.sin6_port};
  std::memcpy(endpoint.words.data(), &ipv6.sin6_addr, sizeof endpoint.words);
  return endpoint;
}

std::string as_in_proc(const IpEndpoint& endpoint, bool as_v4) {
  std::ostringstream text;
  text << std::hex << std::uppercase << std::setfill('0');
  for (size_t i = as_v4 ? 3 : 0; i < endpoint.words.size(); ++i)
    text << std::setw(8) << endpoint.words[i];
  text << ':' << std::setw(4) << ntohs(endpoint.port);
  return text.str();
}

std::optional<uid_t> owner_in_table(const char* path, const std::string& from,
                                    const std::string& to) {
  const std::string ends = " " + from + " " + to + " ";
  std::ifstream table(path);
  for (std::string line; std::getline(table, line);) {
    const size_t at = line.find(ends);
    if (at == std::string::npos) continue;
    std::istringstream fields(line.substr(at + ends.size()));
    std::string other;
    uid_t user = 0;
    uint64_t inode = 0;
    // The columns are the state, queues, timer, retransmissions, user, probes and inode.
    if (fields >> other >> other >> other >> other >> user >> other >> inode && inode != 0)
      return user;
  }
  return std::nullopt;
}

// A user namespace shows all users that it does not map as the overflow uid, so that id may not
// identify one user.
bool may_be_unmapped_user(uid_t user) {
  uid_t overflow = 65534;
  std::ifstream("/proc/sys/kernel/overflowuid") >> overflow;
  if (user != overflow) return false;
  uint64_t inside = 0;
  uint64_t outside = 0;
  uint64_t count = 0;
  std::ifstream("/proc/self/uid_map") >> inside >> outside >> count;
  return count != UINT32_MAX;
}

// Returns the owner of the socket at `from` that is connected to `to`.
std::optional<uid_t> owner_by_sock_diag(const std::optional<IpEndpoint>& from,
                                        const std::optional<IpEndpoint>& to) {
  const Fd netlink(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!from || !to || !netlink) return std::nullopt;
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header = {sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST};
  request.body.sdiag_family = from->is_v4() ? AF_INET : AF_INET6;
  request.body.sdiag_protocol = IPPROTO_TCP;
  request.body.idiag_states = ~0U;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = from->port;
  id.idiag_dport = to->port;
  const int first = from->is_v4() ? 3 : 0;
  std::copy(from->words.begin() + first, from->words.end(), id.idiag_src);
  std::copy(to->words.begin() + first, to->words.end(), id.idiag_dst);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  // The kernel answers within `send`. With no such connection, it may answer with a socket that
  // listens on that port, which has no remote port.
  const bool is_found = send(netlink.get(), &request, sizeof request, 0) == sizeof request &&
                        recv(netlink.get(), &reply, sizeof reply, MSG_DONTWAIT) == sizeof reply &&
                        reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
                        reply.body.id.idiag_dport == to->port && reply.body.idiag_inode != 0;
  return is_found ? std::optional(reply.body.idiag_uid) : std::nullopt;
}

}  // namespace

bool has_sock_diag(int socket) {
  return owner_by_sock_diag(endpoint_of(socket, getsockname), endpoint_of(socket, getpeername))
      .has_value();
}

std::optional<uid_t> tcp_peer_by_proc(int socket) {
  constexpr int kTries = 3;  // a table that changes while it is read may skip a line
  const auto peer = endpoint_of(socket, getpeername);
  const auto own = endpoint_of(socket, getsockname);
  for (int tries = 0; peer && own && tries < kTries; ++tries) {
    for (const bool as_v4 : {true, false}) {
      if (as_v4 && !peer->is_v4()) continue;
      const char* path = as_v4 ? "/proc/thread-self/net/tcp" : "/proc/thread-self/net/tcp6";
      if (const auto user = owner_in_table(path, as_in_proc(*peer, as_v4), as_in_proc(*own, as_v4)))
        return user;
    }
  }
  return std::nullopt;
}

std::optional<uid_t> peer_user(int socket) {
  if (endpoint_of(socket, getsockname)) {
    auto user =
        owner_by_sock_diag(endpoint_of(socket, getpeername), endpoint_of(socket, getsockname));
    if (!user && !has_sock_diag(socket)) user = tcp_peer_by_proc(socket);
    return user && may_be_unmapped_user(*user) ? std::nullopt : user;
  }
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  // Only a process of the same user may be signalled, whatever the namespace shows.
  if (may_be_unmapped_user(peer.uid) && (peer.pid <= 0 || kill(peer.pid, 0) != 0))
    return std::nullopt;
  return peer.uid;
}

}  // namespace weightsync
