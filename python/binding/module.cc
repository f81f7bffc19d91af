// The entry point of the module weightsync._native. Its Python types are in _native.pyi.
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"
#include "python/binding/convert.h"
#include "sync/base/log.h"
#include "sync/model/names.h"
#include "sync/protocol/version.h"
#include "sync/transport/rdma/library.h"

namespace weightsync::python {
namespace {

const cpu::InstructionSet& set_named(std::string_view name) {
  const auto& sets = cpu::instruction_sets();
  const auto found = std::ranges::find(sets, name, &cpu::InstructionSet::name);
  if (found == sets.end()) throw Error(cat("this processor has no instruction set ", name));
  return *found;
}

Run run_between(const TensorView& in, const TensorView& out) {
  if (!in.is_contiguous() || !out.is_contiguous() || in.count() != out.count())
    throw Error("a kernel takes contiguous tensors of one size");
  return {in.data, in.dtype, out.data, out.dtype, 0, in.count()};
}

Matrix to_matrix(const TensorView& view) {
  return {view.data, view.dtype, view.strides.at(0), view.strides.at(1)};
}

// Exposes the CPU kernels directly, for the tests and the benchmark.
void bind_kernels(nb::module_& module) {
  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const cpu::InstructionSet& set : cpu::instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.def(
      "capture", [](const TensorView& in, const TensorView& out,
                    const std::vector<TensorView>& factors, float scale, std::string_view set) {
        std::optional<LowRank> update;
        if (!factors.empty()) {
          const TensorView& right = factors.at(1);
          update = {to_matrix(factors[0]), to_matrix(right), right.shape[0], right.shape[1], scale};
        }
        const TensorStats stat =
            cpu::capture(run_between(in, out), update ? &*update : nullptr, set_named(set));
        return nb::make_tuple(tensor_digest(stat.sum, out.dtype, out.shape), stat.has_nan(),
                              stat.is_finite_in(out.dtype));
      });
  module.def("bare_cast", [](const TensorView& in, const TensorView& out, int sharers) {
    constexpr int64_t kTask = 1 << 20;
    const Run run = run_between(in, out);
    cpu::parallel_for(cpu::thread_share(sharers), (run.count + kTask - 1) / kTask, [&](int64_t i) {
      cpu::instruction_sets().front().bare_cast(
          run.part(i * kTask, std::min((i + 1) * kTask, run.count)));
    });
  });
}

void bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // a model that uses our pages may outlive the interpreter
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      raise(error);
    }
  });
  module.attr("GRACE_SECONDS") = kGraceSeconds;
  module.def("clean_names", [](const std::vector<std::string>& keys) { return clean_names(keys); });
  module.def("count_json_values", [](const nb::bytes& text) {
    return measure_json({text.c_str(), text.size()}).values;
  });
  module.def("log_to", log::divert_to);
  const nb::object encode = nb::module_::import_("os").attr("fsencode");
  std::vector<Path> folders;
  for (const nb::handle folder : nb::module_::import_("sys").attr("path")) {
    if (nb::isinstance<nb::str>(folder)) folders.emplace_back(to_bytes(encode(folder)));
  }
  nixl::set_package_folders(std::move(folders));
  bind_model(module);
  bind_fingerprint(module);
  bind_kernels(module);
  bind_checkpoints(module);
  bind_loaders(module);
  bind_stores(module);
  bind_trainer_side(module);
  bind_server_side(module);
}

}  // namespace
}  // namespace weightsync::python

NB_MODULE(_native, module) {
  weightsync::python::bind(module);
}
