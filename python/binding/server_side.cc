// Python bindings of the engine's side: Receiver, Pin and Pages.
#include "python/binding/group.h"
#include "python/binding/loaders.h"
#include "python/binding/stores.h"
#include "server_side/memory/file_backed.h"
#include "server_side/receiver.h"

namespace weightsync::python {
namespace {

using namespace server_side;
using server_side::Pin;
using server_side::Receiver;

struct ViewsHandle {
  SharedViews views;
};

using PinHandle = std::unique_ptr<Pin>;  // null once released

EngineHooks to_hooks(const nb::object& slots) {
  const Shared held = share(slots);
  EngineHooks hooks;
  if (nb::cast<bool>(slots.attr("has_pause_hooks"))) {
    hooks.pause = [held](InFlight in_flight, Deadline deadline) {
      // The margin leaves time to resume, and to tell the trainer why.
      deadline = deadline.plus(-std::min(seconds_until(deadline) / 2, 3.0));
      in_python([&] { held->attr("pause")(in_flight, Deadline(deadline)); });
    };
    hooks.end = to_callback<void>(slots.attr("end"));
  }
  if (nb::cast<bool>(slots.attr("is_loader"))) {
    hooks.loader = to_loader(slots);
    return hooks;
  }
  hooks.locate = [held](bool is_paused) {
    return in_python([&] {
      const GcPause paused;
      return nb::cast<ViewsHandle&>(held->attr("locate")(is_paused)).views;
    });
  };
  hooks.last_known_views = [held] {
    return in_python([&]() -> SharedViews {
      const nb::object views = held->attr("last_known_views")();
      return views.is_none() ? nullptr : nb::cast<ViewsHandle&>(views).views;
    });
  };
  hooks.hold = [held]() -> std::shared_ptr<void> {
    return in_python([&] { return share(held->attr("hold")()); });
  };
  hooks.after_write = to_callback<void>(slots.attr("after_write"));
  if (nb::cast<bool>(slots.attr("may_have_adapter")))
    hooks.require_idle_adapter = to_callback<void, bool>(slots.attr("require_idle_adapter"));
  if (!nb::cast<bool>(slots.attr("can_flip"))) return hooks;
  hooks.require_unshared = to_callback<void>(slots.attr("require_unshared"));
  hooks.prepare = [held](const WeightBuffer& buffer) -> std::shared_ptr<void> {
    return in_python(
        [&] { return share(held->attr("prepare")(Pages{buffer.memory}, buffer.offsets)); });
  };
  hooks.flip = [held](const WeightBuffer& buffer) -> std::shared_ptr<void> {
    return in_python([&] {
      const nb::object outgoing =
          held->attr("flip")(*static_cast<nb::object*>(buffer.tensors.get()));
      return outgoing.is_none() ? nullptr : share(outgoing);
    });
  };
  return hooks;
}

// Converts a weightsync._engine.engine_model.EngineModel.
EngineModel to_engine_model(const nb::object& model) {
  EngineModel declared{.slot_regions = {nb::cast<Manifest>(model.attr("manifest")),
                                        nb::cast<std::vector<Region>>(model.attr("regions"))},
                       .hooks = to_hooks(model),
                       .rules = nb::cast<LoadRules>(model.attr("load_rules")),
                       .swap = swap_mode_named(nb::cast<std::string>(model.attr("swap"))),
                       .is_user_placed = !nb::cast<bool>(model.attr("can_flip")),
                       .config = or_null<SharedConfig>(model.attr("config"))};
  declared.rules.conversions = or_null<SharedConversions>(model.attr("conversions"));
  return declared;
}

// Converts (status, JSON text or an iterator of events).
Reply to_reply(const nb::object& reply) {
  const int status = nb::cast<int>(reply[0]);
  const nb::object content = reply[1];
  if (nb::isinstance<nb::str>(content)) return {status, nb::cast<std::string>(content)};
  return {status, "", [events = share(content)] {
            return in_python([&] {
              const nb::object next = nb::module_::import_("builtins").attr("next");
              return nb::cast<std::optional<std::string>>(next(*events, nb::none()));
            });
          }};
}

ExtraRoutes to_routes(const nb::object& routes) {
  if (routes.is_none()) return nullptr;
  return [routes = share(routes)](const std::string& method, const std::string& path,
                                  const std::string& body) {
    return in_python([&]() -> std::optional<Reply> {
      const nb::object reply = (*routes)(method, nb::bytes(path.data(), path.size()),
                                         nb::bytes(body.data(), body.size()));
      return reply.is_none() ? std::nullopt : std::optional(to_reply(reply));
    });
  };
}

ReceiverOptions receiver_options(const nb::kwargs& given) {
  ReceiverOptions options{
      .listen = nb::cast<std::optional<std::string>>(given["listen"]).value_or(""),
      .data_port = nb::cast<int>(given["data_port"]),
      .token = to_token(given["token"]),
      .insecure = nb::cast<bool>(given["insecure"]),
      .swap_timeout = nb::cast<std::optional<double>>(given["swap_timeout"]),
      .manual_commit = nb::cast<bool>(given["manual_commit"]),
      .workers = nb::cast<Workers>(given["workers"]),
      .wait_for_version = nb::cast<bool>(given["wait_for_version"]),
      .certificate = to_bytes(given["certificate"]),
      .private_key = to_bytes(given["private_key"]),
      .data_host = nb::cast<std::string>(given["data_host"])};
  options.follow = to_store_access(given["follow"]).location;
  options.on_commit = to_callback<void, int64_t>(given["on_commit"]);
  return options;
}

// Python closes every receiver before it drops it, so the destructor never waits with the GIL.
void construct(Receiver* self, const nb::kwargs& given) {
  const ReceiverOptions options = receiver_options(given);
  const ServerOptions server_options{
      .listens = !given["listen"].is_none(),
      .routes = to_routes(given["routes"]),
      .group = given["group"].is_none() ? nullptr : to_group(given["group"]),
      .store_access = to_store_access(given["follow"])};
  const nb::object declare = given["declare"];
  construct_interruptibly(
      self, [&] { return in_python([&] { return to_engine_model(declare()); }); }, options,
      server_options);
}

std::optional<PinHandle> pin(Receiver& self, Gate::Nesting nesting, double seconds) {
  std::optional<WithoutGil> released;
  if (seconds > 0) released.emplace();
  PinHandle pin = self.pin(nesting, after(seconds));
  return pin ? std::optional(std::move(pin)) : std::nullopt;
}

}  // namespace

void bind_server_side(nb::module_& module) {
  module.def("advance_clock", Clock::advance);
  module.def("detach_from_files", detach_from_files);
  nb::class_<ViewsHandle>(module, "SlotViews")
      .def("__init__", [](ViewsHandle* self, std::vector<TensorView> views) {
        new (self) ViewsHandle{share_views(std::move(views))};
      });
  nb::class_<Pages>(module, "Pages")
      .def_prop_ro("address",
                   [](const Pages& self) { return std::bit_cast<uintptr_t>(self.memory->data()); })
      .def_prop_ro("is_on_gpu", [](const Pages& self) { return self.memory->device().is_gpu(); })
      .def_prop_ro("descriptor",
                   [](const Pages& self) { return self.file ? self.file->get() : -1; })
      .def_prop_ro("size", [](const Pages& self) { return self.memory->size(); })
      .def("forget", [](const Pages& self) { self.memory->forget_writes(); });
  nb::class_<LoadRules::Rename>(module, "Rename")
      .def(nb::init<std::string, std::string, std::string>());
  nb::class_<LoadRules>(module, "LoadRules")
      .def("__init__",
           [](LoadRules* self, const std::string& prefix, const std::vector<std::string>& ignored,
              const std::vector<LoadRules::Rename>& renames,
              const std::vector<std::string>& embeddings, bool skips_unexpected) {
             new (self) LoadRules{prefix, ignored, nullptr, renames, embeddings, skips_unexpected};
           });
  nb::class_<Workers>(module, "Workers")
      .def(nb::init<int, int, std::string, double, std::string>());
  nb::class_<Version>(module, "Version").def_ro("step", &Version::step).def("id", &Version::id);
  nb::enum_<Gate::Nesting>(module, "Nesting")
      .value("BY_THREAD", Gate::kByThread)
      .value("NESTED", Gate::kNested)
      .value("OUTERMOST", Gate::kOutermost);
  nb::class_<PinHandle>(module, "Pin")
      .def("version", [](const PinHandle& self) { return self->version(); })
      .def("release", [](PinHandle& self) { self.reset(); });
  nb::class_<Deadline>(module, "Deadline")
      .def_static("after", [](double seconds) { return Deadline(after(seconds)); })
      .def("seconds_left", [](const Deadline& self) { return seconds_until(self); });
  const nb::class_<Control> control(module, "Control");
  nb::class_<Receiver>(module, "Receiver")
      .def("__init__", construct)
      .def_prop_ro("url", &Receiver::url)
      .def("version", &Receiver::version)
      .def("pin", pin)
      .def("has_live_swap", &Receiver::has_live_swap)
      .def("staged", &Receiver::staged)
      .def("commit", [](Receiver& self) { return result_of([&] { return self.commit(); }); })
      .def("rollback", [](Receiver& self) { return result_of([&] { return self.rollback(); }); })
      .def("control", &Receiver::control)
      .def(
          "read",
          [](const Receiver& self, const std::string& name) {
            return dump_json(self.control()(name, nullptr, after(5)));
          },
          ReleasesGil())
      .def("coordinator",
           [](const Receiver& self) { return CoordinatorHandle(self.own_coordinator()); })
      .def("release", &Receiver::release, ReleasesGil())
      .def("close", &Receiver::close, ReleasesGil());
}

}  // namespace weightsync::python
