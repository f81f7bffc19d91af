// Python bindings of the trainer's side: Publisher, Update and FullTensors.
#include "python/binding/checkpoints.h"
#include "python/binding/loaders.h"
#include "trainer_side/capture/full_tensors.h"
#include "trainer_side/publisher.h"

namespace weightsync::python {
namespace {

using namespace trainer_side;

template <typename T>
nb::object memory_of(std::span<T> values) {
  constexpr int kWritable = 0x200;  // PyBUF_WRITE, which the stable ABI names only from 3.11
  // Writable even where it is only read, because torch warns of read-only buffers.
  auto* data = const_cast<char*>(reinterpret_cast<const char*>(values.data()));
  return nb::steal(
      PyMemoryView_FromMemory(data, static_cast<Py_ssize_t>(values.size_bytes()), kWritable));
}

// A Group that runs its collectives on a torch process group, through Python.
class TorchGroup final : public Group {
 public:
  explicit TorchGroup(const nb::object& group)
      : Group(nb::cast<int>(group.attr("rank")), nb::cast<int>(group.attr("size"))),
        group_(share(group)),
        waits_for_gpu_(nb::cast<bool>(group.attr("waits_for_gpu"))) {}

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    if (!mine.empty()) run([&] { group_->attr("all_gather")(memory_of(mine), memory_of(all)); });
  }
  void sum(std::span<int64_t> values) override {
    if (!values.empty()) run([&] { group_->attr("sum")(memory_of(values)); });
  }

  bool waits_for_gpu() const override { return waits_for_gpu_; }
  std::byte* gpu_buffer(int device, size_t size) override {
    return in_python(
        [&] { return to_pointer(nb::cast<uintptr_t>(group_->attr("gpu_buffer")(device, size))); });
  }
  void all_gather_on_gpu(size_t at, size_t size) override {
    run([&] { group_->attr("all_gather_on_gpu")(at, size); });
  }

 private:
  template <typename Step>
  static void run(const Step& step) {
    try {
      in_python(step);
    } catch (const Error& error) {
      throw GroupError(error.what());
    }
  }

  Shared group_;
  bool waits_for_gpu_;
};

std::shared_ptr<Group> to_group(const nb::object& group) {
  if (group.is_none()) return std::make_shared<SingleRankGroup>();
  return std::make_shared<TorchGroup>(group);
}

// Converts (names, shape, dtype, role, whether replicas agree, axis, offset, chunk, splits, view).
LocalTensor to_local_tensor(nb::handle given) {
  const auto items = nb::cast<nb::tuple>(given);
  Sharding sharding{nb::cast<int>(items[5]), nb::cast<int64_t>(items[6]),
                    nb::cast<int64_t>(items[7])};
  for (const nb::handle split : nb::cast<nb::tuple>(items[8])) {
    sharding.splits.push_back({nb::cast<int>(split[0]), nb::cast<int>(split[1]),
                               nb::cast<int64_t>(split[2]), nb::cast<int64_t>(split[3])});
  }
  return {to_info(items), std::move(sharding), nb::cast<bool>(items[4]), to_view(items[9])};
}

// Converts (dtype, block, nested block), followed by the addresses of (table, absmax, nested table,
// nested absmax, nested offset).
Unpacking to_unpacking(const nb::tuple& items) {
  const auto address = [&](size_t i) { return to_pointer(nb::cast<uintptr_t>(items[i])); };
  const auto floats = [&](size_t i) { return reinterpret_cast<const float*>(address(i)); };
  return {.table = floats(3),
          .dtype = to_dtype(items[0]),
          .block = nb::cast<int64_t>(items[1]),
          .absmax = address(4),
          .nested_table = floats(5),
          .nested_absmax = floats(6),
          .nested_offset = floats(7),
          .nested_block = nb::cast<int64_t>(items[2])};
}

// Converts (dtype or None, whether FP8 scales are per channel).
Encoding to_encoding(nb::handle encoding) {
  return {to_optional_dtype(encoding[0]), nb::cast<bool>(encoding[1])};
}

// Adds trained token rows, given as (rows, indices), or a LoRA adapter, given as (a, b, transposed,
// scale, experts, magnitude or None).
void add_change(ModelTensor& tensor, const nb::tuple& items) {
  if (items.size() == 2) {
    tensor.tokens.push_back({to_local_tensor(items[0]), nb::cast<std::vector<int64_t>>(items[1])});
    return;
  }
  tensor.adapters.push_back(
      {to_local_tensor(items[0]), to_local_tensor(items[1]), nb::cast<bool>(items[2]),
       static_cast<float>(nb::cast<double>(items[3])), nb::cast<int64_t>(items[4]),
       items[5].is_none() ? std::nullopt : std::optional(to_local_tensor(items[5]))});
}

Model to_model(const nb::tuple& described) {
  Model model;
  const nb::list tensors(described[0]);
  model.tensors.reserve(tensors.size());
  for (const nb::handle entry : tensors) {
    ModelTensor& tensor = model.tensors.emplace_back(ModelTensor{to_local_tensor(entry[0])});
    for (const nb::handle change : nb::cast<nb::tuple>(entry[1]))
      add_change(tensor, nb::cast<nb::tuple>(change));
    tensor.info.is_kept = nb::cast<bool>(entry[2]);
    if (!entry[3].is_none()) tensor.quantised = to_unpacking(nb::cast<nb::tuple>(entry[3]));
  }
  const auto positions = nb::cast<std::vector<int32_t>>(described[1]);
  if (positions.size() > kMostAxes)
    throw Error(cat("the model is sharded over more than ", kMostAxes, " process groups"));
  std::ranges::copy(positions, model.positions.begin());
  model.device = to_device(described[2]);
  model.stream = to_pointer(nb::cast<uintptr_t>(described[3]));
  model.conversions = to_conversions(described[4]);
  model.config = to_config(described[5]);
  return model;
}

// The caller keeps `describe` alive.
Describe to_describe(nb::handle describe) {
  return [describe] {
    return in_python([&] {
      const GcPause paused;
      return to_model(nb::tuple(describe()));
    });
  };
}

// Converts (epoch, whether it exports, describe or None, sidecars or None, label, state or None,
// check_state or None).
SaveArgs to_save_args(nb::handle given) {
  SaveArgs save_args{nb::cast<std::optional<double>>(given[0]), nb::cast<bool>(given[1])};
  if (!given[2].is_none()) save_args.exported = to_describe(given[2]);
  if (!given[3].is_none()) save_args.sidecars = to_sidecars(given[3]);
  save_args.label = to_label(given[4]);
  if (!given[5].is_none()) save_args.state = to_state(given[5]);
  if (!given[6].is_none()) save_args.check_state = to_check(given[6]);
  return save_args;
}

PublisherOptions publisher_options(const nb::kwargs& given) {
  PublisherOptions options{.urls = nb::cast<std::vector<std::string>>(given["urls"]),
                           .checkpoints = to_save_options(given["checkpoints"]),
                           .sidecars = to_sidecars(given["sidecars"]),
                           .encoding = to_encoding(given["dtype"]),
                           .checkpoint_encoding = to_encoding(given["checkpoint_dtype"]),
                           .transport = nb::cast<std::string>(given["transport"]),
                           .snapshot = nb::cast<bool>(given["snapshot"]),
                           .bucket_bytes = nb::cast<int64_t>(given["bucket_bytes"]),
                           .in_flight = nb::cast<std::string>(given["in_flight"]),
                           .require = nb::cast<std::string>(given["require"]),
                           .backlog = nb::cast<std::string>(given["backlog"]),
                           .delta = nb::cast<std::optional<bool>>(given["delta"]),
                           .run_id = nb::cast<std::string>(given["run_id"]),
                           .token = Token::from(to_token(given["token"])),
                           .timeout = nb::cast<double>(given["timeout"]),
                           .connect_timeout = nb::cast<double>(given["connect_timeout"])};
  if (const nb::object list = given["list_urls"]; !list.is_none()) {
    options.list_urls = [list = share(list)] {
      return in_python([&] { return nb::cast<std::vector<std::string>>((*list)()); });
    };
  }
  if (const nb::object tool = given["tool"]; !tool.is_none()) {
    options.is_push = true;
    options.force = nb::cast<bool>(tool.attr("force"));
    options.on_bucket = [tool = share(tool)](double done) {
      in_python([&] { tool->attr("on_bucket")(done); });
    };
  }
  for (const nb::handle receiver : nb::list(given["receivers"]))
    options.receivers.push_back(nb::cast<LocalControl&>(receiver).control);
  for (const nb::handle sink : nb::list(given["sinks"]))
    options.sinks.push_back(to_sink(sink, options.run_id));
  return options;
}

nb::list from_engines(const std::vector<EngineReport>& reports) {
  nb::list engines;
  for (const EngineReport& engine : reports)
    engines.append(nb::make_tuple(engine.name, engine.transport, engine.bytes_sent,
                                  engine.pause_seconds, nb::tuple(nb::cast(engine.notes))));
  return engines;
}

nb::object from_report(const Report& report) {
  return nb::make_tuple(report.step, report.version_id, report.capture_seconds,
                        report.serving_seconds, report.saved_seconds, from_engines(report.engines),
                        nb::bytes(report.checkpoint.data(), report.checkpoint.size()),
                        report.phases, report.left_behind, report.skipped);
}

// Python closes every publisher before it drops it, so the destructor never waits with the GIL.
void bind_publisher(nb::module_& module) {
  nb::class_<Publisher>(module, "Publisher")
      .def("__init__",
           [](Publisher* self, const nb::kwargs& given) {
             const std::shared_ptr<Group> group = to_group(given["group"]);
             const Describe describe = to_describe(given["describe"]);
             PublisherOptions options = publisher_options(given);
             construct_interruptibly(self, group, describe, std::move(options));
           })
      .def(
          "publish",
          [](Publisher& self, nb::handle describe, int64_t step, std::optional<bool> save,
             nb::handle given) {
            const SaveArgs save_args = to_save_args(given);
            return result_of(
                [&] { return self.publish(to_describe(describe), step, save, save_args); });
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("save",
           [](Publisher& self, nb::handle describe, int64_t step, nb::handle given) {
             const SaveArgs save_args = to_save_args(given);
             return result_of([&] { return self.save(to_describe(describe), step, save_args); });
           })
      .def("save_final",
           [](Publisher& self, nb::handle describe, nb::handle given) {
             const SaveArgs save_args = to_save_args(given);
             return result_of([&] { return self.save_final(to_describe(describe), save_args); });
           })
      .def("preview",
           [](Publisher& self, nb::handle describe) {
             const Preview preview = result_of([&] { return self.preview(to_describe(describe)); });
             Manifest sent = preview.schema->manifest;
             std::erase_if(sent, [](const TensorInfo& info) { return info.is_kept; });
             return nb::make_tuple(from_manifest(sent), from_engines(preview.engines),
                                   preview.left_behind, preview.snapshot_bytes * preview.snapshots);
           })
      .def("release", [](Publisher& self) { interruptibly([&] { self.release(); }); })
      .def("cancel", [](Publisher& self) { interruptibly([&] { self.cancel(); }); })
      .def("close", [](Publisher& self, bool collective) {
        interruptibly([&] { self.close(collective); });
      });

  nb::class_<Update>(module, "Update")
      .def("done", &Update::done)
      .def("wait", [](Update& self, uint8_t until, double seconds) {
        std::optional<Report> report;
        {
          const WithoutGil released;
          report = self.wait(static_cast<Update::Until>(until), after(seconds));
        }
        return report ? from_report(*report) : nb::none();
      });
}

struct HeldFullTensors {
  std::shared_ptr<Group> group;
  FullTensors tensors;
};

void bind_full_tensors(nb::module_& module) {
  nb::class_<HeldFullTensors>(module, "FullTensors")
      .def("__init__",
           [](HeldFullTensors* self, const nb::kwargs& given) {
             const std::shared_ptr<Group> group = to_group(given["group"]);
             const Describe describe = to_describe(given["describe"]);
             const Encoding encoding = to_encoding(given["dtype"]);
             const WithoutGil released;
             new (self) HeldFullTensors{group, FullTensors(*group, describe, encoding)};
           })
      .def("manifest",
           [](const HeldFullTensors& self) { return from_manifest(self.tensors.manifest()); })
      .def("buckets",
           [](const HeldFullTensors& self, int64_t bytes) { return self.tensors.buckets({bytes}); })
      .def(
          "fill",
          [](HeldFullTensors& self, size_t first, const std::vector<uintptr_t>& addresses,
             uintptr_t stream, double timeout) {
            std::vector<std::byte*> outs(addresses.size());
            std::ranges::transform(addresses, outs.begin(), to_pointer);
            self.tensors.fill(first, outs, to_pointer(stream), after(timeout));
          },
          ReleasesGil());
}

}  // namespace

void bind_trainer_side(nb::module_& module) {
  bind_publisher(module);
  bind_full_tensors(module);
}

}  // namespace weightsync::python
