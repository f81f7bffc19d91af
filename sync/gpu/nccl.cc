// Implements nccl.h. NCCL is loaded at run time, so the few types that are needed are declared
// here, as in version 2.14.
#include "sync/gpu/nccl.h"

#include <dlfcn.h>

#include <climits>

namespace weightsync::gpu::nccl {
namespace {

constexpr int kOldest = 21400;  // has non-blocking communicators
constexpr int kSuccess = 0;
constexpr int kInProgress = 7;
constexpr int kBytes = 1;   // ncclUint8
constexpr int kFloats = 7;  // ncclFloat32
constexpr int kSum = 0;

// ncclConfig_t. Later versions of NCCL use defaults for the fields that they have added.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldest;
  int blocking = 0;
  int padding = INT_MIN;  // "not set"
};

class Library {
 public:
  // With this soname, dlopen returns the copy that torch has loaded, if there is one.
  Library() : handle_(dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ != nullptr) return;
    throw Failure("libnccl.so.2 was not found. Use a CUDA build of torch, which brings it");
  }

  template <typename Signature>
  Signature* find(const char* name) const {
    void* address = dlsym(handle_, name);
    if (address == nullptr) throw Failure(cat("NCCL lacks ", name, "; it must be 2.14 or later"));
    return reinterpret_cast<Signature*>(address);
  }

 private:
  void* handle_;
};

struct NcclApi {
  using PointToPoint = int(void*, size_t, int, int, Handle, Handle);
  using Collective = int(const void*, void*, size_t, int, int, Handle, Handle);
  using Begin = int(Handle*, int, Id, int, Config*);

  Library library;
  int (*version)(int*) = library.find<int(int*)>("ncclGetVersion");
  int (*new_id)(Id*) = library.find<int(Id*)>("ncclGetUniqueId");
  Begin* begin = library.find<Begin>("ncclCommInitRankConfig");
  int (*state)(Handle, int*) = library.find<int(Handle, int*)>("ncclCommGetAsyncError");
  int (*count)(Handle, int*) = library.find<int(Handle, int*)>("ncclCommCount");
  int (*group_start)() = library.find<int()>("ncclGroupStart");
  int (*group_end)() = library.find<int()>("ncclGroupEnd");
  PointToPoint* send = library.find<PointToPoint>("ncclSend");
  PointToPoint* receive = library.find<PointToPoint>("ncclRecv");
  Collective* broadcast = library.find<Collective>("ncclBroadcast");
  Collective* all_reduce = library.find<Collective>("ncclAllReduce");
  int (*abort)(Handle) = library.find<int(Handle)>("ncclCommAbort");
  const char* (*describe)(int) = library.find<const char*(int)>("ncclGetErrorString");
  const char* (*last_error)(Handle) = library.find<const char*(Handle)>("ncclGetLastError");
};

const NcclApi& nccl_api() {
  driver::require();
  static const NcclApi kApi;
  return kApi;
}

void check(int status, std::string_view operation) {
  if (status == kSuccess || status == kInProgress) return;
  const std::string detail = nccl_api().last_error(nullptr);
  throw Failure(cat("NCCL cannot ", operation, ": ", nccl_api().describe(status),
                    detail.empty() ? "" : cat(" (", detail, ")")));
}

}  // namespace

int version() {
  int number = 0;
  check(nccl_api().version(&number), "tell its version");
  return number;
}

Id new_id() {
  Id id{};
  check(nccl_api().new_id(&id), "open a rendezvous");
  return id;
}

Handle begin(int device, const Id& id, int rank, int size) {
  const driver::Current current(device);
  Config config;
  Handle communicator = nullptr;
  const int status = nccl_api().begin(&communicator, size, id, rank, &config);
  if (status != kSuccess && status != kInProgress && communicator != nullptr)
    nccl_api().abort(communicator);
  check(status, "connect");
  return communicator;
}

bool is_ready(Handle communicator) {
  int status = kSuccess;
  check(nccl_api().state(communicator, &status), "tell its state");
  check(status, "go on");
  return status == kSuccess;
}

// Any call that needs the communicator to be ready does this, and ncclCommCount does nothing else.
void complete(Handle communicator) {
  int count = 0;
  check(nccl_api().count(communicator, &count), "complete a call");
}

void transfer(int device, Handle communicator, Handle stream, std::span<const Transfer> transfers) {
  const driver::Current current(device);
  const NcclApi& nccl = nccl_api();
  check(nccl.group_start(), "begin a group");
  int status = kSuccess;
  for (const auto& [direction, peer, data, size] : transfers) {
    if (status != kSuccess && status != kInProgress) break;
    if (direction == Transfer::kBroadcast) {
      status = nccl.broadcast(data, data, size, kBytes, peer, communicator, stream);
    } else if (direction == Transfer::kSum) {
      status = nccl.all_reduce(data, data, size / 4, kFloats, kSum, communicator, stream);
    } else {
      const auto point_to_point = direction == Transfer::kSend ? nccl.send : nccl.receive;
      status = point_to_point(data, size, kBytes, peer, communicator, stream);
    }
  }
  // Close the group even after a failure, because the trainer calls NCCL on this thread too.
  const int ended = nccl.group_end();
  check(status, "queue a transfer");
  check(ended, "launch a transfer");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the library is loaded by now
void abort(Handle communicator) noexcept {
  nccl_api().abort(communicator);
}

}  // namespace weightsync::gpu::nccl
