#include "python/binding/convert.h"
#include "server_side/file_backed.h"
#include "server_side/http_server.h"
#include "server_side/receiver.h"

namespace weightsync::python {
namespace {

using namespace server_side;

// Keeps memory mapped for as long as a tensor lies in it.
struct Pages {
  std::shared_ptr<Memory> memory;
};

struct HeldPin {
  std::unique_ptr<Pin> pin;
};

Host to_host(const nb::object& slots, const nb::object& on_commit) {
  const Shared held = share(slots);
  Host host;
  host.locate = [held] {
    return in_python([&] {
      const NoCollections paused;
      std::vector<TensorView> views;
      for (const nb::handle view : nb::list(held->attr("locate")())) views.push_back(to_view(view));
      return views;
    });
  };
  host.prepare = [held](const Area& area) -> std::shared_ptr<void> {
    return in_python(
        [&] { return share(held->attr("prepare")(Pages{area.memory}, area.offsets)); });
  };
  host.flip = [held](const Area& area) -> std::shared_ptr<void> {
    return in_python(
        [&] { return share(held->attr("flip")(*static_cast<nb::object*>(area.tensors.get()))); });
  };
  if (on_commit.is_none()) return host;
  host.on_commit = [hook = share(on_commit)](const Version& version) {
    in_python([&] { (*hook)(version.step); });
  };
  return host;
}

// From (status, JSON text or an iterator of events).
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

// A receiver and its server. Closing it lets go of all but the gate, which pins still use.
class Listening {
 public:
  explicit Listening(const nb::kwargs& given) {
    Manifest slots;
    for (const nb::handle info : nb::list(given["manifest"])) slots.push_back(to_info(info));
    ReceiverOptions options{.swap = swap_mode_named(nb::cast<std::string>(given["swap"])),
                            .swap_timeout = nb::cast<double>(given["swap_timeout"]),
                            .data_port = nb::cast<int>(given["data_port"]),
                            .rules = {nb::cast<std::string>(given["prefix"]),
                                      nb::cast<std::vector<std::string>>(given["ignored"])}};
    std::optional<Exposure> exposure;
    if (const auto listen = nb::cast<std::optional<std::string>>(given["listen"])) {
      exposure.emplace(Address::parse(*listen), to_token(given["token"]),
                       nb::cast<bool>(given["insecure"]));
      options.data_host = exposure->numeric_host();
    }
    receiver_ = std::make_shared<Receiver>(std::move(slots),
                                           to_host(given["slots"], given["on_commit"]), options);
    gate_ = receiver_->gate().shared_from_this();
    if (!exposure) return;
    server_ = std::make_unique<HttpServer>(*receiver_, *exposure, to_routes(given["routes"]));
    url_ = server_->address().url();
  }

  const std::optional<std::string>& url() const { return url_; }
  Gate& gate() const { return *gate_; }

  LocalControl control() const {
    return {[weak = std::weak_ptr(receiver_)](const std::string& call, const Json& body,
                                              Deadline /*deadline*/) {
      const std::shared_ptr<Receiver> receiver = weak.lock();
      if (!receiver) throw Error(Error::kEngine, "the receiver was closed");
      return receiver->control(call, body);
    }};
  }

  void close() {
    std::shared_ptr<Receiver> receiver = std::move(receiver_);
    std::unique_ptr<HttpServer> server = std::move(server_);
    const WithoutGil released;
    if (receiver) receiver->close();
    server.reset();
    receiver.reset();
  }

 private:
  std::shared_ptr<Gate> gate_;
  std::shared_ptr<Receiver> receiver_;
  std::unique_ptr<HttpServer> server_;
  std::optional<std::string> url_;
};

std::optional<HeldPin> pin(const Listening& self, uint8_t nesting, double seconds) {
  std::optional<WithoutGil> released;
  if (seconds > 0) released.emplace();
  std::unique_ptr<Pin> pin = self.gate().pin(static_cast<Gate::Nesting>(nesting), after(seconds));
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
      .def_prop_ro("size", [](const Pages& self) { return self.memory->size(); });
  nb::class_<HeldPin>(module, "Pin").def("release", [](HeldPin& self) { self.pin.reset(); });
  nb::class_<Listening>(module, "Receiver")
      .def("__init__",
           [](Listening* self, const nb::kwargs& given) { new (self) Listening(given); })
      .def_prop_ro("url", &Listening::url)
      .def("version",
           [](const Listening& self) { return from_version(self.gate().state().version); })
      .def("pin", pin)
      .def("control", &Listening::control)
      .def("close", &Listening::close);
}

}  // namespace weightsync::python
