// Python bindings of stores and of downloads from a URL.
#include "python/binding/stores.h"

#include "server_side/follow/store_follower.h"
#include "sync/store/download.h"

namespace weightsync::python {

StoreAccess to_store_access(nb::handle access) {
  if (access.is_none()) return {};
  StoreAccess made{.location = to_bytes(access.attr("location")),
                   .program = {},
                   .settings = nb::cast<std::string>(access.attr("settings")),
                   .timeout = nb::cast<double>(access.attr("timeout"))};
  for (const nb::handle word : access.attr("program")) made.program.push_back(to_bytes(word));
  return made;
}

trainer_side::StoreOptions to_store_options(nb::handle store, nb::handle access) {
  if (store.is_none()) return {};
  return {.access = to_store_access(access),
          .anchor_every = nb::cast<int64_t>(store.attr("anchor_every")),
          .keep_last = nb::cast<std::optional<int64_t>>(store.attr("keep_last"))};
}

void bind_stores(nb::module_& module) {
  module.def("require_readable", [](nb::handle given) {
    const StoreAccess access = to_store_access(given);
    interruptibly([&] { server_side::StoreFollower::require_readable(Store(objects_at(access))); });
  });
  struct Downloads {
    std::shared_ptr<ObjectStorage> objects;
  };
  nb::class_<Downloads>(module, "Downloads")
      .def("__init__",
           [](Downloads* self, nb::handle access) {
             new (self) Downloads{objects_at(to_store_access(access))};
           })
      .def("files",
           [](const Downloads& self, const std::string& folder, const FileSizes& files,
              nb::handle into, bool shows_progress) {
             const Path path = to_bytes(into);
             interruptibly(
                 [&] { download_files(*self.objects, folder, files, path, shows_progress); });
           })
      .def("headers", [](const Downloads& self, const std::string& folder, const FileSizes& files,
                         nb::handle into) {
        const Path path = to_bytes(into);
        interruptibly([&] { download_headers(*self.objects, folder, files, path); });
      });
}

}  // namespace weightsync::python
