#include "trainer_side/publisher.h"

#include <iostream>

#include "api/libtorch/describe.h"
#include "api/libtorch/group.h"
#include "api/libtorch/trainer_storages.h"
#include "api/libtorch/walk.h"

namespace weightsync::libtorch {
namespace {

std::optional<DType> cast_target(std::optional<at::ScalarType> type) {
  if (!type) return std::nullopt;
  const std::optional<DType> dtype = dtype_of(*type);
  if (dtype && is_castable(*dtype)) return dtype;
  throw Error(cat("dtype must be Float, BFloat16 or Half, not ", *type));
}

trainer_side::PublisherOptions core_options(const PublisherOptions& options) {
  const double connect_timeout = options.connect_timeout.value_or(options.timeout);
  require_seconds("timeout", options.timeout);
  require_seconds("connect_timeout", connect_timeout);
  if (options.drain_timeout) require_seconds("drain_timeout", *options.drain_timeout);
  trainer_side::require_sidecar_names(options.files);
  return {
      .urls = options.engines,
      .list_urls = options.list_engines,
      .checkpoints = {.folder = options.checkpoints.empty()
                                    ? Path()
                                    : std::filesystem::absolute(options.checkpoints),
                      .policy = {.overwrite = options.overwrite},
                      .encoding = {cast_target(options.checkpoint_dtype)},
                      .sidecars =
                          [files = options.files](const trainer_side::VersionSchema& /*saved*/) {
                            return trainer_side::Sidecars{files};
                          }},
      .encoding = {cast_target(options.dtype)},
      .transport = options.transport,
      .snapshot = options.snapshot,
      .in_flight = in_flight_named(options.in_flight),
      .require = Requirement::named(options.require),
      .backlog = trainer_side::backlog_named(options.backlog),
      .delta = options.delta,
      .fan_out = options.fan_out,
      .run_id = options.run_id,
      .token = Token::from(options.token),
      .timeout = options.timeout,
      .connect_timeout = connect_timeout,
      .drain_timeout = options.drain_timeout,
      .store = {.access = {.location = options.store, .timeout = options.timeout},
                .anchor_every = options.anchor_every,
                .keep_last = options.store_keep_last}};
}

}  // namespace

// An error in the arguments is held back and thrown while the model is described, because from
// there it reaches all ranks.
class Publisher::Core {
 public:
  Core(std::function<Model()> model, const PublisherOptions& given) : model_(std::move(model)) {
    trainer_side::PublisherOptions options;
    const auto fault = failure_of([&] { options = core_options(given); });
    const double collective_timeout = options.timeout + options.connect_timeout + kGraceSeconds;
    const Call call(*this, fault);
    publisher.emplace(group_for(given.group, collective_timeout, gpu_of(model_)), std::cref(call),
                      options);
  }

  /// One call of the publisher. It holds the lock, describes the model when the core asks, and
  /// keeps alive the tensors whose addresses it has passed on.
  class Call {
   public:
    Call(Core& core, std::optional<Error> fault)
        : core_(core), lock_(core.mutex_, std::try_to_lock), fault_(std::move(fault)) {
      if (!lock_) throw Error("another thread is in a call of this publisher");
    }
    trainer_side::Model operator()() const {
      if (fault_) throw Error(*fault_);
      trainer_side::Model model = in_torch([&] { return describe(core_.model_(), alive_); });
      std::set<const void*> storages;
      for (const at::Tensor& tensor : alive_)
        storages.insert(tensor.storage().unsafeGetStorageImpl());
      core_.storages_.replace(std::move(storages));
      return model;
    }

   private:
    Core& core_;
    std::unique_lock<std::mutex> lock_;
    std::optional<Error> fault_;
    mutable std::vector<at::Tensor> alive_;
  };

  Call call_for(int64_t step) {
    return {*this, step < 0
                       ? std::optional<Error>(cat("step must not be negative, as ", step, " is"))
                       : std::nullopt};
  }

  std::optional<trainer_side::Publisher> publisher;

 private:
  const std::function<Model()> model_;
  std::mutex mutex_;
  TrainerStorages storages_;
};

Publisher::Publisher(Model model, const PublisherOptions& options)
    : Publisher([model = std::move(model)] { return model; }, options) {}

Publisher::Publisher(std::function<Model()> model, const PublisherOptions& options)
    : core_(std::make_unique<Core>(std::move(model), options)) {}

Publisher::~Publisher() {
  try {
    core_->publisher->close(false);
  } catch (const std::exception& error) {
    std::cerr << "weightsync: " << error.what() << '\n';
  }
}

Update Publisher::publish(int64_t step, const PublishOptions& options) {
  const Core::Call call = core_->call_for(step);
  return Update(core_->publisher->publish(std::cref(call), step, options.save));
}

Update Publisher::save(int64_t step) {
  const Core::Call call = core_->call_for(step);
  return Update(core_->publisher->save(std::cref(call), step));
}

void Publisher::release() {
  const Core::Call call(*core_, std::nullopt);
  core_->publisher->release();
}

void Publisher::close() {
  const Core::Call call(*core_, std::nullopt);
  core_->publisher->close(true);
}

// Needs no timeout, since the work has deadlines of its own.
Report Update::wait(Until until) const {
  return wait_for(std::numeric_limits<double>::infinity(), until).value();
}

std::optional<Report> Update::wait_for(double seconds, Until until) const {
  using Core = trainer_side::Update;
  constexpr std::array kParts{Core::kUntilAll, Core::kUntilServing, Core::kUntilSaved,
                              Core::kUntilStored};
  return core_->wait(kParts.at(until), after(seconds));
}

bool Update::done() const {
  return core_->done();
}

}  // namespace weightsync::libtorch
