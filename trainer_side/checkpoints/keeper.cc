#include "trainer_side/checkpoints/keeper.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <set>

#include "sync/socket.h"

namespace weightsync::trainer_side {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockFile = ".weightsync-lock";
constexpr std::string_view kDraft = ".weightsync-draft";
constexpr std::string_view kPruned = ".weightsync-pruned";

bool is_there(const Path& path) {
  return fs::exists(fs::symlink_status(path));
}

// The system frees the lock when its process ends, however that happens. It is held through a
// mapping, as a forked child, such as a data loader's worker, would keep a descriptor open.
std::shared_ptr<Mapping> lock(const Path& folder) {
  const Path path = folder / kLockFile;
  // A keeper that leaves removes the file, perhaps between our opening and our locking it.
  for (int attempt = 0; attempt < 10; ++attempt) {
    Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
    if (!file) throw system_failure("cannot write in ", folder.string());
    if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK) break;
      return nullptr;  // on a file system that has no locks
    }
    struct stat held{};
    struct stat named{};
    if (fstat(file.get(), &held) != 0 || stat(path.c_str(), &named) != 0 ||
        held.st_ino != named.st_ino)
      continue;
    auto mapping = Mapping::copy_on_write(file);
    madvise(mapping->data(), 1, MADV_DONTFORK);
    return mapping;
  }
  throw Error(Error::kCheckpoint, cat("another writer is saving to ", folder.string(),
                                      ". End it, or save to another folder"));
}

// That the files lie in, the deepest first, and `root` last.
std::set<Path, std::greater<>> folders_of(const Path& root, const Stamps& files) {
  std::set<Path, std::greater<>> folders{root};
  for (const auto& [name, stamp] : files) {
    for (Path within = Path(name).parent_path(); !within.empty(); within = within.parent_path())
      folders.insert(root / within);
  }
  return folders;
}

}  // namespace

Keeper::Keeper(const Path& folder, Disk& disk) : folder_(fs::absolute(folder)), disk_(disk) {
  disk_.make_folders(folder_);
  lock_ = lock(folder_);
}

Keeper::~Keeper() {
  unlink((folder_ / kLockFile).c_str());
}

Path Keeper::hidden(const std::string& name, std::string_view suffix) const {
  return folder_ / cat(".", name, suffix);
}

Path Keeper::draft_for(const std::string& name) const {
  return hidden(cat(name, ".", random_key().substr(0, 16)), kDraft);
}

void Keeper::recover() {
  for (const Path& entry : entries_of(folder_)) {
    const std::string file = entry.filename();
    if (!file.starts_with('.')) continue;
    if (file.ends_with(kDraft)) disk_.remove_tree(entry);
    for (const std::string_view suffix : {kReplaced, kPruned}) {
      if (!file.ends_with(suffix) || file.size() < suffix.size() + 2) continue;
      const std::string name = file.substr(1, file.size() - 1 - suffix.size());
      if (suffix == kReplaced && !is_there(folder_ / name)) {
        disk_.rename(entry, folder_ / name);
      } else {
        clear_away(entry, name);
      }
    }
  }
}

Path Keeper::begin(const std::string& name) {
  Path draft = draft_for(name);
  disk_.make_folder(draft);
  return draft;
}

void Keeper::complete(const Path& draft, const Record& record, const std::string& name) {
  disk_.write_new_file(draft / kRecordFile, record.text());
  for (const Path& each : folders_of(draft, record.files)) disk_.sync_folder(each);
  const bool replaces = is_there(folder_ / name);
  if (replaces) disk_.rename(folder_ / name, hidden(name, kReplaced));
  disk_.rename(draft, folder_ / name);
  disk_.sync_folder(folder_);
  if (replaces) clear_away(hidden(name, kReplaced), name);
}

void Keeper::amend(const std::string& name, const Record& record) {
  const Path draft = draft_for(name);
  disk_.write_new_file(draft, record.text());
  disk_.rename(draft, folder_ / name / kRecordFile);
  disk_.sync_folder(folder_ / name);
}

void Keeper::set_aside(const Path& path, const std::string& name) {
  Path place = folder_ / cat(name, kSetAside);
  for (int number = 2; is_there(place); ++number)
    place = folder_ / cat(name, kSetAside, "-", number);
  disk_.rename(path, place);
}

void Keeper::remove(const std::string& name) {
  disk_.rename(folder_ / name, hidden(name, kPruned));
  clear_away(hidden(name, kPruned), name);
}

// The record goes last, as it says which files are ours.
void Keeper::clear_away(const Path& path, const std::string& name) {
  disk_.sync_folder(folder_);  // so that it never comes back under its name, half deleted
  if (fs::is_symlink(path)) {
    disk_.remove(path);
    return;
  }
  if (is_there(path / kRecordFile)) {
    const std::optional<Record> record = look_at(path).record;
    if (!record) return set_aside(path, name);
    for (const auto& [file, stamp] : record->files) disk_.remove(path / file);
    for (const Path& each : folders_of(path, record->files)) {
      if (each == path || !disk_.remove(each)) disk_.sync_folder(each);
    }
    disk_.remove(path / kRecordFile);
    disk_.sync_folder(path);
  }
  if (disk_.remove(path)) return;
  move_over(path, folder_ / name);
  if (is_there(path)) set_aside(path, name);
}

// Leaves what would replace something.
void Keeper::move_over(const Path& from, const Path& to) {
  if (!is_there(to)) return disk_.rename(from, to);
  if (!fs::is_directory(fs::symlink_status(from)) || !fs::is_directory(to)) return;
  for (const Path& entry : entries_of(from)) move_over(entry, to / entry.filename());
  disk_.sync_folder(to);
  disk_.remove(from);
}

void Keeper::point_latest_to(const std::string& name) {
  const Path latest = folder_ / kLatest;
  if (is_there(latest) && !fs::is_symlink(latest)) return;
  const Path draft = draft_for(kLatest);
  if (!disk_.symbolic_link(name, draft)) return;
  disk_.rename(draft, latest);
  disk_.sync_folder(folder_);
}

}  // namespace weightsync::trainer_side
