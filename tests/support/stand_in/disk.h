// A stand-in for a disk that fails or loses power. It works on real files, and remembers what was
// synced: a file's bytes, and a folder's entries.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <fstream>
#include <functional>
#include <map>
#include <mutex>

#include "sync/base/error.h"
#include "sync/checkpoint/disk.h"

namespace weightsync {

class StandInDisk final : public Disk {
 public:
  /// Runs before each call, which is numbered from 0, and may throw in its place.
  std::function<void(int call)> before = [](int /*call*/) {};
  int calls = 0;

  /// What a power cut would leave of `root`. If `keeps_entries`, the folders are as they are now,
  /// as with a journal, and only the files' bytes are lost.
  void copy_what_survives(const Path& root, const Path& to, bool keeps_entries) {
    const Entry entry = entry_at(root);
    if (keeps_entries) return copy_tree(root, to);
    copy_synced(entry, to);
  }

  File open(const Path& path, File::Mode mode) override {
    const auto turn = take_turn();
    return Disk::open(path, mode);
  }
  void write(File& file, std::span<const std::byte> bytes, int64_t offset) override {
    const std::lock_guard lock(mutex_);
    Disk::write(file, bytes.first(bytes.size() / 2),
                offset);  // a write that fails may be half done
    before(calls++);
    Disk::write(file, bytes, offset);
  }
  void sync(File& file) override {
    const auto turn = take_turn();
    const Entry entry = entry_at(file.path());
    if (!entry.is_folder) {
      bytes_[entry.inode] = read_text(file.path(), SIZE_MAX);
      return;
    }
    entries_[entry.inode].clear();
    for (const Path& each : entries_of(file.path()))
      entries_[entry.inode][each.filename()] = entry_at(each);
  }
  void make_folder(const Path& path) override {
    const auto turn = take_turn();
    Disk::make_folder(path);
  }
  void rename(const Path& from, const Path& to) override {
    const auto turn = take_turn();
    Disk::rename(from, to);
  }
  bool hard_link(const Path& from, const Path& to) override {
    const auto turn = take_turn();
    return Disk::hard_link(from, to);
  }
  bool symbolic_link(const Path& target, const Path& at) override {
    const auto turn = take_turn();
    return Disk::symbolic_link(target, at);
  }
  bool remove(const Path& path) override {
    const auto turn = take_turn();
    return Disk::remove(path);
  }

 private:
  struct Entry {
    ino_t inode = 0;
    bool is_folder = false;
    Path target;  // of a symbolic link
  };

  std::unique_lock<std::mutex> take_turn() {
    std::unique_lock lock(mutex_);
    before(calls++);
    return lock;
  }

  // It stays open, so that no other file gets its number.
  Entry entry_at(const Path& path) {
    Fd held(::open(path.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
    struct stat status{};
    fstat(held.get(), &status);
    held_.try_emplace(status.st_ino, std::move(held));
    return {status.st_ino, S_ISDIR(status.st_mode),
            S_ISLNK(status.st_mode) ? std::filesystem::read_symlink(path) : Path()};
  }

  void copy_one(const Entry& entry, const Path& to) {
    if (entry.is_folder) {
      std::filesystem::create_directory(to);
    } else if (!entry.target.empty()) {
      std::filesystem::create_symlink(entry.target, to);
    } else {
      std::ofstream(to) << bytes_[entry.inode];
    }
  }
  void copy_synced(const Entry& entry, const Path& to) {
    copy_one(entry, to);
    for (const auto& [name, each] : entries_[entry.inode]) copy_synced(each, to / name);
  }
  void copy_tree(const Path& from, const Path& to) {
    const Entry entry = entry_at(from);
    copy_one(entry, to);
    for (const Path& each : entry.is_folder ? entries_of(from) : std::vector<Path>())
      copy_tree(each, to / each.filename());
  }

  std::mutex mutex_;
  std::map<ino_t, Fd> held_;
  std::map<ino_t, std::string> bytes_;
  std::map<ino_t, std::map<Path, Entry>> entries_;
};

}  // namespace weightsync
