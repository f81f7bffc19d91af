#include "trainer_side/gathered/stock/nccl_broadcast.h"

#include <thread>

#include "sync/base/base64.h"
#include "sync/gpu/memory.h"
#include "trainer_side/capture/full_tensors.h"
#include "trainer_side/gathered/stock/server.h"

namespace weightsync::trainer_side::stock {
namespace {

// vLLM splits a call into broadcasts of this size, each release in its own way, and allocates only
// what a broadcast holds. With a size that is never reached, every call is one broadcast.
constexpr int64_t kNeverReached = int64_t{1} << 40;
constexpr int64_t kCallBytes = 128 << 20;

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

std::vector<std::vector<NamedTensor>> calls_of(const std::vector<NamedTensor>& tensors,
                                               int64_t limit) {
  std::vector<std::vector<NamedTensor>> calls;
  int64_t size = 0;
  for (const NamedTensor& tensor : tensors) {
    if (calls.empty() || (size >= limit && !are_siblings(calls.back().back().info, tensor.info))) {
      calls.emplace_back();
      size = 0;
    }
    calls.back().push_back(tensor);
    size += tensor.info.bytes();
  }
  return calls;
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
                       {"packed", alignment != kUnpacked},
                       {"packed_buffer_size_bytes", kNeverReached}};
  during_call("/init_weight_transfer_engine", {{"init_info", init_info}}, deadline, [&] {
    communicator_->join(id, 0, ranks, deadline);
    const Communicator::Transfer warm_up{Communicator::Transfer::kSum, 0, zero->data(), 4};
    communicator_->queue({&warm_up, 1}, deadline);
    communicator_->drain(deadline);
  });
  await_answer();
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

void NcclBroadcaster::await_answer() {
  if (answer_.valid()) answer_.get();
}

void NcclBroadcaster::during_call(const std::string& path, const Json& body, Deadline deadline,
                                  const std::function<void()>& step) {
  await_answer();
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
  answer_ = std::move(answer);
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

void NcclBroadcaster::send(const std::vector<NamedTensor>& tensors, std::shared_ptr<Memory>& wire,
                           Deadline deadline) {
  for (std::vector<NamedTensor>& call : calls_of(tensors, kCallBytes))
    send_call(std::move(call), wire, deadline);
}

void NcclBroadcaster::send_call(std::vector<NamedTensor> tensors, std::shared_ptr<Memory>& wire,
                                Deadline deadline) {
  const bool is_packed = alignment_ != kUnpacked;
  const std::vector<int64_t> offsets = pack(tensors, is_packed ? alignment_ : kAlignment);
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
    const auto broadcast = [&](int64_t at, int64_t bytes) {
      const Communicator::Transfer transfer{Communicator::Transfer::kBroadcast, 0,
                                            wire->data() + at, bytes};
      if (bytes > 0) communicator_->queue({&transfer, 1}, deadline);
    };
    if (is_packed) broadcast(0, size);
    for (size_t i = 0; !is_packed && i < tensors.size(); ++i)
      broadcast(offsets[i], tensors[i].info.bytes());
    communicator_->drain(deadline);
  });
}

void NcclBroadcaster::finish(Deadline deadline) {
  await_answer();
  server_.ask("/finish_weight_update", Json::object(), deadline);
  is_updating_ = false;
}

}  // namespace weightsync::trainer_side::stock
