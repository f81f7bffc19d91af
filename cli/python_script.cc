#include <cerrno>

#include "cli/commands.h"

namespace weightsync::cli {

// A repaired wheel keeps this program among its packages, and starts it from a script of its name.
Path python_script() {
  constexpr const char* kName = "weightsync-python";
  const Path own = std::filesystem::read_symlink("/proc/self/exe").replace_filename(kName);
  std::error_code unknown;
  const Path as_called =
      std::filesystem::canonical(program_invocation_name, unknown).replace_filename(kName);
  return unknown || std::filesystem::exists(own) ? own : as_called;
}

}  // namespace weightsync::cli
