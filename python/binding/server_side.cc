// Python bindings of the engine's side: Receiver, Pin and Pages.
#include "python/binding/loaders.h"
#include "server_side/memory/file_backed.h"
#include "server_side/receiver.h"

namespace weightsync::python {
namespace {

using namespace server_side;
using server_side::Pin;
using server_side::Receiver;

struct HeldPin {
  std::unique_ptr<Pin> pin;
};

EngineHooks to_hooks(const nb::object& slots) {
  const Shared held = share(slots);
  EngineHooks hooks;
  if (nb::hasattr(slots, "load")) return {.loader = to_loader(slots)};
  hooks.locate = [held] {
    return in_python([&] {
      const GcPause paused;
      std::vector<TensorView> views;
      for (const nb::handle view : nb::list(held->attr("locate")())) views.push_back(to_view(view));
      return views;
    });
  };
  hooks.hold = [held]() -> std::shared_ptr<void> {
    return in_python([&] { return share(held->attr("hold")()); });
  };
  hooks.after_write = [held] { in_python([&] { held->attr("after_write")(); }); };
  if (nb::cast<bool>(slots.attr("may_have_adapter"))) {
    hooks.require_idle_adapter = [held] {
      in_python([&] { held->attr("require_idle_adapter")(); });
    };
  }
  if (!nb::cast<bool>(slots.attr("can_flip"))) return hooks;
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

LoadRules to_load_rules(const nb::object& slots) {
  const auto text = nb::cast<std::string>(slots.attr("load_rules").attr("json")());
  LoadRules rules = load_rules_in(parse_json(text, "the model's load rules"));
  rules.conversions = to_conversions(slots.attr("conversions"));
  return rules;
}

// Converts a weightsync._engine.slots.Slots.
EngineModel to_engine_model(const nb::object& slots) {
  EngineModel declared{.hooks = to_hooks(slots),
                       .rules = to_load_rules(slots),
                       .swap = swap_mode_named(nb::cast<std::string>(slots.attr("swap"))),
                       .is_user_placed = !nb::cast<bool>(slots.attr("can_flip")),
                       .config = to_config(slots.attr("config"))};
  for (const nb::handle info : nb::list(slots.attr("manifest")))
    declared.slot_regions.tensors.push_back(to_info(info));
  for (const nb::handle region : nb::list(slots.attr("regions")))
    declared.slot_regions.regions.push_back(
        {nb::cast<Shape>(region[0]), nb::cast<Shape>(region[1])});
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

nb::object from_version(const std::optional<Version>& version) {
  return version ? nb::make_tuple(version->step, version->id())
                 : nb::make_tuple(nb::none(), nb::none());
}

ReceiverOptions receiver_options(const nb::kwargs& given) {
  const nb::tuple workers(given["workers"]);
  const auto text_of = [](const nb::bytes& path) { return std::string(path.c_str(), path.size()); };
  ReceiverOptions options{
      .listen = nb::cast<std::optional<std::string>>(given["listen"]).value_or(""),
      .data_port = nb::cast<int>(given["data_port"]),
      .token = to_token(given["token"]),
      .insecure = nb::cast<bool>(given["insecure"]),
      .swap_timeout = nb::cast<double>(given["swap_timeout"]),
      .manual_commit = nb::cast<bool>(given["manual_commit"]),
      .workers = {nb::cast<int>(workers[0]), nb::cast<int>(workers[1]),
                  nb::cast<std::string>(workers[2]), nb::cast<double>(workers[3])},
      .wait_for_version = nb::cast<bool>(given["wait_for_version"]),
      .certificate = text_of(nb::bytes(nb::object(given["certificate"]))),
      .private_key = text_of(nb::bytes(nb::object(given["private_key"])))};
  if (const nb::object on_commit = given["on_commit"]; !on_commit.is_none()) {
    options.on_commit = [hook = share(on_commit)](int64_t step) {
      in_python([&] { (*hook)(step); });
    };
  }
  return options;
}

// Python closes every receiver before it drops it, so the destructor never waits with the GIL.
void construct(Receiver* self, const nb::kwargs& given) {
  const ReceiverOptions options = receiver_options(given);
  const ServerOptions server_options{!given["listen"].is_none(), to_routes(given["routes"])};
  const nb::object declare = given["declare"];
  construct_interruptibly(
      self, [&] { return in_python([&] { return to_engine_model(declare()); }); }, options,
      server_options);
}

std::optional<HeldPin> pin(Receiver& self, uint8_t nesting, double seconds) {
  std::optional<WithoutGil> released;
  if (seconds > 0) released.emplace();
  std::unique_ptr<Pin> pin = self.pin(static_cast<Gate::Nesting>(nesting), after(seconds));
  return pin ? std::optional(HeldPin{std::move(pin)}) : std::nullopt;
}

}  // namespace

void bind_server_side(nb::module_& module) {
  module.def("detach_from_files", detach_from_files);
  nb::class_<Pages>(module, "Pages")
      .def_prop_ro(
          "address",
          [](const Pages& self) { return reinterpret_cast<uintptr_t>(self.memory->data()); })
      .def_prop_ro("is_on_gpu", [](const Pages& self) { return self.memory->device().is_gpu(); })
      .def_prop_ro("descriptor",
                   [](const Pages& self) { return self.file ? self.file->get() : -1; })
      .def_prop_ro("size", [](const Pages& self) { return self.memory->size(); })
      .def("forget", [](const Pages& self) { self.memory->forget_writes(); });
  nb::class_<HeldPin>(module, "Pin")
      .def("version", [](const HeldPin& self) { return from_version(self.pin->version()); })
      .def("release", [](HeldPin& self) { self.pin.reset(); });
  nb::class_<Receiver>(module, "Receiver")
      .def("__init__", construct)
      .def_prop_ro("url", &Receiver::url)
      .def("version", [](const Receiver& self) { return from_version(self.version()); })
      .def("pin", pin)
      .def("staged", &Receiver::staged)
      .def("commit", [](Receiver& self) { return result_of([&] { return self.commit(); }); })
      .def("rollback", [](Receiver& self) { return result_of([&] { return self.rollback(); }); })
      .def("control", [](const Receiver& self) { return LocalControl{self.control()}; })
      .def(
          "read",
          [](const Receiver& self, const std::string& name) {
            return dump_json(self.control()(name, nullptr, after(5)));
          },
          ReleasesGil())
      .def("feeder", [](const Receiver& self) { return Feeder{self.own_coordinator()}; })
      .def("release", &Receiver::release, ReleasesGil())
      .def("close", &Receiver::close, ReleasesGil());
}

}  // namespace weightsync::python
