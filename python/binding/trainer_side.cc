// Python bindings of the trainer's side: Publisher, Update and FullTensors.
#include "python/binding/checkpoints.h"
#include "python/binding/group.h"
#include "python/binding/loaders.h"
#include "python/binding/sglang_session.h"
#include "python/binding/stores.h"
#include "trainer_side/capture/full_tensors.h"
#include "trainer_side/publisher.h"

namespace weightsync::python {
namespace {

using namespace trainer_side;

// Converts a weightsync._model.describe.Description.
ModelSource to_model_source(nb::handle description) {
  ModelSource source = to_factory<Model>(description);
  if (nb::cast<bool>(description.attr("has_fingerprint")))
    source.refresh = to_callback<std::optional<AddressUpdate>>(description.attr("refresh"));
  return source;
}

PublisherOptions publisher_options(const nb::kwargs& given) {
  PublisherOptions options{
      .urls = nb::cast<std::vector<std::string>>(given["urls"]),
      .checkpoints = to_save_options(given["checkpoints"]),
      .encoding = nb::cast<Encoding>(given["dtype"]),
      .transport = nb::cast<std::string>(given["transport"]),
      .snapshot = nb::cast<bool>(given["snapshot"]),
      .bucket_bytes = nb::cast<int64_t>(given["bucket_bytes"]),
      .delta = nb::cast<std::optional<bool>>(given["delta"]),
      .fan_out = nb::cast<std::optional<bool>>(given["fan_out"]),
      .run_id = nb::cast<std::string>(given["run_id"]),
      .serve_as = nb::cast<std::string>(given["serve_as"]),
      .token = Token::from(to_token(given["token"])),
      .timeout = nb::cast<double>(given["timeout"]),
      .connect_timeout = nb::cast<double>(given["connect_timeout"]),
      .drain_timeout = nb::cast<std::optional<double>>(given["drain_timeout"])};
  options.checkpoints.sidecars = to_sidecars(given["sidecars"]);
  options.checkpoints.encoding = nb::cast<Encoding>(given["checkpoint_dtype"]);
  options.list_urls = to_callback<std::vector<std::string>>(given["list_urls"]);
  options.on_bucket = to_callback<void, double>(given["on_bucket"]);
  options.store = to_store_options(given["store"], given["store_access"]);
  options.torch_routes = torch_routes();
  options.is_push = options.on_bucket != nullptr;
  options.force = nb::cast<bool>(given["force"]);
  options.receivers = nb::cast<std::vector<Control>>(given["receivers"]);
  for (const nb::handle sink : nb::list(given["sinks"]))
    options.sinks.push_back(to_sink(sink, options.run_id));
  return options;
}

void read_choices(const nb::kwargs& given, PublisherOptions& options) {
  options.in_flight = in_flight_named(nb::cast<std::string>(given["in_flight"]));
  options.require = Requirement::named(nb::cast<std::string>(given["require"]));
  options.backlog = backlog_named(nb::cast<std::string>(given["backlog"]));
}

void bind_reports(nb::module_& module) {
  nb::class_<EngineReport>(module, "EngineReport")
      .def_ro("name", &EngineReport::name)
      .def_ro("transport", &EngineReport::transport)
      .def_ro("bytes_sent", &EngineReport::bytes_sent)
      .def_ro("pause_seconds", &EngineReport::pause_seconds)
      .def_ro("notes", &EngineReport::notes)
      .def_ro("backend", &EngineReport::backend)
      .def_ro("source", &EngineReport::source);
  nb::class_<Report>(module, "Report")
      .def_ro("step", &Report::step)
      .def_ro("version_id", &Report::version_id)
      .def_ro("capture_seconds", &Report::capture_seconds)
      .def_ro("serving_seconds", &Report::serving_seconds)
      .def_ro("saved_seconds", &Report::saved_seconds)
      .def_ro("engines", &Report::engines)
      .def_prop_ro("checkpoint", [](const Report& self) { return from_path(self.checkpoint); })
      .def_ro("phases", &Report::phases)
      .def_ro("left_behind", &Report::left_behind)
      .def_ro("skipped", &Report::skipped)
      .def_ro("stored", &Report::stored)
      .def_ro("bytes_stored", &Report::bytes_stored)
      .def_ro("stored_seconds", &Report::stored_seconds);
  nb::class_<WorkerStaging>(module, "WorkerStaging")
      .def_ro("place", &WorkerStaging::place)
      .def_ro("bytes", &WorkerStaging::bytes);
  nb::class_<Preview>(module, "Preview")
      .def("manifest", [](const Preview& self) { return self.schema->manifest; })
      .def_ro("engines", &Preview::engines)
      .def_ro("bytes_by_transport", &Preview::bytes_by_transport)
      .def_ro("staging", &Preview::staging)
      .def_ro("left_behind", &Preview::left_behind)
      .def_ro("snapshot_bytes", &Preview::snapshot_bytes)
      .def_ro("snapshots", &Preview::snapshots);
  nb::enum_<Update::Until>(module, "Until")
      .value("SERVING", Update::kUntilServing)
      .value("SAVED", Update::kUntilSaved)
      .value("STORED", Update::kUntilStored)
      .value("ALL", Update::kUntilAll);
  nb::class_<Update>(module, "Update")
      .def("done", &Update::done)
      .def(
          "wait",
          [](Update& self, Update::Until until, double seconds) {
            return self.wait(until, after(seconds));
          },
          ReleasesGil());
}

// Calls a method of the publisher that takes the model first.
template <auto kMethod, typename... Arguments>
auto call_with_model(Publisher& self, nb::handle describe, Arguments... arguments) {
  const ModelSource model = to_model_source(describe);
  return result_of([&] { return (self.*kMethod)(model, arguments...); });
}

// Likewise, and empties `save_args`. Python's collector cannot see the callbacks in there, so a
// traceback that refers back to that object would never be freed.
template <auto kMethod, typename... Arguments>
auto call_with_save_args(Publisher& self, nb::handle describe, SaveArgs& save_args,
                         Arguments... arguments) {
  return call_with_model<kMethod>(self, describe, arguments..., std::exchange(save_args, {}));
}

// Python closes every publisher before it drops it, so the destructor never waits with the GIL.
void bind_publisher(nb::module_& module) {
  nb::class_<Publisher>(module, "Publisher")
      .def("__init__",
           [](Publisher* self, const nb::kwargs& given) {
             const std::shared_ptr<Group> group = to_group(given["group"]);
             ModelSource describe = to_model_source(given["describe"]);
             PublisherOptions options = publisher_options(given);
             // An error that is thrown while the model is described reaches all ranks.
             if (const auto fault = failure_of([&] { read_choices(given, options); }))
               describe = [fault]() -> Model { throw Error(*fault); };
             construct_interruptibly(self, group, describe, std::move(options));
           })
      .def("publish", call_with_save_args<&Publisher::publish, int64_t, std::optional<bool>>)
      .def("save", call_with_save_args<&Publisher::save, int64_t>)
      .def("save_final", call_with_save_args<&Publisher::save_final>)
      .def("preview", call_with_model<&Publisher::preview>)
      .def("release", [](Publisher& self) { interruptibly([&] { self.release(); }); })
      .def("cancel", [](Publisher& self) { interruptibly([&] { self.cancel(); }); })
      .def("close", [](Publisher& self, bool collective) {
        interruptibly([&] { self.close(collective); });
      });
}

std::shared_ptr<FullTensors> make_full_tensors(const nb::kwargs& given) {
  const std::shared_ptr<Group> group = to_group(given["group"]);
  const ModelSource source = to_factory<Model>(given["describe"]);
  const auto encoding = nb::cast<Encoding>(given["dtype"]);
  const WithoutGil released;
  // The deleter keeps the group alive.
  return {new FullTensors(*group, source, encoding), [group](FullTensors* own) { delete own; }};
}

}  // namespace

void bind_trainer_side(nb::module_& module) {
  bind_reports(module);
  bind_publisher(module);
  module.def("full_tensors", make_full_tensors);
  nb::class_<FullTensors>(module, "FullTensors")
      .def("manifest", &FullTensors::manifest)
      .def("buckets", [](const FullTensors& self, int64_t bytes) { return self.buckets({bytes}); })
      .def(
          "fill",
          [](FullTensors& self, size_t first, const std::vector<uintptr_t>& addresses,
             uintptr_t stream, double timeout) {
            std::vector<std::byte*> outs(addresses.size());
            std::ranges::transform(addresses, outs.begin(), to_pointer);
            self.fill(first, outs, to_pointer(stream), after(timeout));
          },
          ReleasesGil());
  nb::class_<Encoding>(module, "Encoding")
      .def("__init__", [](Encoding* self, const std::optional<std::string>& dtype,
                          bool per_channel) {
        new (self) Encoding{dtype ? std::optional(to_dtype(*dtype)) : std::nullopt, per_channel};
      });
}

}  // namespace weightsync::python
