// One process's part of an engine. It takes each step of an update when the lead says so.
#pragma once

#include <map>
#include <mutex>

#include "server_side/service.h"
#include "server_side/swapper.h"

namespace weightsync::server_side {

class Worker final : public Service {
 public:
  struct Options {
    SwapMode swap = SwapMode::kCopy;
    bool is_alone = true;
    std::string data_host;  // where transports listen
    int data_port = 0;      // 0 picks one for each session
  };
  Worker(const Declared& declared, std::shared_ptr<Gate> gate, Options options);

  const Gate& gate() const { return *gate_; }
  const Sessions& sessions() const { return sessions_; }
  SwapMode swap_mode() const { return options_.swap; }

  bool has_call(const std::string& call, bool with_body) const override;
  std::string fault() override { return gate_->state().fault; }

  /// Fails the step in progress, and refuses later updates.
  void interrupt();
  /// Also waits for that step, and drops what is staged.
  void close();

 private:
  using Call = Json (Worker::*)(const Json&);
  static const std::map<std::string, Call>& calls();
  Json answer(const std::string& call, const Json& body) override;

  Json status(const Json& body);
  Json open(const Json& body);
  Json accept(const Json& body);
  Json join(const Json& body);
  Json end(const Json& body);
  Json receive(const Json& body);
  Json stage(const Json& body);
  Json hold(const Json& body);
  Json pause(const Json& body);
  Json swap(const Json& body);
  Json call_off(const Json& body);
  Json hash(const Json& body);

  std::shared_ptr<Session> session_in(const Json& body) const;
  std::unique_lock<std::timed_mutex> lock_by(Deadline deadline);

  Slots slots_;
  const Options options_;
  const std::shared_ptr<Gate> gate_;
  std::shared_ptr<Listener> data_listener_;  // if its port is fixed
  Sessions sessions_;

  std::timed_mutex updating_;
  Swapper swapper_;
};

/// Of the answers to `stage` and `hash`.
std::vector<DigestSum> sums_in(const Json& answer);

}  // namespace weightsync::server_side
