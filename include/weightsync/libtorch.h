// Both sides of weightsync, for LibTorch. docs/cpp.md is its manual.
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

/// What a tensor of this process is a part of.
struct Shard {
  Shape shape;    // of the whole
  Shape offsets;  // where the part begins, in each dimension
  /// Instead, in a trainer: the element of the flattened whole at which the part begins.
  std::optional<int64_t> flat_offset;
};

/// Adds scale * b @ a to a weight, or that product's transpose, as for an embedding.
struct Lora {
  std::string a;  // the names of the factors
  std::string b;
  std::optional<float> scale;  // it must be given
  bool transposed = false;
};

/// The module's parameters and buffers, and `tensors`. All names here are as the model has them,
/// with any wrappers' segments.
struct Model {
  std::shared_ptr<torch::nn::Module> module;
  std::map<std::string, at::Tensor> tensors;
  std::map<std::string, Shard> shards;   // a tensor that is not here is whole
  std::map<std::string, Lora> adapters;  // by the name of the weight
  std::set<std::string> ignored;         // such as a buffer that is a cache
};

class WEIGHTSYNC_API Receiver : public weightsync::Receiver {
 public:
  /// Until it is closed, nothing else may replace, move or resize the model's tensors.
  explicit Receiver(const Model& model, const ReceiverOptions& options = {});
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
  bool overwrite = false;  // checkpoints, and another run's folder of them
  /// In place of `engines`. It is also called from a thread of weightsync's, but by one at a time.
  std::function<std::vector<std::string>()> list_engines;
  std::string require = "all";  // or a number or a fraction, as "3" or "0.75"
  std::string backlog = "wait";
  std::optional<bool> delta;  // unless it is given, where that is faster
  std::string run_id;
};

struct PublishOptions {
  std::optional<bool> save;
};

/// The progress of one version. Its methods are local to the rank, and thread-safe.
class WEIGHTSYNC_API Update {
 public:
  enum Until : uint8_t { kAll, kServing, kSaved };

  /// Throws the failure of what it waited for.
  Report wait(Until until = kAll) const;
  /// Likewise, but gives nothing if the time runs out. The work goes on.
  std::optional<Report> wait_for(double seconds, Until until = kAll) const;
  bool done() const;

 private:
  friend class Publisher;
  explicit Update(std::shared_ptr<trainer_side::Update> core) : core_(std::move(core)) {}

  std::shared_ptr<trainer_side::Update> core_;
};

/// Every rank of the group makes the same calls, from one thread at a time. They throw Error.
class WEIGHTSYNC_API Publisher {
 public:
  /// It keeps a copy of `model`, and so sees only what is written into those tensors.
  Publisher(Model model, const PublisherOptions& options);
  /// It asks for the model at each call, so tensors, shards and adapters may change.
  Publisher(std::function<Model()> model, const PublisherOptions& options);
  /// Finishes pending work with no collective, and prints a failure that nothing has reported.
  ~Publisher();
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;

  /// These two return once the weights are captured, and training may go on.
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
