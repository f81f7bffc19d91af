// The engine's side of weightsync. Every method is thread-safe.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "server_side/swapper.h"
#include "sync/json.h"
#include "sync/plan.h"

namespace weightsync::server_side {

struct ReceiverOptions {
  SwapMode swap = SwapMode::kCopy;
  double swap_timeout = 30;             // seconds that a swap waits for pins
  std::string data_host = "127.0.0.1";  // where transports listen
  int data_port = 0;                    // 0 picks one for each session
  LoadRules rules;
};

class Receiver {
 public:
  Receiver(Manifest slots, Host host, ReceiverOptions options);

  Gate& gate() { return *gate_; }

  /// The engine's end of a Control: docs/protocol.md describes the calls.
  Json control(const std::string& call, const Json& body);
  static bool has_call(const std::string& call, bool with_body);

  /// Fails the update in progress, and refuses later ones. The weights stay usable.
  void close();

 private:
  using Call = Json (Receiver::*)(const Json&);
  static const std::map<std::string, Call>& calls(bool with_body);

  Json status(const Json& body);
  Json slots(const Json& body);
  Json open(const Json& body);
  Json attach(const Json& body);
  Json receive(const Json& body);
  Json stage(const Json& body);
  Json commit(const Json& body);
  Json abort(const Json& body);
  Json verify(const Json& body);

  /// Runs a step of an update. A failure ends the session, and says what the engine serves now.
  Json update(const Json& body, const std::function<Json(const Session&, Deadline)>& step);
  std::string serving_sentence() const;
  Deadline pins_by(Deadline deadline) const;

  Slots slots_;
  const ReceiverOptions options_;
  const std::shared_ptr<Gate> gate_ = std::make_shared<Gate>();
  std::shared_ptr<Listener> data_listener_;  // if its port is fixed
  Sessions sessions_;

  std::timed_mutex updating_;
  Swapper swapper_;
  std::vector<std::string> staged_digests_;
  std::atomic<bool> staging_ = false;

  std::mutex mutex_;
  std::vector<std::string> served_digests_;
  std::string served_id_;
  Json last_update_;
  std::string last_error_;
};

}  // namespace weightsync::server_side
