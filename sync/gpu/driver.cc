// Implements driver.h with CUDA. The static CUDA runtime loads the driver on first use, so the same
// build also runs on a machine with no driver.
#include "sync/gpu/driver.h"

#include <cuda.h>
#include <fcntl.h>

#include <map>
#include <mutex>

#include "kernels/cuda/launch.h"

namespace weightsync::gpu::driver {
namespace {

constexpr int kOldestDriver = 12050;  // has cuCtxRecordEvent

void check(cudaError_t status, std::string_view operation) {
  if (status == cudaSuccess) return;
  throw Failure(cat("CUDA cannot ", operation, ": ", cudaGetErrorString(status)));
}

class DriverSymbol {
 public:
  explicit DriverSymbol(const char* name) {
    check(cudaGetDriverEntryPointByVersion(name, &address_, kOldestDriver, cudaEnableDefault),
          "start");
    if (address_ == nullptr) throw Failure(cat("the NVIDIA driver lacks ", name));
  }
  template <typename Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address_);
  }

 private:
  void* address_ = nullptr;
};

// The functions of the CUDA driver API that have no equivalent in the runtime API.
struct DriverApi {
  decltype(cuGetErrorString)* describe = DriverSymbol("cuGetErrorString");
  decltype(cuDevicePrimaryCtxRetain)* retain = DriverSymbol("cuDevicePrimaryCtxRetain");
  decltype(cuDeviceGetUuid)* uuid = DriverSymbol("cuDeviceGetUuid");
  decltype(cuDeviceGetAttribute)* attribute = DriverSymbol("cuDeviceGetAttribute");
  decltype(cuCtxPushCurrent)* push = DriverSymbol("cuCtxPushCurrent");
  decltype(cuCtxPopCurrent)* pop = DriverSymbol("cuCtxPopCurrent");
  decltype(cuCtxRecordEvent)* record_all = DriverSymbol("cuCtxRecordEvent");
  decltype(cuMemGetAllocationGranularity)* granularity =
      DriverSymbol("cuMemGetAllocationGranularity");
  decltype(cuMemCreate)* create = DriverSymbol("cuMemCreate");
  decltype(cuMemRelease)* release = DriverSymbol("cuMemRelease");
  decltype(cuMemExportToShareableHandle)* to_file = DriverSymbol("cuMemExportToShareableHandle");
  decltype(cuMemImportFromShareableHandle)* from_file =
      DriverSymbol("cuMemImportFromShareableHandle");
  decltype(cuMemAddressReserve)* reserve = DriverSymbol("cuMemAddressReserve");
  decltype(cuMemAddressFree)* unreserve = DriverSymbol("cuMemAddressFree");
  decltype(cuMemMap)* map = DriverSymbol("cuMemMap");
  decltype(cuMemUnmap)* unmap = DriverSymbol("cuMemUnmap");
  decltype(cuMemSetAccess)* set_access = DriverSymbol("cuMemSetAccess");
};

const DriverApi& driver_api() {
  static const DriverApi kApi = [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    if (version == 0) throw Failure("no NVIDIA driver is installed (libcuda.so.1 was not found)");
    const int needed = std::max(kOldestDriver, CUDART_VERSION / 1000 * 1000);
    if (version < needed) {
      throw Failure(cat("the NVIDIA driver is for CUDA ", version / 1000, ".", version % 1000 / 10,
                        ", and this build of weightsync needs ", needed / 1000, ".",
                        needed % 1000 / 10));
    }
    int gpus = 0;
    check(cudaGetDeviceCount(&gpus), "find a GPU");
    return DriverApi();
  }();
  return kApi;
}

void check(CUresult status, std::string_view operation) {
  if (status == CUDA_SUCCESS) return;
  const char* text = "an unknown error";
  driver_api().describe(status, &text);
  throw Failure(cat("CUDA cannot ", operation, ": ", text));
}

struct Context {
  // The primary context, which torch also uses. It is retained until the process ends.
  CUcontext handle = nullptr;
  std::once_flag kernels_loaded;
};

Context& context_of(int device) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, Context>;  // our threads may outlive `main`
  const std::lock_guard lock(mutex);
  Context& context = contexts[device];
  if (context.handle == nullptr)
    check(driver_api().retain(&context.handle, device), cat("open cuda:", device));
  return context;
}

// Runs a step that frees a resource. Errors are ignored, because after CUDA has failed or shut down
// there is nothing left to free.
template <typename Step>
void ignoring_errors(int device, const Step& step) noexcept {
  try {
    const Current current(device);
    step();
  } catch (const std::exception&) {
    return;
  }
}

CUmemAllocationProp properties_of(int device, bool shareable) {
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
          .requestedHandleTypes =
              shareable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
          .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
}

size_t round_to_pages(int device, int64_t size) {
  const CUmemAllocationProp properties = properties_of(device, false);
  size_t page = 0;
  check(driver_api().granularity(&page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
        "tell its page size");
  return (std::max<int64_t>(size, 1) + page - 1) / page * page;
}

// Owns the handle of an allocation. A mapping keeps the memory alive after the handle is released.
struct Allocation {
  Allocation() = default;
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the library is loaded by now
  ~Allocation() {
    if (handle != 0) driver_api().release(handle);
  }

  std::byte* map(int device, int64_t size) const {
    const size_t length = round_to_pages(device, size);
    CUdeviceptr address = 0;
    check(driver_api().reserve(&address, length, 0, 0, 0), "reserve addresses");
    const CUmemAccessDesc access{properties_of(device, false).location,
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUresult status = driver_api().map(address, length, 0, handle, 0);
    if (status == CUDA_SUCCESS) status = driver_api().set_access(address, length, &access, 1);
    if (status != CUDA_SUCCESS) unmap(device, std::bit_cast<std::byte*>(address), size);
    check(status, cat("map memory on cuda:", device));
    return std::bit_cast<std::byte*>(address);
  }

  CUmemGenericAllocationHandle handle = 0;
};

template <typename RecordEvent>
Handle new_event(int device, const RecordEvent& record) {
  const Current current(device);
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  const auto status = record(event);
  if (static_cast<int>(status) != 0) cudaEventDestroy(event);
  check(status, "record an event");
  return event;
}

cudaStream_t as_stream(Handle stream) {
  return static_cast<cudaStream_t>(stream);
}

}  // namespace

// In the relaxed mode, our calls do not break a graph capture that another thread is making.
Current::Current(int device) {
  Context& context = context_of(device);
  check(driver_api().push(context.handle), cat("use cuda:", device));
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  capture_mode_ = mode;
  std::call_once(context.kernels_loaded, cuda::load_kernels);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the library is loaded by now
Current::~Current() {
  auto mode = static_cast<cudaStreamCaptureMode>(capture_mode_);
  cudaThreadExchangeStreamCaptureMode(&mode);
  CUcontext popped = nullptr;
  driver_api().pop(&popped);
}

void require() {
  driver_api();
}

std::string gpu_uuid(int device) {
  CUuuid uuid{};
  check(driver_api().uuid(&uuid, device), cat("identify cuda:", device));
  return Hasher().add({uuid.bytes, sizeof uuid.bytes}).hex();
}

MemoryInfo memory_info(int device) {
  const Current current(device);
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "tell its free memory");
  return {static_cast<int64_t>(free), static_cast<int64_t>(total)};
}

std::byte* allocate(int device, int64_t size, Fd* file) {
  const Current current(device);
  CUmemAllocationProp properties = properties_of(device, file != nullptr);
  int has_rdma = 0;  // a network card can reach only memory that is allocated with this flag
  check(driver_api().attribute(&has_rdma,
                               CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, device),
        "tell whether it has GPUDirect RDMA");
  properties.allocFlags.gpuDirectRDMACapable = has_rdma != 0 ? 1 : 0;
  Allocation allocation;
  const CUresult status =
      driver_api().create(&allocation.handle, round_to_pages(device, size), &properties, 0);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  check(status, cat("allocate ", size, " bytes"));
  if (file != nullptr) {
    int descriptor = -1;
    check(driver_api().to_file(&descriptor, allocation.handle, properties.requestedHandleTypes, 0),
          "share memory");
    *file = Fd(descriptor);
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  }
  return allocation.map(device, size);
}

std::byte* map(int device, int64_t size, const Fd& file) {
  const Current current(device);
  Allocation allocation;
  check(driver_api().from_file(&allocation.handle, std::bit_cast<void*>(intptr_t{file.get()}),
                               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
        "open the trainer's memory, whose GPU this process must see");
  return allocation.map(device, size);
}

void unmap(int device, std::byte* data, int64_t size) noexcept {
  ignoring_errors(device, [&] {
    const size_t length = round_to_pages(device, size);
    driver_api().unmap(std::bit_cast<CUdeviceptr>(data), length);
    driver_api().unreserve(std::bit_cast<CUdeviceptr>(data), length);
  });
}

void pin(int device, std::byte* data, int64_t size) {
  const Current current(device);
  check(cudaHostRegister(data, size, cudaHostRegisterPortable | cudaHostRegisterMapped),
        cat("pin ", size, " bytes of host memory"));
}

void unpin(int device, std::byte* data) noexcept {
  ignoring_errors(device, [&] { cudaHostUnregister(data); });
}

Handle create_stream(int device) {
  const Current current(device);
  int lowest = 0;
  int highest = 0;
  cudaStream_t stream = nullptr;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "create a stream");
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "create a stream");
  return stream;
}

void destroy_stream(int device, Handle stream) noexcept {
  ignoring_errors(device, [&] { cudaStreamDestroy(as_stream(stream)); });
}

Handle record(int device, Handle stream) {
  return new_event(device,
                   [&](cudaEvent_t event) { return cudaEventRecord(event, as_stream(stream)); });
}

Handle record_all(int device) {
  return new_event(device, [&](cudaEvent_t event) {
    return driver_api().record_all(context_of(device).handle, event);
  });
}

bool is_complete(int device, Handle event) {
  const Current current(device);
  const cudaError_t status = cudaEventQuery(static_cast<cudaEvent_t>(event));
  if (status != cudaErrorNotReady) check(status, "finish its work");
  return status == cudaSuccess;
}

void destroy_event(int device, Handle event) noexcept {
  ignoring_errors(device, [&] { cudaEventDestroy(static_cast<cudaEvent_t>(event)); });
}

void wait_for(int device, Handle stream, Handle event) {
  const Current current(device);
  check(cudaStreamWaitEvent(as_stream(stream), static_cast<cudaEvent_t>(event)), "order streams");
}

void copy(int device, Handle stream, std::byte* to, const std::byte* from, int64_t size) {
  const Current current(device);
  check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, as_stream(stream)), "copy");
}

void zero(int device, Handle stream, std::byte* data, int64_t size) {
  const Current current(device);
  check(cudaMemsetAsync(data, 0, size, as_stream(stream)), "clear memory");
}

void launch(int device, Handle stream, const cuda::Batch& batch) {
  const Current current(device);
  check(cuda::launch(batch, as_stream(stream)), "launch a kernel, which needs sm_80 or later");
}

void launch(int device, Handle stream, const cuda::StridedCopy& copy) {
  const Current current(device);
  check(cuda::launch(copy, as_stream(stream)), "launch a kernel, which needs sm_80 or later");
}

void launch(int device, Handle stream, const Step& step) {
  const Current current(device);
  check(cuda::launch(step, as_stream(stream)), "launch a kernel, which needs sm_80 or later");
}

void launch(int device, Handle stream, const cuda::DeltaStep& step) {
  const Current current(device);
  check(cuda::launch(step, as_stream(stream)), "launch a kernel, which needs sm_80 or later");
}

}  // namespace weightsync::gpu::driver
