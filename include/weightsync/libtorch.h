// The trainer's and the engine's side of weightsync, for LibTorch. See docs/cpp.md.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <filesystem>
#include <map>
#include <set>

#include "weightsync/receiver.h"
#include "weightsync/report.h"

namespace torch::nn {
class Module;
}
namespace weightsync::trainer_side {
class Update;
}

namespace weightsync::libtorch {

/// Says which part of a whole tensor this process holds.
struct Shard {
  Shape shape;    // of the whole tensor
  Shape offsets;  // where the shard begins, in each dimension
  /// In a trainer, an alternative to `offsets`: where the shard begins in the flattened tensor.
  std::optional<int64_t> flat_offset;
};

/// A LoRA adapter. It adds scale * b @ a to a weight, or the transpose of that product, as for an
/// embedding.
struct Lora {
  std::string a;  // `a` and `b` are the names of the factors
  std::string b;
  std::optional<float> scale;  // required
  bool transposed = false;
};

/// A model's tensors: the module's parameters and buffers, and those in `tensors`. All names are
/// the model's own, including any segments that wrappers add.
struct Model {
  std::shared_ptr<torch::nn::Module> module;
  std::map<std::string, at::Tensor> tensors;
  std::map<std::string, Shard> shards;   // a tensor that is not listed is whole
  std::map<std::string, Lora> adapters;  // by the name of the weight
  std::set<std::string> ignored;         // tensors to leave out, such as a cache buffer
};

/// Receives new versions into a LibTorch model.
class WEIGHTSYNC_API Receiver : public weightsync::Receiver {
 public:
  /// Until the receiver is closed, nothing else may replace, move or resize the model's tensors.
  explicit Receiver(const Model& model, const ReceiverOptions& options = {});
  /// The engine's workers are the ranks of `group`, which is as in PublisherOptions. Of
  /// `options.workers`, only the timeout is used.
  Receiver(const Model& model, const ReceiverOptions& options,
           const c10::intrusive_ptr<torch::CustomClassHolder>& group);
};

struct PublisherOptions {
  std::vector<std::string> engines;
  std::filesystem::path checkpoints;
  std::map<std::string, std::string> files;  // saved with each checkpoint, such as config.json
  std::optional<at::ScalarType> dtype;
  std::optional<at::ScalarType> checkpoint_dtype;
  std::string transport = "auto";
  bool snapshot = true;
  std::string in_flight = "finish";
  /// A c10d::ProcessGroup, or a c10d::Backend such as ProcessGroupGloo. Null for one process.
  c10::intrusive_ptr<torch::CustomClassHolder> group;
  std::string token;
  double timeout = 60;
  std::optional<double> connect_timeout;
  bool overwrite = false;  // may overwrite checkpoints, even in another run's folder
  /// Replaces `engines`. weightsync may call it from a thread of its own, but never concurrently.
  std::function<std::vector<std::string>()> list_engines;
  std::string require = "all";  // or a number or a fraction of engines, such as "3" or "0.75"
  std::string backlog = "wait";
  std::optional<bool> delta;    // by default, deltas are sent where they are faster
  std::optional<bool> fan_out;  // by default, replicas pass versions on where that is faster
  std::string run_id;
  std::optional<double> drain_timeout;  // by default 1800 s, or `timeout` if that is longer
  /// The folder or URL of a store that gets every version. A URL needs the Python package.
  std::string store;
  int64_t anchor_every = 25;
  std::optional<int64_t> store_keep_last = 100;  // empty keeps all versions
};

struct PublishOptions {
  std::optional<bool> save;
};

/// The progress of one version. Its methods are local to the rank, and thread-safe.
class WEIGHTSYNC_API Update {
 public:
  enum Until : uint8_t { kAll, kServing, kSaved, kStored };

  /// Waits, and throws if the work that it waited for has failed.
  Report wait(Until until = kAll) const;
  /// Like `wait`, but returns nothing after the timeout. The work continues.
  std::optional<Report> wait_for(double seconds, Until until = kAll) const;
  bool done() const;

 private:
  friend class Publisher;
  explicit Update(std::shared_ptr<trainer_side::Update> core) : core_(std::move(core)) {}

  std::shared_ptr<trainer_side::Update> core_;
};

/// Sends a trainer's weights to engines, and saves checkpoints. Every rank of the group must make
/// the same calls, from one thread at a time. The methods throw Error.
class WEIGHTSYNC_API Publisher {
 public:
  /// Keeps a copy of `model`, and so sees only changes that are written into those same tensors.
  Publisher(Model model, const PublisherOptions& options);
  /// Asks for the model at each call, so tensors, shards and adapters may change between calls.
  Publisher(std::function<Model()> model, const PublisherOptions& options);
  /// Finishes pending work without a collective, and prints any failure that was not reported.
  ~Publisher();
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;

  /// `publish` and `save` return once the weights are captured, and training may then continue.
  Update publish(int64_t step, const PublishOptions& options = {});
  Update save(int64_t step);
  /// Finishes pending work, and frees the memory that both sides keep for the next version.
  void release();

  /// Finishes pending work, and throws a failure that no wait has reported.
  void close();

 private:
  class Core;
  std::unique_ptr<Core> core_;
};

}  // namespace weightsync::libtorch
