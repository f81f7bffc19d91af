#include "python/binding/sglang_session.h"

#include "python/binding/convert.h"

namespace weightsync::python {
namespace {

namespace stock = trainer_side::stock;

nb::object in_session_module(const char* name) {
  return nb::module_::import_("weightsync._trainer.sglang_session").attr(name);
}

// Python may keep it past the call.
nb::object copy_of(const Deadline& deadline) {
  return nb::cast(deadline, nb::rv_policy::copy);
}

nb::object new_session(const stock::SglangSessionOptions& options, Deadline deadline) {
  const auto ask = [admin = options.admin](const std::string& path, const std::string& body,
                                           const Deadline& by) {
    admin.ask(path, parse_json(body, "the request"), by);
  };
  const Address& address = options.admin.address;
  const nb::object settings = in_session_module("Settings")(
      address.host, address.port, options.route, options.workers, options.is_engine_on_cpu,
      from_device(options.device), options.bucket_bytes);
  return in_session_module("Session")(nb::cpp_function(ask, ReleasesGil()), settings,
                                      copy_of(deadline));
}

class PythonSglangSession final : public stock::BucketSender {
 public:
  PythonSglangSession(const stock::SglangSessionOptions& options, Deadline deadline)
      : session_(in_python([&] { return share(new_session(options, deadline)); })) {}

  void start(Deadline deadline) override { call("start", deadline); }
  void finish(Deadline deadline) override { call("finish", deadline); }

  void send(const std::vector<stock::NamedTensor>& tensors, std::shared_ptr<Memory>& /*wire*/,
            Deadline deadline) override {
    std::vector<std::pair<TensorInfo, uintptr_t>> described;
    described.reserve(tensors.size());
    for (const auto& [info, data] : tensors)
      described.emplace_back(info, std::bit_cast<uintptr_t>(data));
    in_python([&] { session_->attr("send")(nb::cast(std::move(described)), copy_of(deadline)); });
  }

 private:
  void call(const char* method, const Deadline& deadline) const {
    in_python([&] { session_->attr(method)(copy_of(deadline)); });
  }

  Shared session_;
};

}  // namespace

stock::TorchRoutes torch_routes() {
  return {.shares_memory =
              [](int port) {
                return in_python(
                    [&] { return nb::cast<bool>(in_session_module("shares_memory")(port)); });
              },
          .open =
              [](const stock::SglangSessionOptions& options, Deadline deadline) {
                return std::make_shared<PythonSglangSession>(options, deadline);
              }};
}

}  // namespace weightsync::python
