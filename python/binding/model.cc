// Python classes for the core's descriptions of tensors and models. Python builds these for every
// tensor at every walk, so their constructors take no keywords, which are slow. Most of these
// objects live only for a moment, as keeping thousands alive makes malloc several times slower.
#include "trainer_side/model/model.h"

#include "python/binding/convert.h"

namespace weightsync::python {
namespace {

using namespace trainer_side;

Positions to_positions(const std::vector<int32_t>& given) {
  if (given.size() > kMostAxes)
    throw Error(cat("the model is sharded over more than ", kMostAxes, " process groups"));
  Positions positions{};
  std::ranges::copy(given, positions.begin());
  return positions;
}

// Returns the indices of one dimension that a rank holds, as slices. Split i is along axis i.
nb::list held_slices(int64_t size, const std::vector<Split>& splits,
                     const std::vector<int32_t>& positions) {
  if (std::ranges::any_of(splits, [](const Split& split) { return split.parts < 1; }))
    throw Error("a dimension cannot be split into no parts");
  const Shard shard = Sharding{.splits = splits}.held({size}, to_positions(positions));
  nb::list slices;
  if (shard.boxes.empty()) slices.append(nb::slice(shard.first, shard.end()));
  for (const auto& [region, local, strides] : shard.boxes)
    slices.append(nb::slice(region.offsets[0], region.offsets[0] + region.extents[0]));
  return slices;
}

// Returns bytes that are equal for equal views, or none if the view has no memory.
nb::bytes key_of(const TensorView& view) {
  if (view.data == nullptr || view.count() == 0) return nb::bytes("");
  thread_local Shape key;
  key = {std::bit_cast<int64_t>(view.data), static_cast<int>(view.dtype), from_device(view.device)};
  for (const Shape* each : {&view.shape, &view.strides})
    key.insert(key.end(), each->begin(), each->end());
  return nb::bytes(key.data(), key.size() * sizeof(int64_t));
}

void bind_tensors(nb::module_& module) {
  nb::enum_<Role>(module, "Role")
      .value("PARAMETER", Role::kParameter)
      .value("BUFFER", Role::kBuffer)
      .value("UNKNOWN", Role::kUnknown)
      .value("ADAPTER", Role::kAdapter);
  nb::class_<Region>(module, "Region").def(nb::init<Shape, Shape>());
  nb::class_<TensorView>(module, "TensorView", nb::pooled())
      .def("__init__",
           [](TensorView* self, uintptr_t address, std::string_view dtype, Shape shape,
              Shape strides, int device) {
             new (self) TensorView{to_pointer(address), to_dtype(dtype), std::move(shape),
                                   std::move(strides), to_device(device)};
           })
      .def_prop_ro("address",
                   [](const TensorView& self) { return std::bit_cast<uintptr_t>(self.data); })
      .def_prop_ro("dtype", [](const TensorView& self) { return name_of(self.dtype); })
      .def_ro("shape", &TensorView::shape)
      .def_ro("strides", &TensorView::strides)
      .def_prop_ro("device", [](const TensorView& self) { return from_device(self.device); })
      .def("key", key_of);
  nb::class_<TensorInfo>(module, "TensorInfo")
      .def("__init__",
           [](TensorInfo* self, std::vector<std::string> names, Shape shape, std::string_view dtype,
              Role role) {
             new (self) TensorInfo{std::move(names), std::move(shape), to_dtype(dtype), role};
           })
      .def_prop_ro("name", &TensorInfo::name)
      .def_rw("names", &TensorInfo::names)
      .def_ro("shape", &TensorInfo::shape)
      .def_prop_rw(
          "dtype", [](const TensorInfo& self) { return name_of(self.dtype); },
          [](TensorInfo& self, std::string_view name) { self.dtype = to_dtype(name); })
      .def_ro("role", &TensorInfo::role)
      .def_rw("is_kept", &TensorInfo::is_kept);
}

// An argument that is an rvalue reference is moved out of its Python object.
void bind_model_tensor(nb::module_& module) {
  nb::class_<Split>(module, "Split").def(nb::init<int, int, int64_t, int64_t>());
  nb::class_<Sharding>(module, "Sharding")
      .def(nb::init<int, int64_t, int64_t, std::vector<Split>>())
      .def_static("of_range",
                  [](int64_t first, int64_t count) {
                    return Sharding{.stated = StatedShard{{count > 0 ? first : 0, count}}};
                  })
      .def_static("of_box", [](const std::string& name, const Shape& shape, const Shape& offsets,
                               const Shape& extents) {
        return Sharding{.stated = stated_box(name, shape, {offsets, extents})};
      });
  nb::class_<LocalTensor>(module, "LocalTensor")
      .def_ro("info", &LocalTensor::info)
      .def_ro("view", &LocalTensor::view);
  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<LocalTensor&&, LocalTensor&&, bool, float, int64_t,
                    std::optional<LocalTensor>>());
  nb::class_<Tokens>(module, "Tokens").def(nb::init<LocalTensor&&, std::vector<int64_t>>());
  nb::class_<Unpacking>(module, "Unpacking")
      .def("__init__", [](Unpacking* self, std::string_view dtype, int64_t block,
                          int64_t nested_block, uintptr_t table, uintptr_t absmax,
                          uintptr_t nested_table, uintptr_t nested_absmax,
                          uintptr_t nested_offset) {
        const auto floats = [](uintptr_t address) { return std::bit_cast<const float*>(address); };
        new (self) Unpacking{.table = floats(table),
                             .dtype = to_dtype(dtype),
                             .block = block,
                             .absmax = to_pointer(absmax),
                             .nested_table = floats(nested_table),
                             .nested_absmax = floats(nested_absmax),
                             .nested_offset = floats(nested_offset),
                             .nested_block = nested_block};
      });
  const auto construct = [](ModelTensor* self, std::string name, Role role, bool replicas_agree,
                            const TensorView& view, Shape shape, const Sharding& sharding) {
    new (self)
        ModelTensor{{{{}, std::move(shape), view.dtype, role}, sharding, replicas_agree, view}};
    self->info.names.push_back(std::move(name));
  };
  nb::class_<ModelTensor, LocalTensor>(module, "ModelTensor", nb::pooled())
      .def("__init__",
           [construct](ModelTensor* self, std::string name, Role role, bool agree,
                       const TensorView& view) {
             construct(self, std::move(name), role, agree, view, view.shape, {});
           })
      .def("__init__", construct)
      .def("add", [](ModelTensor& self, Adapter&& it) { self.adapters.push_back(std::move(it)); })
      .def("add", [](ModelTensor& self, Tokens&& it) { self.tokens.push_back(std::move(it)); })
      .def_rw("quantised", &ModelTensor::quantised);
}

}  // namespace

void bind_model(nb::module_& module) {
  bind_tensors(module);
  bind_model_tensor(module);
  module.def("held_slices", held_slices);
  nb::class_<SharedConversions>(module, "Conversions")
      .def("__init__", [](SharedConversions* self, const std::string& text) {
        new (self) SharedConversions(conversions_from(parse_json(text, "the conversions")));
      });
  nb::class_<SharedConfig>(module, "Config")
      .def("__init__", [](SharedConfig* self, const std::string& text) {
        new (self) SharedConfig(config_from(parse_python_json(text, "the model's config")));
      });
  nb::class_<Model>(module, "Model")
      .def("__init__",
           [](Model* self, size_t capacity) { (new (self) Model)->tensors.reserve(capacity); })
      .def("add", [](Model& self, ModelTensor&& it) { self.tensors.push_back(std::move(it)); })
      .def("place",
           [](Model& self, const std::vector<int32_t>& positions, int device, uintptr_t stream) {
             self.positions = to_positions(positions);
             self.device = to_device(device);
             self.stream = to_pointer(stream);
           })
      .def(
          "tensor", [](Model& self, size_t index) { return &self.tensors.at(index); },
          nb::rv_policy::reference_internal)
      .def_ro("tensors", &Model::tensors)
      .def_rw("conversions", &Model::conversions)
      .def_rw("config", &Model::config)
      .def("manifest", &Model::manifest);
}

}  // namespace weightsync::python
