#include "python/binding/loaders.h"

#include "kernels/cpu/kernels.h"
#include "sync/checkpoint/loaded_tensors.h"
#include "sync/engines/engine_config.h"
#include "sync/engines/vllm_pause.h"
#include "sync/gpu/driver.h"
#include "sync/gpu/memory.h"

namespace weightsync::python {
namespace {

using trainer_side::TensorStream;

// A TensorStream as Python sees it. Python may keep this object past the call, or read it on
// another thread, so the pointer is guarded, and is cleared when the call ends.
struct BorrowedTensorStream {
  std::mutex mutex;
  TensorStream* tensor_stream = nullptr;
};

void fill(BorrowedTensorStream& borrowed, const std::vector<uintptr_t>& addresses) {
  std::vector<std::byte*> outs(addresses.size());
  std::ranges::transform(addresses, outs.begin(), to_pointer);
  const std::lock_guard lock(borrowed.mutex);
  if (borrowed.tensor_stream == nullptr)
    throw Error("the tensors can be read only within the call that got them");
  borrowed.tensor_stream->fill(outs);
}

class PythonSink final : public trainer_side::FullTensorSink {
 public:
  PythonSink(nb::handle sink, std::string run_id)
      : sink_(share(nb::borrow(sink))),
        name_(nb::cast<std::string>(sink.attr("name"))),
        config_(or_null<SharedConfig>(sink.attr("config"))),
        credentials_{.run_id = std::move(run_id)},
        coordinator_(nb::cast<std::optional<CoordinatorHandle>>(sink.attr("coordinator"))) {}

  void check(const trainer_side::VersionSchema& schema, Device /*device*/) const override {
    with_name_in_errors([&] { require_same_config(schema.config, config_); });
  }
  void connect(const std::string& incarnation, Device /*device*/, Deadline /*deadline*/) override {
    credentials_.incarnation = incarnation;
    credentials_.started = clock_reading();
    if (coordinator_) with_name_in_errors([&] { coordinator()->require_admissible(credentials_); });
  }
  void leave(const std::string& incarnation) override {
    if (const auto own = coordinator_.value_or(CoordinatorHandle()).lock())
      own->control(calls::kLeave.name, Credentials{incarnation});
  }

  std::vector<EngineReport> routes(const trainer_side::VersionSchema& schema,
                                   int64_t bytes) const override {
    EngineReport report{name_, "direct", bytes};
    const std::string note = not_compared(schema.config, config_);
    if (!note.empty()) report.notes.push_back(note);
    return {report};
  }
  std::vector<EngineReport> take(const Version& version, TensorStream& tensor_stream,
                                 trainer_side::Timeouts timeouts) override {
    EngineReport report{name_, "direct", total_bytes(tensor_stream.manifest())};
    const Clock::time_point start = Clock::now();
    with_name_in_errors([&] {
      if (!coordinator_) read(tensor_stream);
      report.pause_seconds = coordinator_ ? coordinator()->load_with(
                                                credentials_, version, [&] { read(tensor_stream); },
                                                after(timeouts.stall), timeouts.drain)
                                          : seconds_since(start);
    });
    return {report};
  }
  bool drains() const override { return coordinator_.has_value(); }

 private:
  std::shared_ptr<server_side::Coordinator> coordinator() const {
    if (auto coordinator = coordinator_.value_or(CoordinatorHandle()).lock()) return coordinator;
    throw Error("the receiver was closed");
  }

  void with_name_in_errors(const std::function<void()>& step) const {
    try {
      step();
    } catch (const std::exception& cause) {
      throw restated(cause, name_ + ": ", Error::kEngine);
    }
  }

  void read(TensorStream& tensor_stream) const {
    const auto borrowed = std::make_shared<BorrowedTensorStream>();
    borrowed->tensor_stream = &tensor_stream;
    const std::shared_ptr<void> revoke(nullptr, [&](void* /*none*/) {
      const std::lock_guard lock(borrowed->mutex);
      borrowed->tensor_stream = nullptr;
    });
    in_python([&] {
      sink_->attr("take")(from_manifest(tensor_stream.manifest()), tensor_stream.ends(),
                          from_device(tensor_stream.device()), borrowed);
    });
  }

  Shared sink_;
  std::string name_;
  SharedConfig config_;
  Credentials credentials_;
  std::optional<CoordinatorHandle> coordinator_;
};

// The checkpoint that an engine was started from.
struct StartingPoint {
  CheckpointFolder folder;
  LoadedTensors loaded;

  // Returns the tensors' digests after a cast to the engine's dtypes.
  Digests digests() const {
    constexpr int64_t kStep = 1 << 16;
    std::vector<std::byte> scratch(kStep * 8);
    Digests found;
    for (size_t i = 0; i < loaded.tensors.size(); ++i) {
      const TensorInfo& info = loaded.tensors[i];
      const TensorView& view = folder.views[loaded.positions[i]];
      DigestSum sum;
      for (int64_t done = 0; done < info.count(); done += kStep) {
        const Run run{
            view.data + done * size_of(view.dtype), view.dtype, scratch.data(), info.dtype, done,
            std::min(kStep, info.count() - done)};
        sum += cpu::capture(run, nullptr).sum;
      }
      found.push_back(info.digest(sum));
    }
    return found;
  }
};

void bind_plugins(nb::module_& module) {
  nb::class_<server_side::VersionDigests>(module, "VersionDigests")
      .def("by_name", [](const server_side::VersionDigests& self) {
        std::map<std::string, Digest> found;
        for (size_t i = 0; i < self.digests.size(); ++i)
          found.emplace(self.tensors->at(i).name(), self.digests[i]);
        return found;
      });
  nb::class_<StartingPoint>(module, "StartingPoint")
      .def("__init__",
           [](StartingPoint* self, const nb::bytes& path, std::string_view dtype, int64_t layers,
              bool ties_head, bool has_head) {
             const CheckpointFolder folder(to_bytes(path));
             new (self) StartingPoint{
                 folder, loaded_tensors(folder, {to_dtype(dtype), layers, ties_head, has_head})};
           })
      .def("manifest", [](const StartingPoint& self) { return self.loaded.tensors; })
      .def("draft", [](const StartingPoint& self) { return self.loaded.draft; })
      .def("digests", &StartingPoint::digests, ReleasesGil());
  module.def("config_in_vllm", [](const std::string& stored, const std::string& settings) {
    return config_from(config_in_vllm(parse_python_json(stored, "config.json"),
                                      parse_python_json(settings, "its overrides")));
  });
  module.def("config_in_sglang", [](const std::string& stored, const std::string& settings) {
    return config_from(config_in_sglang(parse_python_json(stored, "config.json"),
                                        parse_python_json(settings, "its overrides")));
  });
  nb::class_<VllmPause>(module, "Vllm")
      .def("__init__",
           [](VllmPause* self, const std::string& url, const std::string& token) {
             new (self)
                 VllmPause({Address::parse(url), token.empty() ? Token() : Token::from(token)});
           })
      .def(
          "ask",
          [](const VllmPause& self, const std::string& path, const std::string& body,
             double seconds) {
            return dump_json(
                self.server().ask(path, parse_json(body, "the request"), after(seconds)));
          },
          ReleasesGil())
      .def("pause", &VllmPause::pause, ReleasesGil())
      .def("extend_pause", &VllmPause::extend, ReleasesGil())
      .def(
          "resume", [](const VllmPause& self, double seconds) { self.resume(after(seconds)); },
          ReleasesGil());
}

}  // namespace

server_side::Loader to_loader(const nb::object& loader) {
  const Shared held = share(loader);
  const auto stage = [held](const Manifest& tensors, const server_side::WeightBuffer& buffer,
                            const server_side::IncomingVersion& incoming) {
    const Json& adapter = incoming.request.adapter;
    std::optional<std::pair<std::string, std::map<std::string, std::string>>> config_and_names;
    if (!adapter.is_null()) config_and_names.emplace(adapter.at("config"), adapter.at("names"));
    in_python([&] {
      const nb::object staged =
          nb::module_::import_("weightsync._engine.loaders").attr("StagedVersion");
      held->attr("stage")(staged(from_manifest(tensors), Pages{buffer.memory, buffer.file},
                                 buffer.offsets, incoming.session.kept_slots, config_and_names));
    });
  };
  server_side::Loader converted{
      .stage = stage,
      .note_digests =
          [held](server_side::VersionDigests digests) {
            in_python([&] { held->attr("digests") = nb::cast(std::move(digests)); });
          },
      .load =
          [held](int64_t step, Deadline deadline) {
            in_python([&] { held->attr("load")(step, seconds_until(deadline)); });
          },
      .device = to_device(nb::cast<int>(loader.attr("gpu"))),
      .takes_adapters = nb::cast<bool>(loader.attr("takes_adapters")),
      .may_take_free_memory = nb::cast<bool>(loader.attr("may_take_free_memory")),
      .before_staging = to_callback<void>(loader.attr("before_staging"))};
  if (const auto reserved = nb::cast<std::optional<Pages>>(loader.attr("reserved")))
    converted.reserved = reserved->memory;
  if (!nb::cast<bool>(loader.attr("shows_served"))) return converted;
  converted.read_served = [held](const auto& read) {
    in_python([&] {
      held->attr("read_served")(nb::cpp_function(
          [&read](const std::vector<TensorView>& views) { read(views); }, ReleasesGil()));
    });
  };
  return converted;
}

std::shared_ptr<trainer_side::FullTensorSink> to_sink(nb::handle sink, const std::string& run_id) {
  return std::make_shared<PythonSink>(sink, run_id);
}

void bind_loaders(nb::module_& module) {
  nb::enum_<InFlight>(module, "InFlight")
      .value("FINISH", InFlight::kFinish)
      .value("KEEP", InFlight::kKeep)
      .value("ABORT", InFlight::kAbort);
  const nb::class_<CoordinatorHandle> coordinator(module, "Coordinator");
  nb::class_<BorrowedTensorStream>(module, "TensorStream").def("fill", fill, ReleasesGil());
  module.def("require_gpu", [](int gpu) { gpu::driver::memory_info(gpu); });
  // `sizes` are the bytes of the slots that will be staged in the memory.
  module.def("reserve_on_gpu", [](int gpu, const std::vector<int64_t>& sizes) {
    int64_t total = kAlignment;
    for (const int64_t size : sizes) total += align_up(size);
    return Pages{gpu::allocate(gpu, total)};
  });
  bind_plugins(module);
}

}  // namespace weightsync::python
