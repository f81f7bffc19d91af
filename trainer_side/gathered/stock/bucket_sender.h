// The interface to the ways in which a stock engine takes tensors with no folder.
#pragma once

#include <functional>

#include "sync/base/mapping.h"
#include "sync/engines/engine_api.h"
#include "trainer_side/gathered/stock/named_tensor.h"

namespace weightsync::trainer_side::stock {

/// An update is `start`, a `send` for each bucket, and `finish`, all while the engine is paused.
/// After any failure, the sender must be discarded.
class BucketSender {
 public:
  virtual ~BucketSender() = default;
  virtual void start(Deadline deadline) = 0;
  /// A sender may pack the tensors into `wire`, which it reallocates if that is too small.
  virtual void send(const std::vector<NamedTensor>& tensors, std::shared_ptr<Memory>& wire,
                    Deadline deadline) = 0;
  virtual void finish(Deadline deadline) = 0;
};

struct SglangSessionOptions {
  EngineApi admin;
  std::string route;  // "shm", "gloo" or "nccl"
  int workers = 1;
  bool is_engine_on_cpu = false;
  Device device;             // the trainer's
  int64_t bucket_bytes = 0;  // the largest bucket's
};

/// SGLang takes tensors only as torch's own objects, so the Python package supplies these
/// functions. Both are empty in a program without Python.
struct TorchRoutes {
  /// Whether the server on that loopback port is an SGLang that sees this process's shared memory.
  std::function<bool(int port)> shares_memory;
  std::function<std::shared_ptr<BucketSender>(const SglangSessionOptions&, Deadline)> open;
};

/// What the choice of a route depends on.
struct RouteOptions {
  std::string transport;
  Device device;
  bool can_use_folder = false;
  bool are_tensors_checked = false;  // against the engine's checkpoint, before they are sent
  TorchRoutes torch;
};

struct DirectRoute {
  std::string name;
  std::function<std::shared_ptr<BucketSender>(int64_t bucket_bytes, Deadline)> connect;
};

}  // namespace weightsync::trainer_side::stock
