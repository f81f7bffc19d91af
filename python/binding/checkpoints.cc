#include "python/binding/checkpoints.h"

#include <nanobind/stl/set.h>

#include "sync/checkpoint/integrity.h"
#include "sync/checkpoint/reader.h"

namespace weightsync::python {

using namespace trainer_side;

namespace {

std::map<std::string, std::string> to_files(nb::handle files) {
  std::map<std::string, std::string> all;
  for (const auto [name, bytes] : nb::cast<nb::dict>(files))
    all[nb::cast<std::string>(name)] = to_bytes(bytes);
  return all;
}

class PythonUploads final : public Uploads {
 public:
  explicit PythonUploads(nb::object uploads) : uploads_(share(std::move(uploads))) {}

  void add(const Path& checkpoint, const Path& mark) override {
    in_python([&] { uploads_->attr("add")(from_path(checkpoint), from_path(mark)); });
  }
  void check() override {
    in_python([&] { uploads_->attr("check")(); });
  }
  void finish() override {
    in_python([&] { uploads_->attr("finish")(); });
  }

 private:
  Shared uploads_;
};

// The addresses are those of contiguous tensors on the host.
std::vector<TensorView> views_at(const std::vector<uintptr_t>& addresses, const Manifest& tensors) {
  std::vector<TensorView> views;
  views.reserve(addresses.size());
  for (size_t i = 0; i < addresses.size(); ++i)
    views.push_back(
        TensorView::contiguous(to_pointer(addresses[i]), tensors.at(i).dtype, tensors[i].shape));
  return views;
}

void construct_save_args(SaveArgs* self, const nb::kwargs& given) {
  new (self) SaveArgs{.epoch = nb::cast<std::optional<double>>(given["epoch"]),
                      .exports = nb::cast<bool>(given["exports"]),
                      .exported = to_factory<Model>(given["exported"]),
                      .sidecars = to_sidecars(given["sidecars"]),
                      .label = to_factory<CheckpointLabel>(given["label"]),
                      .state = to_factory<ResumeFiles>(given["state"]),
                      .check_state = to_callback<void>(given["check_state"])};
}

void bind_saving(nb::module_& module) {
  nb::class_<SaveArgs>(module, "SaveArgs").def("__init__", construct_save_args);
  nb::class_<CheckpointLabel>(module, "CheckpointLabel")
      .def(nb::init<std::string, bool, std::optional<double>, Metrics>());
  nb::class_<Resumed>(module, "Resumed")
      .def(nb::init<std::string, int64_t, std::optional<double>, int64_t, int64_t, bool, int64_t>())
      .def(nb::init<const Resumed&>())
      .def_ro("number", &Resumed::number)
      .def_rw("is_from_upload", &Resumed::is_from_upload);
  nb::class_<CopiedTensors>(module, "CopiedTensors")
      .def("__init__",
           [](CopiedTensors* self, const Manifest& tensors, const std::vector<uintptr_t>& addresses,
              nb::object lease) {
             new (self)
                 CopiedTensors{tensors, views_at(addresses, tensors), share(std::move(lease))};
           })
      .def_ro("tensors", &CopiedTensors::tensors);
  nb::class_<ResumeFile>(module, "ResumeFile")
      .def("__init__", [](ResumeFile* self, const std::string& name,
                          const nb::bytes& text) { new (self) ResumeFile{name, to_bytes(text)}; })
      .def("__init__", [](ResumeFile* self, const std::string& name, nb::handle tensors,
                          const std::vector<uintptr_t>& addresses, bool refuses_nan,
                          const std::optional<FileChecksum>& hardlink) {
        new (self) ResumeFile{name, "", moved_from<TensorInfo>(tensors), {}, refuses_nan, hardlink};
        self->views = views_at(addresses, self->tensors);
      });
  nb::class_<ResumeFiles>(module, "ResumeFiles")
      .def("__init__", [](ResumeFiles* self, nb::handle files,
                          const std::optional<std::shared_ptr<HardlinkIndex>>& hardlinks,
                          nb::object lease, bool are_live) {
        new (self) ResumeFiles{moved_from<ResumeFile>(files), hardlinks.value_or(nullptr),
                               share(std::move(lease)), are_live};
      });
}

std::string text_of(const FolderEntry& listed) {
  Json json = listed.metadata ? listed.metadata->summary() : Json{{"fault", listed.fault}};
  json["name"] = listed.name;
  json["has_newer_format"] = listed.has_newer_format;
  json["is_abandoned"] = listed.is_abandoned;
  json["can_resume"] = listed.metadata && listed.metadata->can_resume();
  json["has_state"] = listed.metadata && listed.metadata->has_state();
  json["files"] = Json::object();
  for (const auto& [name, checksum] : listed.metadata ? listed.metadata->files : FileChecksums())
    json["files"][name] = checksum.bytes;
  return dump_json(json);
}

Json json_of(const std::vector<Damage>& found) {
  Json all = Json::array();
  for (const Damage& damage : found) all.push_back(Json::array({damage.text, damage.is_vital}));
  return all;
}

// Appends (info, offset, pages) to `all`.
void add_mapped(nb::list& all, const TensorInfo& info, const std::byte* data,
                const std::shared_ptr<Mapping>& file) {
  all.append(nb::make_tuple(TensorInfo(info), data - file->data(), Pages{file}));
}

void bind_reading(nb::module_& module) {
  // Each path is a checkpoint, or a folder of checkpoints. Of two identical checkpoints, the one
  // from the later path counts as newer.
  module.def("list_checkpoints", [](const nb::args& paths) {
    nb::list all;
    try {
      std::vector<FolderEntry> found;
      for (const nb::handle path : paths) {
        const Path folder = resolve_latest(to_bytes(path));
        std::ranges::move(
            is_a_checkpoint(folder) ? std::vector{read_entry(folder)} : list_checkpoints(folder),
            std::back_inserter(found));
      }
      sort_by_age(found);
      for (const FolderEntry& each : found)
        all.append(nb::make_tuple(from_path(each.path), text_of(each)));
    } catch (const std::exception& error) {
      throw restated(error, "", Error::kCheckpoint);
    }
    return all;
  });
  module.def("damage_in", [](nb::handle path, size_t part, size_t parts) {
    const Path checkpoint = to_bytes(path);
    const WithoutGil released;
    return dump_json(
        json_of(damage_in(checkpoint, CheckpointMetadata::read(checkpoint), {part, parts})));
  });
  module.def("damage_in_files", [](nb::handle path, const std::set<std::string>& names,
                                   bool with_tensors) {
    const Path checkpoint = to_bytes(path);
    const WithoutGil released;
    CheckpointMetadata metadata = CheckpointMetadata::read(checkpoint);
    std::erase_if(metadata.files, [&](const auto& file) { return !names.contains(file.first); });
    return dump_json(json_of(
        damage_in(checkpoint, metadata,
                  {.with_exported_tensors = with_tensors, .with_state_tensors = with_tensors})));
  });
  module.def("map_file", [](nb::handle path) {
    const auto file = File(to_bytes(path), File::kRead).map();
    nb::list all;
    for (const auto& [info, offset] :
         parse_safetensors({file->data(), static_cast<size_t>(file->size())}))
      add_mapped(all, info, file->data() + offset, file);
    return all;
  });
  module.def("map_folder", [](nb::handle path) {
    const CheckpointFolder folder(to_bytes(path));
    nb::list all;
    for (size_t i = 0; i < folder.tensors.size(); ++i) {
      const std::byte* data = folder.views[i].data;
      add_mapped(all, folder.tensors[i], data,
                 *std::ranges::find_if(folder.files, [&](const auto& file) {
                   return data > file->data() && data <= file->data() + file->size();
                 }));
    }
    return all;
  });
}

}  // namespace

SaveOptions to_save_options(nb::handle saving) {
  if (saving.is_none()) return {};
  const nb::object given = saving.attr("checkpoints");
  const auto count = [&](const char* name) {
    return nb::cast<std::optional<int64_t>>(given.attr(name)).value_or(0);
  };
  const auto flag = [&](const char* name) { return nb::cast<bool>(given.attr(name)); };
  SaveOptions options{.folder = to_bytes(saving.attr("folder")),
                      .shard_bytes = nb::cast<int64_t>(saving.attr("shard_bytes"))};
  CheckpointPolicy& policy = options.policy;
  policy.interval = {count("every"),
                     count("every_epochs"),
                     nb::cast<std::optional<double>>(given.attr("every_minutes")).value_or(0),
                     flag("first"),
                     flag("final"),
                     count("state_every")};
  policy.retention = {count("keep_last"), count("keep_every"), count("keep_best"),
                      nb::cast<std::optional<std::string>>(given.attr("metric")).value_or(""),
                      flag("higher_is_better")};
  policy.overwrite = flag("overwrite");
  policy.latest = flag("latest");
  policy.resumed = to_callback<std::optional<Resumed>>(saving.attr("resumed"));
  if (const nb::object run = saving.attr("on_export"); !run.is_none()) {
    policy.on_export = [run = share(run)](const Path& draft) {
      in_python([&] { (*run)(from_path(draft)); });
    };
  }
  if (const nb::object make = saving.attr("checksums"); !make.is_none()) {
    policy.checksums = [make = share(make)](const Path& draft,
                                            const std::vector<std::string>& names) {
      return in_python([&] { return to_files((*make)(from_path(draft), names)); });
    };
  }
  if (const nb::object uploads = saving.attr("uploads"); !uploads.is_none())
    policy.uploads = std::make_shared<PythonUploads>(uploads);
  return options;
}

std::function<Sidecars(const VersionSchema&)> to_sidecars(nb::handle make) {
  if (make.is_none()) return nullptr;
  return [make = share(nb::borrow(make))](const VersionSchema& schema) {
    return in_python([&] {
      const Conversions none;
      const Conversions& all = schema.conversions ? *schema.conversions : none;
      const auto listed = nb::cpp_function([&] {
        return nb::make_tuple(from_manifest(schema.manifest), all.renamed, all.wrappers);
      });
      const nb::object made = (*make)(schema.hash + all.hash, listed);
      return Sidecars{to_files(made.attr("files")),
                      nb::cast<std::set<std::string>>(made.attr("tied")),
                      nb::cast<std::map<std::string, std::string>>(made.attr("adapter_names")),
                      nb::cast<bool>(made.attr("is_trainable_only")),
                      nb::cast<std::string>(made.attr("stem")),
                      nb::cast<std::set<std::string>>(made.attr("extra")),
                      nb::cast<CopiedTensors>(made.attr("carried"))};
    });
  };
}

void bind_checkpoints(nb::module_& module) {
  bind_reading(module);
  bind_saving(module);
  module.def("require_checkpoint_name", require_checkpoint_name);
  module.def("is_in_memory", [](nb::handle path) { return is_in_memory(to_bytes(path)); });
  module.def("config_differences", [](const SharedConfig& of_model, const SharedConfig& saved) {
    return compare_configs({of_model, "the model"}, {saved, "the checkpoint"}).differences;
  });
  module.def("digest_of", [](const TensorView& view) {
    return tensor_digest(sum_tensors({view}).front(), view.dtype, view.shape);
  });
  nb::class_<FileChecksum>(module, "FileChecksum")
      .def("__init__", [](FileChecksum* self, const Manifest& tensors, const Digests& digests) {
        new (self) FileChecksum(checksum_for(tensors, digests));
      });
  nb::class_<HardlinkIndex>(module, "HardlinkIndex")
      .def("__init__",
           [](HardlinkIndex* self, const nb::list& given) {
             std::vector<Path> places;
             for (const nb::handle place : given) places.emplace_back(to_bytes(place));
             new (self) HardlinkIndex(places);
           })
      .def("may_have", &HardlinkIndex::may_have, ReleasesGil());
}

}  // namespace weightsync::python
