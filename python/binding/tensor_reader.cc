#include "python/binding/tensor_reader.h"

#include <dlfcn.h>

namespace weightsync::python {

// The layout of DLPack 1's DLTensor.
struct DlpackTensor {
  intptr_t data;
  uint64_t device;  // its type and its index
  int32_t dimensions;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;
  int64_t byte_offset;
};

namespace {

// The start of DLPack 1's DLPackExchangeAPI.
struct DlpackExchange {
  uint32_t major_version;
  uint32_t minor_version;
  std::array<void*, 4> unused;
  int (*describe)(void* tensor, DlpackTensor* out);
};
constexpr uint8_t kDlpackComplex = 5;

struct TensorFacts {
  intptr_t address = 0;
  uintptr_t dtype = 0;
  uintptr_t device = 0;
  int64_t element_size = 0;
  bool is_complex = false;
  std::span<const int64_t> shape;
  std::span<const int64_t> strides;
};

// Whether the tensor is a lazily negated view. The method `is_neg` releases the GIL, which a busy
// thread is slow to give back, so this calls the function behind it where LibTorch exports that.
bool is_negated(nb::handle tensor) {
  // It is at::native::is_neg(const Tensor&). A Tensor is one pointer, which `_cdata` gives.
  using IsNeg = bool (*)(const uintptr_t& tensor);
  static const auto is_neg = []() -> IsNeg {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return nullptr;
    return reinterpret_cast<IsNeg>(dlsym(library, "_ZN2at6native6is_negERKNS_6TensorE"));
  }();
  static const nb::handle cdata = interned("_cdata").release();
  if (is_neg == nullptr) return tensor.attr("is_neg")().is(Py_True);
  return is_neg(nb::cast<uintptr_t>(tensor.attr(cdata)));
}

trainer_side::AddressRange record_facts(nb::handle tensor, const TensorFacts& facts,
                                        std::vector<uintptr_t>& layout) {
  bool is_empty = facts.address == 0;
  int64_t last = 0;
  layout.push_back(facts.shape.size());
  for (size_t i = 0; i < facts.shape.size(); ++i) {
    layout.push_back(facts.shape[i]);
    layout.push_back(facts.strides[i]);
    last += (facts.shape[i] - 1) * facts.strides[i];
    is_empty |= facts.shape[i] == 0;
  }
  // Tensors with no memory are tied only if they are one object.
  const uintptr_t identity = is_empty ? std::bit_cast<uintptr_t>(tensor.ptr()) : 0;
  layout.insert(layout.end(), {facts.dtype, facts.device, identity});
  if (facts.is_complex) layout.push_back(tensor.attr("is_conj")().is(Py_True) ? 1 : 0);
  layout.push_back(is_negated(tensor) ? 1 : 0);
  if (is_empty) return {};
  return {facts.address, facts.address + (last + 1) * facts.element_size};
}

}  // namespace

TensorReader::TensorReader(nb::handle dlpack) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(dlpack.ptr(), kName) == 0) return;
  const auto* exchange =
      static_cast<const DlpackExchange*>(PyCapsule_GetPointer(dlpack.ptr(), kName));
  if (exchange->major_version == 1) describe_ = exchange->describe;
}

trainer_side::AddressRange TensorReader::read(nb::handle tensor,
                                              std::vector<uintptr_t>& layout) const {
  if (DlpackTensor found{}; describe_ != nullptr) {
    if (describe_(tensor.ptr(), &found) != 0) throw nb::python_error();
    const auto dimensions = static_cast<size_t>(found.dimensions);
    return record_facts(
        tensor,
        {found.data + found.byte_offset,
         uintptr_t{found.type_code} << 32 | uintptr_t{found.type_bits} << 16 | found.type_lanes,
         found.device,
         (found.type_bits * found.type_lanes + 7) / 8,
         found.type_code == kDlpackComplex,
         {found.shape, dimensions},
         {found.strides, dimensions}},
        layout);
  }
  const nb::object dtype = tensor.attr("dtype");
  const auto shape = nb::cast<Shape>(tensor.attr("shape"));
  const auto strides = nb::cast<Shape>(tensor.attr("stride")());
  return record_facts(
      tensor,
      {nb::cast<intptr_t>(tensor.attr("data_ptr")()), std::bit_cast<uintptr_t>(dtype.ptr()),
       static_cast<uintptr_t>(nb::cast<intptr_t>(tensor.attr("get_device")())),
       nb::cast<int64_t>(dtype.attr("itemsize")), nb::cast<bool>(dtype.attr("is_complex")), shape,
       strides},
      layout);
}

bool TensorReader::has_layout(const uintptr_t* layout, const TensorView& view) {
  if (*layout++ != view.shape.size()) return false;
  for (size_t i = 0; i < view.shape.size(); ++i, layout += 2) {
    if (std::cmp_not_equal(layout[0], view.shape[i]) ||
        (view.shape[i] > 1 && std::cmp_not_equal(layout[1], view.strides[i]))) {
      return false;
    }
  }
  return true;
}

}  // namespace weightsync::python
