#include "sync/checkpoint/disk.h"

#include <sys/stat.h>

#include <cstdio>

#include "sync/base/error.h"

namespace weightsync {
namespace {

namespace fs = std::filesystem;

bool has_linked(int status, const Path& path) {
  if (status == 0) return true;
  for (const int unsupported : {EPERM, EXDEV, EMLINK, ENOTSUP, ENOSYS}) {
    if (errno == unsupported) return false;
  }
  throw system_failure("cannot link ", path.string());
}

}  // namespace

void Disk::make_folder(const Path& path) {
  if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST)
    throw system_failure("cannot create ", path.string());
}

void Disk::rename(const Path& from, const Path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0)
    throw system_failure("cannot rename ", from.string(), " to ", to.string());
}

bool Disk::hard_link(const Path& from, const Path& to) {
  return has_linked(link(fs::canonical(from).c_str(), to.c_str()), to);
}

bool Disk::symbolic_link(const Path& target, const Path& at) {
  return has_linked(symlink(target.c_str(), at.c_str()), at);
}

bool Disk::remove(const Path& path) {
  if (std::remove(path.c_str()) == 0 || errno == ENOENT) return true;
  if (errno == ENOTEMPTY || errno == EEXIST) return false;
  throw system_failure("cannot remove ", path.string());
}

void Disk::write_new_file(const Path& path, std::string_view bytes) {
  File file = open(path, File::kCreate);
  write(file, std::as_bytes(std::span(bytes)), 0);
  sync(file);
}

void Disk::sync_folder(const Path& path) {
  File folder = open(path, File::kRead);
  sync(folder);
}

void Disk::make_folders(const Path& path) {
  if (fs::exists(path)) return;
  make_folders(path.parent_path());
  make_folder(path);
  sync_folder(path.parent_path());
}

void Disk::remove_tree(const Path& path) {
  if (fs::is_directory(fs::symlink_status(path))) {
    for (const Path& entry : entries_of(path)) remove_tree(entry);
  }
  remove(path);
}

}  // namespace weightsync
