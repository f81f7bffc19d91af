// The threads of an HTTP server's connections, and the limits on them. cpp-httplib has no deadline
// for a request's head, and shows no connection's socket, so those are found by the server's port.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <list>
#include <map>

#include "sync/deadline.h"

namespace weightsync::server_side {

/// With a fixed pool, slow completions could take every thread and keep a commit out.
class Connections {
 public:
  /// Before the first connection.
  void set_address(const std::string& numeric_host, int port) {
    host_ = numeric_host;
    port_ = port;
  }

  /// These three are for the thread that accepts. This one waits while too many are open.
  void serve(const std::function<void()>& task);
  /// Cuts those whose head is overdue.
  void sweep();
  /// Cuts those that have sent no head, and waits for the rest.
  void close();

  /// On a connection's own thread, once its head has come.
  void note_head(int remote_port);
  /// Whether requests that can wait should be turned away. Any thread may ask.
  bool is_busy() const;

  static constexpr size_t kBusy = 256;

 private:
  struct Open {
    Clock::time_point since = Clock::now();
    std::thread::id thread;
    int remote_port = 0;  // once its head has come
  };
  bool has_headless(double seconds) const;
  void cut_headless(double seconds);

  std::string host_;
  int port_ = 0;
  std::map<uint64_t, Clock::time_point> first_seen_;  // headless sockets, by their inodes
  Deadline next_sweep_;
  mutable std::mutex mutex_;
  std::condition_variable ended_;
  std::list<Open> open_;
  std::list<std::future<void>> threads_;
};

}  // namespace weightsync::server_side
