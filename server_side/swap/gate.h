// The gate that keeps the engine's readers (pins) and swaps of its weights apart.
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

/// While a Pin lives, the weights do not change. Any thread may destroy it.
class Pin {
 public:
  ~Pin();
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;

  /// Empty before the first version.
  const std::optional<Version>& version() const { return version_; }
  /// Throws if the weights were invalid when the pin was taken.
  void require_valid_weights() const;

 private:
  friend class Gate;
  Pin(std::shared_ptr<Gate> gate, std::optional<Version> version, std::string fault)
      : gate_(std::move(gate)), version_(std::move(version)), fault_(std::move(fault)) {}

  std::shared_ptr<Gate> gate_;
  std::optional<Version> version_;
  std::string fault_;
  std::thread::id thread_ = std::this_thread::get_id();
};

/// A reader-writer lock over the weights. Every method is thread-safe, and none runs a callback
/// while it holds the mutex.
///
/// States:
/// - Open: pins are granted.
/// - Draining: `close` waits for the open pins to end. A new pin waits, unless it is nested or the
///   count is still below the target.
/// - Closed: a swap may change the weights. Only the hook of `install` may pin them.
/// - Invalid: the gate is open, but the weights may be a mix of two versions. `pin` throws until a
///   version is installed.
///
/// An engine's workers take the same pins, though not at the same moments. Each gate counts its
/// pins, including those refused for invalid weights, and all gates close at the same count. A
/// worker that stopped at a lower count would leave another worker waiting in a collective, with
/// its pin open.
class Gate : public std::enable_shared_from_this<Gate> {
 public:
  /// A new pin queues behind a waiting swap, unless it is nested in another pin, which would
  /// deadlock. This says how the gate decides whether a pin is nested.
  enum Nesting : uint8_t {
    kByThread,  // it is nested if this thread holds a pin
    kNested,    // the caller knows that it is inside another pin
    kOutermost  // the caller knows that it is not, and does not block its thread's other pins
  };

  /// `is_manual` is for an engine with manual_commit, which holds one pin between its commits.
  explicit Gate(bool is_manual = false) : is_manual_(is_manual) {}

  /// Returns null if a swap still blocks the gate at the deadline. Throws if the weights are
  /// invalid.
  std::unique_ptr<Pin> pin(Nesting nesting, Deadline deadline);
  /// Like `pin`, but leaves the check for invalid weights to the caller.
  std::unique_ptr<Pin> pin_unchecked(Nesting nesting, Deadline deadline);

  /// Closes the gate and returns the pin count. It grants pins until the count reaches `pins`, if
  /// given, blocks later pins, and waits for the open ones to end. If the count has passed `pins`,
  /// it returns at once without closing, but keeps blocking new pins. At the deadline it reopens
  /// the gate and throws. So it does once `is_abandoned`, which it polls while it waits, is true.
  int64_t close(std::optional<int64_t> pins, Deadline deadline,
                const std::function<bool()>& is_abandoned = nullptr);
  /// Records that the weights are now `version`, and runs `hook`. The gate must be closed. The hook
  /// may pin the weights, and must not throw.
  void install(const Version& version, const std::function<void()>& hook);
  void open();
  /// Opens the gate, but refuses pins with `reason` until a version is installed.
  void invalidate(const std::string& reason);
  /// Starts a timer: if the gate is still closed at `deadline`, the weights become invalid.
  void invalidate_at(Deadline deadline);
  /// Stops that timer. Throws if it has expired since the gate closed, because the gate has stopped
  /// blocking pins by then.
  void stop_timer();
  /// Records that a sender has renewed the deadline of its update.
  void note_renewal() { renewed_.note(); }
  /// Whether a swap is draining, or its deadline is being renewed. It then has a timeout of its
  /// own, so a pin may go on waiting.
  bool has_live_swap() const;
  /// Fails a `close` that is waiting.
  void interrupt();
  /// Fails a `close` that is waiting, and every later `close`.
  void cancel_swaps();

  struct State {
    std::optional<Version> version;
    bool closed = false;
    bool swap_waits = false;  // a swap is waiting for pins to end
    bool has_pins = false;
    std::string fault;  // why the weights are invalid; empty while they are valid
    int64_t pin_count = 0;
  };
  State state() const;
  bool is_in_hook() const;

 private:
  friend class Pin;
  void release(std::thread::id thread);
  std::string fault() const;
  /// Stops the timer of `invalidate_at`. If it has expired, stores that as the lasting fault.
  void settle_timer();
  std::string why_not_closed() const;

  const bool is_manual_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::multiset<std::thread::id> holders_;
  int64_t pin_count_ = 0;
  int64_t target_count_ = 0;  // while draining, pins are granted up to this count
  Deadline blocks_pins_until_ = Deadline::min();
  bool swap_waits_ = false;
  bool closed_ = false;
  bool has_expired_ = false;
  bool interrupted_ = false;
  bool cancelled_ = false;
  std::thread::id hook_thread_;
  Deadline invalid_at_ = Deadline::max();
  std::string fault_;
  std::optional<Version> version_;
  LastProgress renewed_;
};

/// Throws an error about invalid weights, unless `fault` is empty.
void require_valid_weights(const std::string& fault);

}  // namespace weightsync::server_side
