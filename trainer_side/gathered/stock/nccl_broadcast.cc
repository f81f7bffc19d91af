#include "trainer_side/gathered/stock/nccl_broadcast.h"

#include <thread>

#include "sync/base/base64.h"
#include "sync/gpu/memory.h"
#include "trainer_side/gathered/stock/server.h"

namespace weightsync::trainer_side::stock {
namespace {

// vLLM splits a call into broadcasts of this size, each release in its own way, and allocates only
// what a broadcast holds. With a size that is never reached, every call is one broadcast.
constexpr int64_t kNeverReached = int64_t{1} << 40;

}  // namespace

std::vector<int64_t> pack(std::vector<NamedTensor>& tensors, int64_t alignment) {
  std::multimap<int64_t, NamedTensor, std::greater<>> by_width;
  for (const NamedTensor& tensor : tensors) by_width.emplace(size_of(tensor.info.dtype), tensor);
  std::ranges::transform(by_width, tensors.begin(), [](const auto& pair) { return pair.second; });
  std::vector<int64_t> offsets;
  int64_t size = 0;
  for (const NamedTensor& tensor : tensors) {
    if (tensor.info.bytes() > 0) size = (size + alignment - 1) / alignment * alignment;
    offsets.push_back(std::exchange(size, size + tensor.info.bytes()));
  }
  offsets.push_back(size);
  return offsets;
}

NcclBroadcaster::NcclBroadcaster(EngineApi server, int device, int64_t alignment, Deadline deadline)
    : server_(std::move(server)),
      alignment_(alignment),
      communicator_(std::in_place, device, [refused = has_refused_] { return !*refused; }) {
  const int ranks =
      1 + server_.ask("/get_world_size", nullptr, deadline).at("world_size").get<int>();
  // vLLM's workers will wait for us with no timeout, so do everything that can fail here first.
  const std::shared_ptr<Memory> zero = gpu::allocate(device, kAlignment);
  communicator_->stream().hold(zero);
  communicator_->stream().zero(zero->data(), zero->size());
  const gpu::nccl::Id id = gpu::nccl::new_id();
  const Json init_info{{"nccl_unique_id_b64", to_base64(std::as_bytes(std::span(id)))},
                       {"rank_offset", 1},
                       {"world_size", ranks},
                       {"packed", true},
                       {"packed_buffer_size_bytes", kNeverReached}};
  during_call("/init_weight_transfer_engine", {{"init_info", init_info}}, deadline, [&] {
    communicator_->join(id, 0, ranks, deadline);
    const Communicator::Transfer warm_up{Communicator::Transfer::kSum, 0, zero->data(), 4};
    communicator_->queue({&warm_up, 1}, deadline);
    communicator_->drain(deadline);
  });
}

NcclBroadcaster::~NcclBroadcaster() {
  communicator_.reset();
  try {
    if (!is_updating_)
      server_.ask_if_there("/shutdown_weight_transfer_engine", Json::object(), after(2));
  } catch (const std::exception&) {
    return;  // vLLM frees the communicator when the next one is formed
  }
}

void NcclBroadcaster::during_call(const std::string& path, const Json& body, Deadline deadline,
                                  const std::function<void()>& step) {
  // The thread is detached, because a worker that is blocked in NCCL delays the answer until the
  // deadline.
  std::promise<void> answered;
  std::future<void> answer = answered.get_future();
  std::thread([=, server = server_, refused = has_refused_, told = std::move(answered)]() mutable {
    try {
      server.ask(path, body, deadline);
      told.set_value();
    } catch (const std::exception&) {
      told.set_exception(std::current_exception());
      *refused = true;
    }
  }).detach();
  try {
    step();
  } catch (const std::exception& error) {
    if (answer.wait_for(std::chrono::seconds(1)) == std::future_status::ready &&
        Clock::now() < deadline)
      answer.get();
    throw NcclStuck(
        Error::kEngine,
        cat(error.what(), ". vLLM's workers may be waiting within NCCL, and then need a restart"));
  }
  answer.get();
}

void NcclBroadcaster::start(Deadline deadline) {
  is_updating_ = true;
  const auto post = [&](const char* path) {
    return server_.ask_if_there(path, Json::object(), deadline);
  };
  if (!post("/start_weight_update").is_null()) return;
  post("/finish_weight_update");  // ends an update whose sender died
  server_.ask("/start_weight_update", Json::object(), deadline);
}

void NcclBroadcaster::send(std::vector<NamedTensor> tensors, std::shared_ptr<Memory>& wire,
                           Deadline deadline) {
  const std::vector<int64_t> offsets = pack(tensors, alignment_);
  const int64_t size = offsets.back();
  if (size == 0) return;
  gpu::Stream& stream = communicator_->stream();
  if (!wire || wire->size() < size) {
    wire.reset();
    wire = gpu::allocate(stream.device(), size);
  }
  stream.hold(wire);
  Json info;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorInfo& tensor = tensors[i].info;
    info["names"].push_back(tensor.name());
    info["dtype_names"].push_back(torch_name_of(tensor.dtype));
    info["shapes"].push_back(tensor.shape);
    if (tensor.bytes() > 0) stream.copy(wire->data() + offsets[i], tensors[i].data, tensor.bytes());
  }
  during_call("/update_weights", {{"update_info", info}}, deadline, [&] {
    const Communicator::Transfer broadcast{Communicator::Transfer::kBroadcast, 0, wire->data(),
                                           size};
    communicator_->queue({&broadcast, 1}, deadline);
    communicator_->drain(deadline);
  });
}

void NcclBroadcaster::finish(Deadline deadline) {
  server_.ask("/finish_weight_update", Json::object(), deadline);
  is_updating_ = false;
}

}  // namespace weightsync::trainer_side::stock
