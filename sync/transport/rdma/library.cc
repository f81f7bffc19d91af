#include "sync/transport/rdma/library.h"

#include <dlfcn.h>

#include <mutex>

#include "sync/base/error.h"
#include "sync/base/host_id.h"

namespace weightsync::nixl {
namespace {

constexpr const char* kFileName = "libnixl_capi.so";

struct LoaderState {
  std::mutex mutex;
  std::vector<Path> folders;
  void* handle = nullptr;
};

LoaderState& loader_state() {
  static auto& state = *new LoaderState;  // our threads may outlive `main`
  return state;
}

Path first_existing(const std::vector<Path>& folders, const Path& name) {
  std::error_code unreadable;
  for (const Path& folder : folders) {
    if (std::filesystem::exists(folder / name, unreadable))
      return std::filesystem::absolute(folder / name);
  }
  return {};
}

}  // namespace

Path file_in_wheel(const std::vector<Path>& folders) {
  Path for_12 = first_existing(folders, Path(".nixl_cu12.mesonpy.libs") / kFileName);
  Path for_13 = first_existing(folders, Path(".nixl_cu13.mesonpy.libs") / kFileName);
  const bool has_cuda_13 = !first_existing(folders, "nvidia/cu13/lib/libcudart.so.13").empty();
  return for_12.empty() || (has_cuda_13 && !for_13.empty()) ? for_13 : for_12;
}

void set_package_folders(std::vector<Path> folders) {
  const std::lock_guard lock(loader_state().mutex);
  loader_state().folders = std::move(folders);
}

bool is_installed() {
  const std::lock_guard lock(loader_state().mutex);
  return !file_in_wheel(loader_state().folders).empty();
}

std::string how_to_install() {
  return cat(
      "NIXL is not installed on ", host_name(),
      ". Install weightsync's [rdma] extra there, which is `pip install nixl-cu13`. For CUDA "
      "12, install nixl-cu12");
}

void* library() {
  LoaderState& state = loader_state();
  const std::lock_guard lock(state.mutex);
  if (state.handle != nullptr) return state.handle;
  const Path file = file_in_wheel(state.folders);
  // The wheel has its own libnl, and its EFA module loads the system's too, if rdma-core is
  // installed. Unless the system's is loaded first, it binds to the wheel's, and the process
  // crashes as it exits.
  dlopen("libnl-route-3.so.200", RTLD_NOW | RTLD_LOCAL);
  state.handle = dlopen(file.empty() ? kFileName : file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (state.handle != nullptr) return state.handle;
  if (file.empty()) throw Error(how_to_install());
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread
  throw Error(cat("NIXL cannot be loaded on ", host_name(), ": ", dlerror()));
}

}  // namespace weightsync::nixl
