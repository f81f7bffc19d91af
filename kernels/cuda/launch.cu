#include "kernels/cuda/launch.h"
#include "kernels/cuda/tiles.h"

namespace weightsync::cuda {
namespace {

struct GpuBlock {
  template <typename T>
  struct PerThread {
    __device__ T& operator[](int /*thread*/) { return own; }
    T own;
  };

  template <typename Step>
  __device__ __forceinline__ void each(const Step& step) {
    step(static_cast<int>(threadIdx.x % kThreads));
  }

  __device__ void sync() { __syncthreads(); }

  __device__ void add(double* sum, double part) {
    if (part != 0) atomicAdd(sum, part);
  }

  __device__ void raise(uint32_t* peak, uint32_t part) {
    if (part > *peak) atomicMax(peak, part);
  }

  __device__ uint64_t claim(uint64_t* count, uint32_t more) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(count), more);
  }

  __device__ void add(TensorStats* total, const TensorStats& part) {
    constexpr unsigned kAll = 0xffffffff;
    if (total == nullptr) return;
    const int position = threadIdx.x % kWarp;
    uint32_t mine = 0;
#pragma unroll
    for (int lane = 0; lane < kDigestLanes; ++lane) {
      const uint32_t sum = __reduce_add_sync(kAll, part.sum.lanes[lane]);
      if (position == lane) mine = sum;
    }
    const uint32_t peak = __reduce_max_sync(kAll, part.peak);
    if (position < kDigestLanes) atomicAdd(&total->sum.lanes[position], mine);
    if (position == 0 && peak != 0) atomicMax(&total->peak, peak);
  }
};

// A kernel that needs more than 48 KiB of shared memory has to ask for it at the launch.
template <bool kMerges>
constexpr size_t kDynamicBytes = sizeof(Shared<kMerges>) > (48 << 10) ? sizeof(Shared<kMerges>) : 0;

// On sm_90, this many blocks per multiprocessor leave each thread enough registers not to spill.
template <bool kMerges>
__global__ void __launch_bounds__(kThreads, kMerges ? WEIGHTSYNC_MERGING_BLOCKS : 4)
    batch_kernel(const __grid_constant__ Batch batch) {
  GpuBlock block;
  if constexpr (kDynamicBytes<kMerges> == 0) {
    __shared__ Shared<kMerges> shared;
    run_tile(block, shared, batch, blockIdx.x);
  } else {
    extern __shared__ Quad dynamic[];
    run_tile(block, *reinterpret_cast<Shared<kMerges>*>(dynamic), batch, blockIdx.x);
  }
}

template <typename Work>
__global__ void __launch_bounds__(kThreads) step_kernel(const __grid_constant__ Work work) {
  GpuBlock block;
  run_tile(block, work, blockIdx.x);
}

template <typename Work>
__global__ void __launch_bounds__(kThreads) delta_kernel(const __grid_constant__ Work work) {
  __shared__ ChangesShared shared;
  GpuBlock block;
  run_tile(block, shared, work, blockIdx.x);
}

template <typename Work>
cudaError_t launch_tiles(void (*kernel)(Work), const Work& work, uint32_t tiles,
                         cudaStream_t stream, size_t shared_bytes = 0) {
  if (shared_bytes > 0)  // a failure shows again at the launch
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  void* argument = const_cast<Work*>(&work);
  return cudaLaunchKernel(kernel, tiles, kThreads, &argument, shared_bytes, stream);
}

}  // namespace

void load_kernels() {
  cudaFuncAttributes unused;  // a failure shows again at the launch
  cudaFuncGetAttributes(&unused, batch_kernel<false>);
  cudaFuncGetAttributes(&unused, batch_kernel<true>);
  cudaFuncGetAttributes(&unused, step_kernel<StridedCopy>);
  cudaFuncGetAttributes(&unused, step_kernel<NormWork>);
  cudaFuncGetAttributes(&unused, step_kernel<Unpacking>);
  cudaFuncGetAttributes(&unused, step_kernel<Fp8Work>);
  cudaFuncGetAttributes(&unused, delta_kernel<FindChanges>);
  cudaFuncGetAttributes(&unused, delta_kernel<AddChanges>);
}

cudaError_t launch(const Batch& batch, cudaStream_t stream) {
  return launch_tiles(batch.merges ? batch_kernel<true> : batch_kernel<false>, batch, batch.tiles(),
                      stream, batch.merges ? kDynamicBytes<true> : 0);
}

cudaError_t launch(const StridedCopy& copy, cudaStream_t stream) {
  return launch_tiles(step_kernel<StridedCopy>, copy, copy.tiles(), stream);
}

cudaError_t launch(const Step& step, cudaStream_t stream) {
  return std::visit(
      [&](const auto& work) {
        return launch_tiles(step_kernel<std::decay_t<decltype(work)>>, work, tiles_of(work),
                            stream);
      },
      step);
}

cudaError_t launch(const DeltaStep& step, cudaStream_t stream) {
  return std::visit(
      [&](const auto& work) {
        return launch_tiles(delta_kernel<std::decay_t<decltype(work)>>, work, tiles_of(work),
                            stream);
      },
      step);
}

}  // namespace weightsync::cuda
