// Sends and receives length-prefixed JSON messages over a socket.
#pragma once

#include "sync/base/json.h"
#include "sync/net/message_limit.h"
#include "sync/net/socket.h"

namespace weightsync {

inline void send_json(Socket& socket, const Json& message, Deadline deadline) {
  const std::string text = dump_json(message);
  socket.send_value(text.size(), deadline);
  socket.send(std::as_bytes(std::span(text)), {}, deadline);
}

/// Error messages begin with `what`.
inline Json receive_json(Socket& socket, std::string_view what, Deadline deadline) {
  const auto size = socket.receive_value<size_t>(deadline);
  if (size > kLargestControlMessage) throw Error(cat(what, " is over 128 MiB"));
  std::string text(size, '\0');
  socket.receive(std::as_writable_bytes(std::span(text)), deadline);
  return parse_json(text, what);
}

}  // namespace weightsync
