#include "sync/store/objects.h"

#include <cstring>
#include <regex>

#include "sync/base/in_parallel.h"
#include "sync/checkpoint/metadata.h"

namespace weightsync {
namespace {

constexpr int64_t kUsualObject = 256 << 10;
constexpr int64_t kLargestRead = 16 << 20;
constexpr int64_t kWriteWindow = 64 << 20;
constexpr size_t kParallelRequests = 8;

// Runs one call, and has its error name the object.
template <typename Step>
auto on_object(const char* verb, const std::string& location, const std::string& name,
               const Step& step) {
  const auto context = [&] {
    return cat("cannot ", verb, " ", location, name.empty() ? "" : "/", name, ": ");
  };
  try {
    if (!name.empty() && !stays_inside(name)) throw PermanentStoreError("that name leads outside");
    return step();
  } catch (const PermanentStoreError& error) {
    throw PermanentStoreError(context() + error.what());
  } catch (const std::exception& error) {
    throw restated(error, context(), Error::kStore);
  }
}

}  // namespace

std::vector<std::string> ObjectStorage::list(const std::string& folder) {
  std::vector<std::string> names =
      on_object("list", shown_, folder, [&] { return list_names(folder); });
  std::erase_if(names, [](const std::string& name) { return name.empty() || name[0] == '.'; });
  std::ranges::sort(names);
  return names;
}

void ObjectStorage::read(const std::string& name, int64_t offset, std::span<std::byte> into) {
  on_object("read", shown_, name, [&] {
    for (int64_t done = 0; done < std::ssize(into); done += kLargestRead) {
      const int64_t wanted = std::min(std::ssize(into) - done, kLargestRead);
      read_object(name, offset + done, wanted, [&](int64_t size) {
        if (size != wanted) throw PermanentStoreError("it is cut short");
        return into.subspan(done, size);
      });
    }
  });
}

std::string ObjectStorage::read_some(const std::string& name, int64_t offset, int64_t most) {
  std::string text;
  on_object("read", shown_, name, [&] {
    read_object(name, offset, most, [&](int64_t size) {
      text.resize(size);
      return std::as_writable_bytes(std::span(text));
    });
  });
  return text;
}

std::string ObjectStorage::read_all(const std::string& name, int64_t limit) {
  // A request's deadline grows with its size, and most objects are small.
  std::string text = read_some(name, 0, kUsualObject);
  if (std::ssize(text) == kUsualObject) text = read_some(name, 0, limit + 1);
  if (std::ssize(text) > limit)
    throw PermanentStoreError(cat(shown_, "/", name, " has more than ", limit, " bytes"));
  return text;
}

void ObjectStorage::write(const std::string& name, int64_t size, const Fill& fill) {
  on_object("write", shown_, name, [&] { write_object(name, size, fill); });
}

void ObjectStorage::write(const std::string& name, std::span<const std::byte> bytes) {
  write(name, std::ssize(bytes), [&](int64_t offset, std::span<std::byte> into) {
    std::memcpy(into.data(), bytes.data() + offset, into.size());
  });
}

void ObjectStorage::remove(const std::string& name) {
  on_object("remove", shown_, name, [&] {
    if (name.empty()) throw PermanentStoreError("that is the whole location");
    remove_tree(name);
  });
}

void ObjectStorage::for_each_window(int64_t size, const Fill& fill,
                                    const std::function<void(std::span<const std::byte>)>& take) {
  if (size == 0) return;
  const std::shared_ptr<Mapping> memory = Mapping::anonymous(std::min(size, kWriteWindow));
  for (int64_t done = 0; done < size; done += kWriteWindow) {
    check_interrupt();
    const std::span window(memory->data(), std::min(size - done, kWriteWindow));
    fill(done, window);
    take(window);
  }
}

bool is_storage_url(const std::string& text) {
  static const std::regex url("^(?!https?://)[a-z][a-z0-9+]*(::[a-z0-9+]+)*://", std::regex::icase);
  return std::regex_search(text.substr(0, 256), url);
}

std::shared_ptr<ObjectStorage> objects_at(const StoreAccess& access) {
  constexpr std::string_view kFileUrl = "file://";
  // As refuse_broken_url in weightsync/_remote/locations.py.
  static const std::regex broken("^([a-z][a-z0-9+]+:/(?!/)|(s3|gs|gcs|az|abfs)//)",
                                 std::regex::icase);
  const std::string& location = access.location;
  if (std::smatch start; std::regex_search(location, start, broken))
    throw PermanentStoreError(cat("a URL begins like s3://, and not like ", start.str()));
  if (location.starts_with(kFileUrl)) return folder_objects(location.substr(kFileUrl.size()));
  return location.find("://") == std::string::npos ? folder_objects(location)
                                                   : remote_objects(access);
}

void in_parallel_requests(size_t count, const std::function<void(size_t)>& step) {
  if (count == 0) return;
  std::atomic<bool> has_failed = false;
  const auto unless_failed = [&](size_t i) {
    try {
      check_interrupt();
      if (!has_failed) step(i);
    } catch (const std::exception&) {
      has_failed = true;
      throw;
    }
  };
  for (const std::exception_ptr& failure : in_parallel(count, unless_failed, kParallelRequests)) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace weightsync
