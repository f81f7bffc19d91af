#include "api/libtorch/group.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "api/libtorch/walk.h"

namespace weightsync::libtorch {
namespace {

using Backend = c10::intrusive_ptr<c10d::Backend>;

bool is_nccl(const Backend& backend) {
  return backend && backend->getBackendName().starts_with("nccl");
}

template <typename T>
at::Tensor bytes_of(std::span<T> values) {
  return at::from_blob(const_cast<std::remove_const_t<T>*>(values.data()),
                       {static_cast<int64_t>(values.size_bytes())}, at::kByte);
}

at::Tensor allocate(size_t size, at::Device device) {
  const c10::InferenceMode outside(false);
  return at::empty({static_cast<int64_t>(size)}, at::TensorOptions(at::kByte).device(device));
}

// Runs the core's collectives on c10d. They use copies rather than the core's own memory, because a
// collective that has timed out may still write to its buffers.
class C10dGroup final : public Group {
 public:
  /// Either `cpu` or `cuda` may be null.
  C10dGroup(const Backend& cpu, const Backend& cuda, double timeout, at::Device gpu_device)
      : Group((cpu ? cpu : cuda)->getRank(), (cpu ? cpu : cuda)->getSize()),
        control_(cpu ? cpu : cuda),
        control_device_(cpu ? at::kCPU : cuda->getBoundDeviceId().value_or(gpu_device)),
        cuda_(cuda),
        timeout_(timeout) {}

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    if (mine.empty()) return;
    run([&] {
      const at::Tensor gathered = allocate(all.size(), control_device_);
      gather(control_, gathered, allocate(mine.size(), control_device_).copy_(bytes_of(mine)))
          ->wait(timeout_ms());
      bytes_of(all).copy_(gathered);
    });
  }

  void sum(std::span<int64_t> values) override {
    if (values.empty()) return;
    run([&] {
      const at::Tensor total =
          allocate(values.size_bytes(), control_device_).copy_(bytes_of(values));
      std::vector<at::Tensor> tensors{total.view(at::kLong)};
      control_->allreduce(tensors)->wait(timeout_ms());
      bytes_of(values).copy_(total);
    });
  }

  std::byte* gpu_buffer(int device, size_t size) override {
    if (!cuda_) throw Error("the process group has no backend for CUDA tensors");
    gpu_buffer_ = in_torch(
        [&] { return allocate(size, {at::kCUDA, static_cast<c10::DeviceIndex>(device)}); });
    return static_cast<std::byte*>(gpu_buffer_.data_ptr());
  }

  void all_gather_on_gpu(size_t at, size_t size) override {
    const auto part = [&](size_t first, size_t length) {
      return gpu_buffer_.narrow(0, static_cast<int64_t>(first), static_cast<int64_t>(length));
    };
    run([&] { queue(*gather(cuda_, part(0, size * this->size()), part(at, size))); });
  }

  void max_on_gpu(size_t size) override {
    run([&] {
      std::vector<at::Tensor> tensors{
          gpu_buffer_.narrow(0, 0, static_cast<int64_t>(size)).view(at::kInt)};
      c10d::AllreduceOptions options;
      options.reduceOp = c10d::ReduceOp::MAX;
      queue(*cuda_->allreduce(tensors, options));
    });
  }

 private:
  // Without a timeout, NCCL's wait blocks only the stream, and the core waits for the stream with a
  // deadline of its own.
  void queue(c10d::Work& work) const { is_nccl(cuda_) ? work.wait() : work.wait(timeout_ms()); }

  c10::intrusive_ptr<c10d::Work> gather(const Backend& backend, const at::Tensor& all,
                                        const at::Tensor& mine) const {
    std::vector<std::vector<at::Tensor>> outputs{all.chunk(size())};
    std::vector<at::Tensor> inputs{mine};
    return backend->allgather(outputs, inputs);
  }

  std::chrono::milliseconds timeout_ms() const {
    return std::chrono::milliseconds(static_cast<int64_t>(timeout_ * 1000));
  }

  void run(const std::function<void()>& step) const {
    try {
      in_torch(step);
    } catch (const std::exception& error) {
      throw GroupError(cat("another rank has died, or did not make this call within ", timeout_,
                           " s. Every rank of the group must make it. torch says: ", error.what()));
    }
  }

  Backend control_;
  at::Device control_device_;
  Backend cuda_;
  double timeout_;
  at::Tensor gpu_buffer_;
};

}  // namespace

at::Device gpu_of(const std::function<Model()>& model) {
  try {
    for (const Entry& entry : walk(model())) {
      if (entry.tensor.is_cuda()) return entry.tensor.device();
    }
  } catch (const std::exception&) {
    return at::kCUDA;
  }
  return at::kCUDA;
}

std::shared_ptr<Group> group_for(const c10::intrusive_ptr<torch::CustomClassHolder>& group,
                                 double timeout, at::Device gpu_device) {
  if (!group) return std::make_shared<SingleRankGroup>();
  Backend cpu;
  Backend cuda;
  if (auto* backend = dynamic_cast<c10d::Backend*>(group.get())) {
    cuda = Backend::reclaim_copy(backend);
    if (!is_nccl(cuda)) cpu = cuda;
  } else if (auto* several = dynamic_cast<c10d::ProcessGroup*>(group.get())) {
    for (const at::Device& device : several->getDeviceTypes()) {
      if (device.is_cpu()) cpu = several->getBackend(at::kCPU);
      if (device.is_cuda()) cuda = several->getBackend(at::kCUDA);
    }
  }
  if (!cpu && !cuda)
    throw Error(
        "group must be a c10d::Backend, or a c10d::ProcessGroup with one for the CPU or CUDA");
  if ((cpu ? cpu : cuda)->getSize() == 1) return std::make_shared<SingleRankGroup>();
  return std::make_shared<C10dGroup>(cpu, cuda, timeout, gpu_device);
}

}  // namespace weightsync::libtorch
