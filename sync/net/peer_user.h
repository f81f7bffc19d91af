// Which user of this host owns the other end of a connection.
#pragma once

#include <sys/types.h>

#include <optional>

namespace weightsync {

/// For a Unix socket, or a TCP connection within one network namespace. It returns nothing if the
/// kernel cannot tell: the peer is elsewhere, it has closed its socket, or its user has no id in
/// this process's user namespace.
std::optional<uid_t> peer_user(int socket);

/// Whether the kernel's sock_diag knows this end of a TCP connection. A sandbox may have none.
bool has_sock_diag(int socket);
/// What `peer_user` falls back on then. It reads the list of all sockets, which is much slower.
std::optional<uid_t> tcp_peer_by_proc(int socket);

}  // namespace weightsync
