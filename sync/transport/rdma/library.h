// Loads NIXL's C API at run time, from its Python wheel or from the system's library path.
#pragma once

#include <vector>

#include "sync/base/file.h"

namespace weightsync::nixl {

/// Returns the path of NIXL's library in these folders of Python packages, or an empty path. Of the
/// wheels for CUDA 12 and 13, it takes the latter only if the runtime of CUDA 13 is there too, as
/// it is with a torch for CUDA 13.
Path file_in_wheel(const std::vector<Path>& folders);
/// Sets the folders of Python packages in which the wheel is looked for. Thread-safe.
void set_package_folders(std::vector<Path> folders);
/// Returns whether the wheel is there, without loading it.
bool is_installed();
/// Returns a sentence that says that NIXL is missing on this host, and what to install.
std::string how_to_install();
/// Returns the library's handle. If NIXL is not installed, it throws an error that says what to
/// install. Thread-safe.
void* library();

}  // namespace weightsync::nixl
