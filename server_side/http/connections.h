// The connections of an HTTP server, and the limits on their number, time and memory.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "sync/net/socket.h"

namespace weightsync::server_side {

class Connections;

/// Callers that may use the control routes have a separate memory budget, which others cannot use
/// up.
enum class Caller : uint8_t { kAnyone, kAdmitted };

/// One client's connection. Only its own thread may call these methods.
class Connection {
 public:
  Connection(Connections& all, Socket socket) : all_(all), socket_(std::move(socket)) {}

  /// From now on, `receive` and `send` may wait for the client for this many seconds in total.
  void allow_seconds(double seconds);
  /// `receive` and `send` throw if the client is too slow, or if the server has dropped the
  /// connection. `receive` returns 0 once the client has closed.
  size_t receive(std::span<std::byte> into);
  void send(std::span<const std::byte> bytes);
  /// Ends the reply, and discards what the client still sends, up to `bytes`. Closing with unread
  /// data would reset the connection, and the client could lose the reply.
  void finish(size_t bytes);

  /// Sets how much memory the request holds. Returns false if the server cannot spare that.
  [[nodiscard]] bool hold(Caller caller, size_t bytes);
  /// Counts the request among those that may take long, such as completions. Returns false if half
  /// of the server's connections are such requests already.
  [[nodiscard]] bool begin_long_request();
  /// Asks to keep the connection open after this reply. Returns false if a quarter of the server's
  /// connections are kept already.
  [[nodiscard]] bool keep_open();
  /// Forgets the time and the memory that a kept connection has used so far.
  void reset_usage();
  bool is_server_closing() const;
  int descriptor() const { return socket_.descriptor(); }

 private:
  friend class Connections;
  enum class Wait : uint8_t { kNone, kToReceive, kToSend };

  size_t await_client(Wait wait, const std::function<size_t(Deadline)>& transfer);
  double seconds_waited() const;
  void drop();

  Connections& all_;
  Socket socket_;
  std::thread thread_;
  double may_wait_until_ = 0;  // a limit on `seconds_waited`
  // The server's mutex guards the rest.
  Wait wait_ = Wait::kNone;
  Clock::time_point waits_since_;
  double seconds_waited_before_ = 0;
  size_t bytes_moved_ = 0;
  Caller caller_ = Caller::kAnyone;
  size_t bytes_held_ = 0;  // counted against the budget that connections share
  bool is_long_ = false;
  bool is_kept_ = false;
  bool is_dropped_ = false;
};

/// All connections of one server. One thread accepts, and each connection has its own thread, so
/// that no request waits for another. A connection is either working or waiting for its client.
///
/// When connections or memory run out, the server drops the slowest connection that is waiting for
/// its client. So slow clients cannot keep a fast one out, however many they are. A working
/// connection is never dropped. Nor is a kept connection dropped to admit another, because its
/// client may be sending a call at that moment.
class Connections {
 public:
  /// With a certificate, every connection is encrypted.
  Connections(Fd listening, std::shared_ptr<const Certificate> certificate,
              std::function<void(Connection&)> serve);
  /// Drops the connections that are waiting for their clients, and waits for the working ones.
  ~Connections();

 private:
  friend class Connection;

  void accept_all();
  void admit();
  void run(std::list<Connection>::iterator connection);
  void join_ended();
  /// `await_change` and `drop_slowest` need `mutex_`. `drop_slowest` does nothing while an earlier
  /// drop is still taking effect.
  void await_change(std::unique_lock<std::mutex>& lock);
  void drop_slowest(const std::function<bool(const Connection&)>& among);

  const Fd listening_;
  const std::shared_ptr<const Certificate> certificate_;
  const std::function<void(Connection&)> serve_;
  const size_t most_open_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Connection> open_;
  std::list<Connection> ended_;  // their threads have yet to be joined
  bool is_closing_ = false;
  std::thread accepting_;
};

}  // namespace weightsync::server_side
