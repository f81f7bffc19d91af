#include "python/binding/checkpoints.h"

#include <nanobind/stl/set.h>

#include "sync/checkpoint/integrity.h"
#include "sync/checkpoint/reader.h"

namespace weightsync::python {

using namespace trainer_side;

namespace {

std::string to_bytes(nb::handle bytes) {
  const auto held = nb::cast<nb::bytes>(bytes);
  return {held.c_str(), held.size()};
}

nb::bytes from_path(const Path& path) {
  return nb::bytes(path.c_str(), path.native().size());
}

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

std::optional<Resumed> to_resumed(nb::handle given) {
  if (given.is_none()) return std::nullopt;
  return Resumed{.run = nb::cast<std::string>(given.attr("run")),
                 .step = nb::cast<int64_t>(given.attr("step")),
                 .epoch = nb::cast<std::optional<double>>(given.attr("epoch")),
                 .restarts = nb::cast<int64_t>(given.attr("restarts")),
                 .number = nb::cast<int64_t>(given.attr("number")),
                 .is_from_upload = nb::cast<bool>(given.attr("is_from_upload")),
                 .own_restarts = nb::cast<int64_t>(given.attr("own_restarts"))};
}

// The addresses are those of contiguous tensors on the host.
void add_tensors(nb::handle infos, nb::handle addresses, Manifest& tensors,
                 std::vector<TensorView>& views) {
  for (const nb::handle info : nb::list(infos)) tensors.push_back(to_info(info));
  for (const uintptr_t address : nb::cast<std::vector<uintptr_t>>(addresses)) {
    const TensorInfo& info = tensors.at(views.size());
    views.push_back(TensorView::contiguous(to_pointer(address), info.dtype, info.shape));
  }
}

// Converts (name, bytes), or (name, infos, addresses, whether NaN is refused, checksum or None).
ResumeFile to_resume_file(const nb::tuple& items) {
  ResumeFile file{nb::cast<std::string>(items[0])};
  if (items.size() == 2) {
    file.text = to_bytes(items[1]);
    return file;
  }
  add_tensors(items[1], items[2], file.tensors, file.views);
  file.refuses_nan = nb::cast<bool>(items[3]);
  if (!items[4].is_none()) file.hardlink = nb::cast<FileChecksum>(items[4]);
  return file;
}

std::string text_of(const FolderEntry& listed) {
  Json json = listed.metadata ? listed.metadata->summary() : Json{{"fault", listed.fault}};
  json["name"] = listed.name;
  json["has_newer_format"] = listed.has_newer_format;
  json["is_abandoned"] = listed.is_abandoned;
  json["can_resume"] = listed.metadata && listed.metadata->can_resume();
  json["has_state"] = listed.metadata && listed.metadata->has_state();
  json["files"] = Json::array();
  for (const auto& [name, checksum] : listed.metadata ? listed.metadata->files : FileChecksums())
    json["files"].push_back(name);
  return dump_json(json);
}

// Appends (info, offset, pages) to `all`.
void add_mapped(nb::list& all, const TensorInfo& info, const std::byte* data,
                const std::shared_ptr<Mapping>& file) {
  all.append(nb::make_tuple(from_manifest({info})[0], data - file->data(), Pages{file}));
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
    Json all = Json::array();
    for (const Damage& damage :
         damage_in(checkpoint, CheckpointMetadata::read(checkpoint), {part, parts}))
      all.push_back(Json::array({damage.text, damage.is_vital}));
    return dump_json(all);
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
  policy.resumed = [find = share(saving.attr("resumed"))] {
    return in_python([&] { return to_resumed((*find)()); });
  };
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
  return [make = share(nb::borrow(make))](const VersionSchema& schema) {
    return in_python([&] {
      const Conversions none;
      const Conversions& all = schema.conversions ? *schema.conversions : none;
      const auto listed = nb::cpp_function([&] {
        return nb::make_tuple(from_manifest(schema.manifest), all.renamed, all.wrappers);
      });
      const nb::object made = (*make)(schema.hash + all.hash, listed);
      Sidecars sidecars{to_files(made.attr("files")),
                        nb::cast<std::set<std::string>>(made.attr("tied")),
                        nb::cast<std::map<std::string, std::string>>(made.attr("adapter_names")),
                        nb::cast<bool>(made.attr("is_trainable_only")),
                        nb::cast<std::string>(made.attr("stem")),
                        nb::cast<std::set<std::string>>(made.attr("extra"))};
      const nb::object copied = made.attr("carried");
      add_tensors(copied.attr("infos"), copied.attr("addresses"), sidecars.copied.tensors,
                  sidecars.copied.views);
      sidecars.copied.lease = share(copied);
      return sidecars;
    });
  };
}

std::function<CheckpointLabel()> to_label(nb::handle make) {
  return [make = share(nb::borrow(make))] {
    return in_python([&] {
      const nb::object made = (*make)();
      return CheckpointLabel{nb::cast<std::string>(made[0]), nb::cast<bool>(made[1]), std::nullopt,
                             nb::cast<Metrics>(made[2])};
    });
  };
}

// `make` returns (files, HardlinkIndex or None, lease, whether the tensors are the trainer's own).
std::function<ResumeFiles()> to_state(nb::handle make) {
  return [make = share(nb::borrow(make))] {
    return in_python([&] {
      const GcPause paused;
      const nb::object made = (*make)();
      ResumeFiles state{.lease = share(made[2]), .are_live = nb::cast<bool>(made[3])};
      if (!made[1].is_none()) state.hardlinks = nb::cast<std::shared_ptr<HardlinkIndex>>(made[1]);
      for (const nb::handle file : nb::list(made[0]))
        state.files.push_back(to_resume_file(nb::cast<nb::tuple>(file)));
      return state;
    });
  };
}

std::function<void()> to_check(nb::handle check) {
  return [check = share(nb::borrow(check))] { in_python([&] { (*check)(); }); };
}

void bind_checkpoints(nb::module_& module) {
  bind_reading(module);
  module.def("require_checkpoint_name", require_checkpoint_name);
  module.def("is_in_memory", [](nb::handle path) { return is_in_memory(to_bytes(path)); });
  module.def("config_differences", [](nb::handle of_model, nb::handle saved) {
    return compare_configs({to_config(of_model), "the model"}, {to_config(saved), "the checkpoint"})
        .differences;
  });
  module.def("digest_of", [](nb::handle given) {
    const TensorView view = to_view(given);
    return tensor_digest(sum_tensors({view}).front(), view.dtype, view.shape);
  });
  nb::class_<FileChecksum>(module, "FileChecksum")
      .def("__init__",
           [](FileChecksum* self, const nb::list& infos, const std::vector<std::string>& digests) {
             Manifest tensors;
             for (const nb::handle info : infos) tensors.push_back(to_info(info));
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
