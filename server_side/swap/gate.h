// Keeps readers and swaps apart. Every method is thread-safe, and none calls out while it locks.
//
// An engine's workers take the same pins, though not at the same moments. Their gates count them,
// granted or refused, and close at one count: a worker that stopped short of another would leave it
// waiting in a collective, under its pin.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "sync/base/deadline.h"
#include "sync/protocol/version.h"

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
  void require_whole() const;

 private:
  friend class Gate;
  Pin(std::shared_ptr<Gate> gate, std::optional<Version> version, std::string fault)
      : gate_(std::move(gate)), version_(std::move(version)), fault_(std::move(fault)) {}

  std::shared_ptr<Gate> gate_;
  std::optional<Version> version_;
  std::string fault_;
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
  /// Likewise, but it leaves that check to the caller.
  std::unique_ptr<Pin> pin_as_they_are(Nesting nesting, Deadline deadline);

  /// Lets the count rise to `pins`, if given, turns later ones away, and waits for all to end. It
  /// returns the count. If that has passed `pins`, it returns at once and is not closed, but goes
  /// on turning pins away. At the deadline it opens again, and throws.
  int64_t close(std::optional<int64_t> pins, Deadline deadline);
  /// With the gate closed: the weights are now `version`. Only `hook`, which must not throw, may
  /// pin them yet.
  void install(const Version& version, const std::function<void()>& hook);
  void open();
  /// Opens, but refuses pins, with `reason`, until a version is installed.
  void invalidate(const std::string& reason);
  /// If the gate is still closed at `deadline`, it counts as spoilt from then on.
  void invalidate_at(Deadline deadline);
  /// Stops that timer. Throws if it has run out since the gate closed, as pins have gone by then.
  void claim();
  /// Fails a `close` that is waiting.
  void interrupt();
  /// And every later one.
  void cancel_swaps();

  struct State {
    std::optional<Version> version;
    bool closed = false;
    bool is_awaited = false;  // a swap waits for pins
    std::string fault;        // empty while the weights are whole
  };
  State state() const;
  bool is_in_hook() const;

 private:
  friend class Pin;
  void release(std::thread::id thread);
  std::string fault() const;
  /// Makes a fault that is due to `invalidate_at` last.
  void settle();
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
  bool has_expired_ = false;
  bool interrupted_ = false;
  bool cancelled_ = false;
  std::thread::id hook_;
  Deadline invalid_at_ = Deadline::max();
  std::string fault_;
  std::optional<Version> version_;
};

/// Throws, unless `fault` is empty.
void require_whole(const std::string& fault);

}  // namespace weightsync::server_side
