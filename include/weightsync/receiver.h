// The engine's side of weightsync, independent of any framework. See docs/cpp.md.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "weightsync/error.h"
#include "weightsync/tensor.h"

namespace weightsync {

/// A piece of the engine's memory that holds a tensor, or a region of one.
struct Slot {
  std::string name;              // as in a checkpoint
  Shape shape;                   // of the whole tensor
  std::optional<Region> region;  // by default, the whole tensor
  std::optional<DType> dtype;    // required
  Device device;
  void* address = nullptr;  // of the region's first element
  Shape strides;            // in elements; by default the region is packed, in row-major order
};

/// This receiver's place among the workers of one engine, which all commit together.
struct Workers {
  int rank = 0;
  int count = 1;
  std::string name;     // the workers find each other by it; by default, their `listen` address
  double timeout = 60;  // how many seconds the workers wait for each other
  /// For workers on several hosts: the "host:port" at which worker 0 waits for the others.
  std::string address;
};

enum class SwapMode : uint8_t { kFlip, kCopy, kInPlace };

struct ReceiverOptions {
  std::string listen = "127.0.0.1:8001";
  int data_port = 0;
  std::string token;
  bool insecure = false;
  std::optional<SwapMode> swap;
  std::optional<double> swap_timeout;  // by default, the publisher's drain_timeout
  bool manual_commit = false;
  Workers workers;
  /// Runs after each swap, on a thread of weightsync's, possibly before the constructor returns.
  std::function<void(int64_t step)> on_commit;
  bool wait_for_version = false;  // /ready fails until the first version
  std::string certificate;        // a PEM file for HTTPS, as is `private_key`
  std::string private_key;
  /// The host at which trainers dial this worker's data port. By default it is the host in the
  /// engine's URL, or on another host than worker 0's, the address from which the worker reached
  /// it.
  std::string data_host;
  /// The folder or URL of a store whose newest version is served. A URL needs the Python package.
  std::string follow;
};

/// While a Pin or any copy of it lives, the weights do not change. Any thread may destroy it.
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

/// Receives new versions into an engine's slots. Every method is thread-safe, and throws Error.
class WEIGHTSYNC_API Receiver {
 public:
  /// The slots' memory must stay valid until the receiver is closed. With several workers, the
  /// constructor returns once all of them have called it.
  explicit Receiver(const std::vector<Slot>& slots, const ReceiverOptions& options = {});
  /// Closes the receiver.
  virtual ~Receiver();
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;

  /// The engine's URL, which is the same on every worker.
  std::string url() const;
  /// Both are empty before the first version.
  std::optional<int64_t> version() const;
  std::optional<std::string> version_id() const;

  /// Pins the weights. Waits for a pending swap first, unless this thread already has an open pin.
  [[nodiscard]] Pin pin();

  /// With `manual_commit`: whether a version is waiting for `commit`.
  bool staged() const;
  /// With `manual_commit`: swaps to the waiting version, if any, and returns whether it did.
  bool commit();

  /// On worker 0: goes back to the previous version, and returns its step.
  int64_t rollback();

  /// On worker 0: frees the memory that all workers keep for the next version.
  void release();

  /// Stops receiving versions. The slots keep their current weights.
  void close();

 protected:
  explicit Receiver(std::shared_ptr<server_side::Receiver> core) : core_(std::move(core)) {}

 private:
  std::shared_ptr<server_side::Receiver> core_;
};

}  // namespace weightsync
