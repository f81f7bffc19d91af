// The engine's side of weightsync, with no framework. docs/cpp.md is its manual.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "weightsync/error.h"
#include "weightsync/tensor.h"

namespace weightsync {

/// Memory of the engine's that holds a tensor, or a region of one.
struct Slot {
  std::string name;              // as in a checkpoint
  Shape shape;                   // of the whole tensor
  std::optional<Region> region;  // by default, all of it
  std::optional<DType> dtype;    // it must be given
  Device device;
  void* address = nullptr;  // of the region's first element
  Shape strides;            // in elements; by default the region is packed, in row-major order
};

/// This receiver's place among those of one engine, which commit together.
struct Workers {
  int rank = 0;
  int count = 1;
  std::string name;     // by which they find each other; by default, their `listen` address
  double timeout = 60;  // seconds for which they wait for each other
};

enum class SwapMode : uint8_t { kFlip, kCopy, kInPlace };

struct ReceiverOptions {
  std::string listen = "127.0.0.1:8001";
  int data_port = 0;
  std::string token;
  bool insecure = false;
  std::optional<SwapMode> swap;
  double swap_timeout = 30;
  bool manual_commit = false;
  Workers workers;
  /// Runs on a thread of weightsync's, and may do so before the constructor has returned.
  std::function<void(int64_t step)> on_commit;
  bool wait_for_version = false;  // /ready fails until the first
  std::string certificate;        // these two are PEM files, for HTTPS
  std::string private_key;
};

/// While it or a copy of it lives, the weights hold still. Any thread may destroy it.
class Pin {
 public:
  /// Both are empty before the first version.
  std::optional<int64_t> version() const { return version_; }
  std::optional<std::string> version_id() const { return version_id_; }

 private:
  friend class Receiver;
  Pin() = default;

  std::shared_ptr<void> held_;
  std::optional<int64_t> version_;
  std::optional<std::string> version_id_;
};

namespace server_side {
class Receiver;
}

/// Every method is thread-safe, and throws Error.
class WEIGHTSYNC_API Receiver {
 public:
  /// The slots' memory must stay until the receiver is closed. With several workers, it returns
  /// once all have made this call.
  explicit Receiver(const std::vector<Slot>& slots, const ReceiverOptions& options = {});
  /// Closes it.
  virtual ~Receiver();
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;

  /// The engine's, on every worker.
  std::string url() const;
  /// Both are empty before the first version.
  std::optional<int64_t> version() const;
  std::optional<std::string> version_id() const;

  /// It waits for a swap, unless this thread has made a pin that is still open.
  [[nodiscard]] Pin pin();

  /// These two are for `manual_commit`. Whether a version waits for `commit`.
  bool staged() const;
  /// Swaps to that version, if there is one, and says whether it did.
  bool commit();

  /// On worker 0: goes back to the previous version, and returns its step.
  int64_t rollback();

  /// On worker 0: frees the memory that all workers keep for the next version.
  void release();

  /// Stops taking versions. The slots keep the one that they have.
  void close();

 protected:
  explicit Receiver(std::shared_ptr<server_side::Receiver> core) : core_(std::move(core)) {}

 private:
  std::shared_ptr<server_side::Receiver> core_;
};

}  // namespace weightsync
