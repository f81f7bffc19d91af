// Finds the script that runs the Python commands.
#include <cerrno>

#include "cli/commands.h"

namespace weightsync::cli {

// The script is normally beside this executable. A wheel repaired by auditwheel moves the
// executable among its packages and starts it from a launcher, so the script is then beside
// argv[0].
Path python_script() {
  constexpr const char* kName = "weightsync-python";
  const Path own = std::filesystem::read_symlink("/proc/self/exe").replace_filename(kName);
  std::error_code unknown;
  const Path as_called =
      std::filesystem::canonical(program_invocation_name, unknown).replace_filename(kName);
  return unknown || std::filesystem::exists(own) ? own : as_called;
}

}  // namespace weightsync::cli
