// Finds which user of this host owns the other end of a connection.
#pragma once

#include <sys/types.h>

#include <optional>

namespace weightsync {

/// Returns the peer's user, for a Unix socket or a TCP connection within one network namespace.
/// Returns nullopt if the kernel cannot tell: the peer is elsewhere, it has closed its socket, or
/// its user has no id in this process's user namespace.
std::optional<uid_t> peer_user(int socket);

/// Returns whether the kernel's sock_diag knows this end of a TCP connection. A sandbox may lack
/// sock_diag.
bool has_sock_diag(int socket);
/// The fallback of `peer_user` without sock_diag. It reads the list of all sockets in /proc, which
/// is much slower.
std::optional<uid_t> tcp_peer_by_proc(int socket);

}  // namespace weightsync
