// Finds the script that runs the Python commands, and the packages beside it.
#include <cerrno>
#include <sstream>

#include "cli/commands.h"
#include "sync/base/environment.h"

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

std::vector<Path> package_folders() {
  std::vector<Path> folders;
  std::istringstream paths(environment_variable("PYTHONPATH"));
  for (std::string path; std::getline(paths, path, ':');) folders.emplace_back(path);
  std::error_code unread;
  for (const auto& each :
       std::filesystem::directory_iterator(python_script().parent_path() / "../lib", unread)) {
    for (const char* name : {"site-packages", "dist-packages"}) {
      if (std::filesystem::is_directory(each.path() / name, unread))
        folders.push_back(each.path() / name);
    }
  }
  return folders;
}

}  // namespace weightsync::cli
