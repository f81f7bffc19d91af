// The objects under one location, which is a folder or a URL. The interface asks only for what
// every object store can do: it has no rename, no lock and no conditional write.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sync/base/error.h"

namespace weightsync {

/// How to reach a location.
struct StoreAccess {
  std::string location;
  /// For a URL: the command of the program that calls fsspec (see remote_objects.cc), and the JSON
  /// object with its settings, if it has any.
  std::vector<std::string> program{"weightsync-python", "objects"};
  std::string settings;
  double timeout = 60;  // for how long a call is tried again, beyond the time that its bytes need
};

/// A failure that a second try would repeat, such as wrong credentials.
class PermanentStoreError : public Error {
 public:
  explicit PermanentStoreError(const std::string& message) : Error(kStore, message) {}
};

/// Names are relative, with '/' between folders. Every method is thread-safe. A call to a URL has
/// a deadline, and a call to a folder waits as long as the file system does.
class ObjectStorage {
 public:
  virtual ~ObjectStorage() = default;
  ObjectStorage(const ObjectStorage&) = delete;
  ObjectStorage& operator=(const ObjectStorage&) = delete;

  /// The location without its password, for messages.
  const std::string& shown() const { return shown_; }

  /// Throws PermanentStoreError if the location's bucket does not exist.
  virtual void require_bucket() {}
  /// Returns the sorted names in a folder, without hidden ones. A missing folder has none. The list
  /// may be stale.
  std::vector<std::string> list(const std::string& folder);

  /// Throws if the object is missing, or ends before `into` is full.
  void read(const std::string& name, int64_t offset, std::span<std::byte> into);
  /// Throws if the object has more than `limit` bytes.
  std::string read_all(const std::string& name, int64_t limit);
  /// Returns the bytes from `offset` on: `most` of them, or fewer if the object ends first.
  std::string read_some(const std::string& name, int64_t offset, int64_t most);

  /// Writes the object's bytes from `offset` on into the span. A byte may be asked for again.
  using Fill = std::function<void(int64_t offset, std::span<std::byte>)>;
  void write(const std::string& name, int64_t size, const Fill& fill);
  void write(const std::string& name, std::span<const std::byte> bytes);
  void write(const std::string& name, std::string_view text) {
    write(name, std::as_bytes(std::span(text)));
  }
  /// Removes an object, or a folder with all that is in it. Either may be gone already.
  void remove(const std::string& name);

 protected:
  explicit ObjectStorage(std::string shown) : shown_(std::move(shown)) {}

  /// Returns the memory for the given number of bytes.
  using Place = std::function<std::span<std::byte>(int64_t size)>;
  /// These get only names that stay inside the location.
  virtual std::vector<std::string> list_names(const std::string& folder) = 0;
  virtual void read_object(const std::string& name, int64_t offset, int64_t most,
                           const Place& place) = 0;
  virtual void write_object(const std::string& name, int64_t size, const Fill& fill) = 0;
  virtual void remove_tree(const std::string& name) = 0;

  /// Calls `fill` for one window of the object after the other, and `take` with each.
  static void for_each_window(int64_t size, const Fill& fill,
                              const std::function<void(std::span<const std::byte>)>& take);

 private:
  std::string shown_;
};

/// Returns whether the text is the URL of a file system, rather than a folder or an engine's URL.
bool is_storage_url(const std::string& text);

/// Opens nothing yet.
std::shared_ptr<ObjectStorage> objects_at(const StoreAccess& access);
std::shared_ptr<ObjectStorage> folder_objects(const std::string& folder);
std::shared_ptr<ObjectStorage> remote_objects(const StoreAccess& access);

/// Runs the steps on as many threads as hide a store's latency. No step begins after a failure,
/// which is thrown once the others have ended.
void in_parallel_requests(size_t count, const std::function<void(size_t)>& step);

}  // namespace weightsync
