// Loads NIXL's C API at run time, from its Python wheel or from the system's library path.
#pragma once

#include <vector>

#include "sync/base/file.h"

namespace weightsync::nixl {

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
