// The checks that `weightsync doctor` runs on the local machine.
#include <dlfcn.h>

#include "cli/checkup.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "sync/base/mapping.h"
#include "sync/collective/group.h"
#include "sync/gpu/memory.h"
#include "sync/gpu/nccl.h"
#include "sync/transport/rdma/nixl.h"

namespace weightsync::cli {
namespace {

Finding check_processor() {
  const std::string_view set = cpu::instruction_sets().front().name;
  const std::string text = cat(set, " kernels on ", cpu::thread_share(), " threads");
  if (set != cpu::portable_set().name) return {"CPU", Finding::kWorks, text};
  return {"CPU", Finding::kMissing, text,
          "They are far slower than those for AVX2 or NEON. In a virtual machine, pass the host's "
          "CPU type through"};
}

Finding check_shared_memory() {
  try {
    const Fd file = create_memory_file(1 << 20);
    *Mapping::shared(file)->data() = std::byte{1};
    if (*Mapping::copy_on_write(file)->data() != std::byte{1})
      throw Error("two mappings of it differ");
    return {"shared memory", Finding::kWorks, "memfd, so the size of /dev/shm does not matter"};
  } catch (const Error& error) {
    return {"shared memory", Finding::kMissing, error.what(),
            "Allow memfd_create in the sandbox. Until then, versions go over tcp"};
  }
}

std::string release_of(const std::string& package, const std::vector<Path>& folders) {
  std::error_code unread;
  for (const Path& folder : folders) {
    for (const auto& each : std::filesystem::directory_iterator(folder, unread)) {
      const std::string name = each.path().stem().string();
      if (each.path().extension() == ".dist-info" && name.starts_with(package + "-"))
        return name.substr(package.size() + 1);
    }
  }
  return "";
}

Finding check_packages(const std::vector<Path>& folders) {
  if (!std::filesystem::exists(python_script())) {
    return {"Python", Finding::kMissing, "the package is not beside this command",
            "For serve, convert, demo and bench, install weightsync with pip"};
  }
  Finding found{"Python"};
  for (const std::string package : {"torch", "transformers", "peft"}) {
    const std::string release = release_of(package, folders);
    found.text += cat(found.text.empty() ? "" : ", ",
                      release.empty() ? "no " + package : cat(package, " ", release));
    if (!release.empty()) continue;
    found.verdict = Finding::kMissing;
    found.fix =
        "For serve, demo and bench, install weightsync with its [demo] extra. Packages that an "
        "environment inherits from the system are not seen here";
  }
  return found;
}

void check_gpu(const std::vector<Path>& folders, Machine& machine) {
  try {
    gpu::driver::require();
    const auto [free, total] = gpu::driver::memory_info(0);
    machine.has_cuda = true;
    machine.findings.push_back({"CUDA", Finding::kWorks,
                                cat("cuda:0 has ", free >> 20, " of ", total >> 20, " MiB free")});
  } catch (const Error& error) {
    machine.findings.push_back(
        {"CUDA", Finding::kMissing, error.what(),
         "Models on the CPU need none. For a GPU, nvidia-smi must work here. A driver older than "
         "CUDA 13 also needs its own toolkit's nvcc on the PATH when weightsync is built"});
    machine.findings.push_back({"NCCL", Finding::kMissing, "it needs CUDA"});
    return;
  }
  for (const Path& folder : folders)  // load the NCCL that torch would have loaded
    dlopen((folder / "nvidia/nccl/lib/libnccl.so.2").c_str(), RTLD_NOW | RTLD_LOCAL);
  try {
    machine.nccl = gpu::nccl::version();
    machine.findings.push_back({"NCCL", Finding::kWorks, gpu::nccl::name_of_version(machine.nccl)});
  } catch (const Error& error) {
    machine.findings.push_back({"NCCL", Finding::kMissing, error.what()});
  }
}

// Starts an agent, since a container may see a card in /sys and have no access to it.
void check_rdma(Machine& machine) {
  try {
    const RdmaDevices devices = nixl::require();
    nixl::Agent(nixl::Agent::kReader).register_memory(Mapping::anonymous(kReadBytes));
    machine.rdma = devices.kind;
    const bool is_card = devices.kind == RdmaDevices::kCard;
    machine.findings.push_back(
        {"RDMA", is_card ? Finding::kWorks : Finding::kMissing, "NIXL with " + devices.backend(),
         is_card ? "" : "That is no RDMA card, so only transport=\"rdma\" uses it"});
  } catch (const Error& error) {
    machine.findings.push_back({"RDMA", Finding::kMissing, error.what()});
  }
}

Finding check_gpu_direct() {
  try {
    nixl::Agent(nixl::Agent::kReader).register_memory(gpu::allocate(0, kReadBytes));
    return {"GPUDirect", Finding::kWorks, "NIXL can register the memory of cuda:0"};
  } catch (const Error& error) {
    return {"GPUDirect", Finding::kMissing, error.what(),
            "Without it, a model on a GPU does not use rdma. Set up dma-buf or nvidia-peermem"};
  }
}

}  // namespace

Machine check_machine() {
  const std::vector<Path> folders = package_folders();
  Machine machine{{check_processor(), check_shared_memory(), check_packages(folders)}};
  check_gpu(folders, machine);
  check_rdma(machine);
  if (machine.rdma == RdmaDevices::kCard && machine.has_cuda)
    machine.findings.push_back(check_gpu_direct());
  return machine;
}

}  // namespace weightsync::cli
