// One process's part of an engine. It takes each step of an update when the lead says so.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "server_side/http/service.h"
#include "server_side/swap/swapper.h"
#include "server_side/worker/peer_export.h"
#include "server_side/worker/probes.h"

namespace weightsync::server_side {

/// How long past a call's deadline a paused worker waits to hear what became of the update.
constexpr std::chrono::seconds kGrace(5);

class Worker final : public Service {
 public:
  struct Options {
    SwapMode swap = SwapMode::kCopy;
    bool is_alone = true;
    std::string data_host;  // where transports listen
    /// 0 picks a port. With none, each session opens its own.
    std::optional<int> data_port;
    std::shared_ptr<const Certificate> certificate;  // with which the data ports encrypt
  };
  Worker(const EngineModel& declared, std::shared_ptr<Gate> gate, Options options);

  const Gate& gate() const { return *gate_; }
  const Sessions& sessions() const { return sessions_; }
  SwapMode swap_mode() const { return options_.swap; }

  bool has_call(const std::string& call, bool with_body) const override;
  std::string fault() override { return gate_->state().fault; }

  bool has_loader() const { return slots_.host().loader.has_value(); }
  void take_over(const Credentials& credentials) { sessions_.take_over(credentials); }
  bool is_previous_overwritten() const { return swapper_.is_previous_overwritten(); }
  /// Ends a `send` to a peer, which would keep an update waiting.
  void cancel_peer_export() { peer_export_.recall(); }
  /// As Swapper::load_with.
  double load_with(const Version& version, const std::function<void()>& load, Deadline deadline);

  /// Fails the step in progress, waits for it, and refuses later updates.
  void close();

 private:
  using Call = Json (Worker::*)(const Json&);
  static const std::map<std::string, Call>& calls();
  Json answer(const std::string& call, const Json& body) override;

  Json status(const Json& body);
  Json open(const Json& body);
  Json accept(const Json& body);
  Json join(const Json& body);
  Json activate(const Json& body);
  Json end(const Json& body);
  Json receive(const Json& body);
  Json stage(const Json& body);
  Json pause(const Json& body);
  Json swap_in(const Json& body);
  Json resume(const Json& body);
  Json abort_update(const Json& body);
  Json hash(const Json& body);
  Json release(const Json& body);
  Json retire(const Json& body);
  Json restage(const Json& body);
  Json leave(const Json& body);
  Json lend(const Json& body);
  Json send(const Json& body);
  Json probe(const Json& body);

  void cut_off();
  std::shared_ptr<Session> session_in(const Json& body) const;
  std::unique_lock<std::timed_mutex> lock_by(Deadline deadline);
  /// Refuses a step of an update that is over: after a stall, calls run in any order.
  std::unique_lock<std::timed_mutex> begin_step(const Json& body);
  /// Its word is due by then, or the weights count as spoilt.
  void await_coordinator(Deadline deadline);

  Slots slots_;
  const Options options_;
  const std::shared_ptr<Gate> gate_;
  std::shared_ptr<Listener> data_listener_;  // unless the receiver does not listen
  std::optional<Probes> probes_;             // likewise
  Sessions sessions_;
  PeerExport peer_export_;

  std::atomic<uint64_t> last_aborted_ = 0;  // the lead numbers its attempts
  std::timed_mutex updating_;
  std::atomic<uint64_t> attempt_ = 0;
  bool follows_session_ = false;  // in this attempt
  Swapper swapper_;
};

/// Of the answers to `stage` and `hash`.
std::vector<DigestSum> sums_in(const Json& answer);

}  // namespace weightsync::server_side
