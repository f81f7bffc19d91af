#include "sync/run_folder.h"

#include <set>

#include "sync/safetensors.h"

namespace weightsync {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLongestName = 180;  // leaves room for the names of drafts

bool has_our_weights(const Path& file) {
  try {
    if (file.extension() != ".safetensors") return false;
    const auto mapping = File(file, File::kRead).map();
    return is_marked({mapping->data(), static_cast<size_t>(mapping->size())});
  } catch (const std::exception&) {
    return false;
  }
}

fs::file_time_type time_of_record(const Path& checkpoint) {
  std::error_code absent;
  return fs::last_write_time(checkpoint / kRecordFile, absent);
}

// Or nothing, if the entry does not count.
std::string name_of_entry(const Path& entry) {
  std::string name = entry.filename();
  if (name.starts_with('.') && name.ends_with(kReplaced) && name.size() > kReplaced.size()) {
    name = name.substr(1, name.size() - 1 - kReplaced.size());
    if (fs::exists(entry.parent_path() / name)) return "";
  }
  const bool counts =
      !name.starts_with('.') && name != kLatest && name.find(kSetAside) == std::string::npos;
  return counts ? name : "";
}

}  // namespace

bool is_a_checkpoint(const Path& folder) {
  std::error_code unreadable;  // such as lost+found
  if (!fs::is_directory(folder, unreadable)) return false;
  if (fs::exists(folder / kRecordFile, unreadable) ||
      fs::exists(folder / kResumeFolder / "rank-0.json", unreadable))
    return true;
  return std::ranges::any_of(fs::directory_iterator(folder, unreadable), has_our_weights);
}

Listed look_at(const Path& checkpoint) {
  Listed listed{
      .name = checkpoint.filename(), .path = checkpoint, .written = time_of_record(checkpoint)};
  try {
    listed.record = Record::read(checkpoint);
    listed.record->tensors = Manifest();
    listed.record->digests = std::vector<std::string>();
  } catch (const Error& error) {
    listed.fault = error.what();
    listed.has_newer_format = dynamic_cast<const NewerFormat*>(&error) != nullptr;
  }
  return listed;
}

std::vector<Listed> list_checkpoints(const Path& folder, const std::vector<Listed>& earlier) {
  std::vector<Listed> all;
  if (!fs::exists(folder)) return all;
  for (const Path& entry : entries_of(folder)) {
    const std::string name = name_of_entry(entry);
    if (name.empty() || !is_a_checkpoint(entry)) continue;
    const auto known = std::ranges::find(earlier, entry, &Listed::path);
    const bool is_known =
        known != earlier.end() && known->record && known->written == time_of_record(entry);
    all.emplace_back(is_known ? *known : look_at(entry)).name = name;
  }
  std::set<Path> targets;
  std::error_code gone;
  for (const Listed& each : all) {
    if (fs::is_symlink(each.path)) targets.insert(fs::canonical(each.path, gone));
  }
  for (Listed& each : all) {
    each.is_users = fs::is_symlink(each.path) || (each.record && each.record->name != each.name);
    each.is_linked_to = !targets.empty() && targets.contains(fs::canonical(each.path, gone));
  }
  std::ranges::sort(all, {}, [](const Listed& each) {
    using Age = std::array<int64_t, 4>;
    const auto& record = each.record;
    const Age age = record
                        ? Age{record->restarts, record->step, record->time, each.is_users ? 0 : 1}
                        : Age{INT64_MAX};
    return std::pair(age, std::string_view(each.path.native()));
  });
  return all;
}

void require_checkpoint_name(const std::string& name) {
  const bool is_plain = std::ranges::none_of(
      name, [](char c) { return c == '/' || static_cast<unsigned char>(c) < 0x20; });
  if (is_plain && !name.empty() && name.size() <= kLongestName && name_of_entry(name) == name)
    return;
  throw Error(
      Error::kCheckpoint,
      cat("a checkpoint cannot be named '", name.substr(0, kLongestName), "'. A name has 1 to ",
          kLongestName, " bytes and no slash, does not begin with a dot or hold '", kSetAside,
          "', and is not '", kLatest, "'"));
}

}  // namespace weightsync
