// Keeps readers and swaps apart. Every method is thread-safe, and none calls out while it locks.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "sync/deadline.h"
#include "sync/protocol.h"

namespace weightsync::server_side {

class Gate;

/// While it lives, the weights hold still. Any thread may destroy it.
class Pin {
 public:
  ~Pin();
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;

  /// Empty before the first version.
  const std::optional<Version>& version() const { return version_; }

 private:
  friend class Gate;
  Pin(std::shared_ptr<Gate> gate, std::optional<Version> version)
      : gate_(std::move(gate)), version_(std::move(version)) {}

  std::shared_ptr<Gate> gate_;
  std::optional<Version> version_;
  std::thread::id thread_ = std::this_thread::get_id();
};

class Gate : public std::enable_shared_from_this<Gate> {
 public:
  /// A new pin queues behind a waiting swap, unless that could make the swap wait for it forever.
  enum Nesting : uint8_t {
    kByThread,  // it goes ahead if this thread holds a pin
    kNested,    // the caller knows that it is inside another pin
    kOutermost  // the caller knows that it is not, and does not block its thread's other pins
  };

  /// An engine that `is_manual` holds one pin between its calls of `commit`.
  explicit Gate(bool is_manual = false) : is_manual_(is_manual) {}

  /// Null if a swap still holds the gate at the deadline. Throws while the weights are not whole.
  std::unique_ptr<Pin> pin(Nesting nesting, Deadline deadline);

  void require_whole() const;

  /// Turns new pins away, until the deadline at most. Returns how many have been taken since the
  /// last version, not counting nested ones.
  int64_t hold(Deadline deadline);
  /// Lets that count rise to `pins`, and waits for all to end. At the deadline it opens again, and
  /// throws.
  void close(int64_t pins, Deadline deadline);
  /// With the gate closed: the weights are now `version`, and this thread alone may pin them.
  void install(const Version& version);
  void open();
  /// Opens, but refuses pins, with `reason`, until a version is installed.
  void spoil(const std::string& reason);
  /// If the gate is still closed at `deadline`, it counts as spoilt.
  void spoil_at(Deadline deadline);
  /// Fails a `close` that is waiting, and every later one.
  void cancel_swaps();

  struct State {
    std::optional<Version> version;
    bool closed = false;
    bool is_awaited = false;  // a swap waits for pins
    std::string fault;        // empty while the weights are whole
  };
  State state() const;
  /// Whether this thread has installed a version, and not yet opened.
  bool is_swapping_here() const;

 private:
  friend class Pin;
  void release(std::thread::id thread);
  std::string fault() const;
  void throw_if_spoilt() const;
  std::string why_not_closed() const;

  const bool is_manual_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::multiset<std::thread::id> holders_;
  int64_t taken_ = 0;
  int64_t allowed_ = 0;  // while it is held
  Deadline held_until_ = Deadline::min();
  bool swap_waits_ = false;
  bool closed_ = false;
  bool cancelled_ = false;
  std::thread::id swapper_;
  Deadline spoils_at_ = Deadline::max();
  std::string fault_;
  std::optional<Version> version_;
};

}  // namespace weightsync::server_side
