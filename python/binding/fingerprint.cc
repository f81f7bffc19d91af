// A record of all that a walk of a model depends on, which is many times quicker to check than the
// walk is. weightsync/_model/fingerprints.py says what is recorded of each class.
//
// A fingerprint keeps no module or tensor alive. It finds them again from the root at each check,
// and reads them again, so it does no harm if a new object has the address of an old one.
#include <unordered_map>
#include <unordered_set>

#include "python/binding/convert.h"
#include "python/binding/tensor_reader.h"
#include "trainer_side/model/model_source.h"

namespace weightsync::python {
namespace {

using trainer_side::AddressRange;
using trainer_side::Relocation;

// What is recorded of an object, beside its class. Builtin values and containers need no rule.
struct Rule {
  enum Kind : uint8_t {
    kIdentity,     // its address
    kImmutable,    // its address, and it is kept alive so that nothing else gets that
    kTensor,       // its layout and memory, and with `has_identity` its address too
    kAttributes,   // its address, the attributes in `names`, and what `read` returns for it
    kModule,       // the same, and its buffers
    kWholeModule,  // the same, but with all attributes that are not in `names`
  };
  Kind kind = kIdentity;
  nb::tuple names;
  nb::object read;
  bool has_identity = true;
};

struct Record {
  std::vector<uintptr_t> structure;
  std::vector<uintptr_t> layouts;    // of the tensors
  std::vector<AddressRange> memory;  // of the tensors
};

// What the first scan keeps beside its record.
struct FirstScan {
  struct Tensor {
    size_t layout;  // its position in the record's layouts
    AddressRange memory;
  };
  std::vector<nb::object> objects;  // whose addresses must stay theirs
  std::unordered_map<PyObject*, Tensor> tensors;
};

constexpr uintptr_t kUnreadable = ~uintptr_t{0};

AddressRange memory_of(const TensorView& view) {
  if (view.count() == 0) return {};
  int64_t last = 0;
  for (size_t i = 0; i < view.shape.size(); ++i) last += (view.shape[i] - 1) * view.strides[i];
  const auto begin = std::bit_cast<intptr_t>(view.data);
  return {begin, begin + (last + 1) * size_of(view.dtype)};
}

struct TooDeep : std::exception {};

nb::handle entry_of(nb::handle dict, nb::handle key) {
  return PyDict_GetItem(dict.ptr(), key.ptr());
}

// Asks Python for each class's rule once.
class Rules {
 public:
  explicit Rules(nb::object rule_of) : rule_of_(std::move(rule_of)) {}

  const Rule& of(nb::handle type) {
    if (type.is(last_type_)) return *last_rule_;
    auto found = known_.find(type.ptr());
    if (found == known_.end())
      found =
          known_.try_emplace(type.ptr(), nb::borrow(type), nb::cast<Rule>(rule_of_(type))).first;
    last_type_ = type;
    return *(last_rule_ = &found->second.second);
  }

 private:
  nb::object rule_of_;
  std::unordered_map<PyObject*, std::pair<nb::object, Rule>> known_;
  nb::handle last_type_;
  const Rule* last_rule_ = nullptr;
};

// One pass over a model. Python code may run during it, so it holds a reference to what it visits.
class Scan {
 public:
  /// With no `tensors`, it records only the structure. `kept` may be null.
  Scan(Rules& rules, TensorReader* tensors, FirstScan* kept)
      : rules_(rules), tensors_(tensors), kept_(kept) {}

  void visit(nb::handle value, int depth) {  // NOLINT(misc-no-recursion)
    constexpr int kDeepest = 400;
    if (depth > kDeepest) throw TooDeep();
    PyTypeObject* type = Py_TYPE(value.ptr());
    if (type == &PyUnicode_Type) return record.structure.push_back(PyObject_Hash(value.ptr()));
    if (type == &PyBool_Type || value.is_none()) return add_address(value);
    add_address(reinterpret_cast<PyObject*>(type));
    if (type == &PyDict_Type || type == ordered_dict_) return visit_entries(value, {}, depth);
    if (type == &PyList_Type || type == &PyTuple_Type || type == &PySet_Type) {
      record.structure.push_back(nb::len(value));
      if (record.structure.back() == 0) return;
      for (const nb::handle item : value) visit(item, depth + 1);
    } else if (type == &PyFloat_Type) {
      record.structure.push_back(std::bit_cast<uintptr_t>(PyFloat_AsDouble(value.ptr())));
    } else if (int64_t number = 0; type == &PyLong_Type && nb::try_cast(value, number)) {
      record.structure.push_back(number);
    } else {
      visit_by_rule(value, rules_.of(value.type()), depth);
    }
  }

  Record record;

 private:
  void add_address(nb::handle value) {
    record.structure.push_back(std::bit_cast<uintptr_t>(value.ptr()));
  }
  void add_immutable(nb::handle value) {
    add_address(value);
    if (kept_ != nullptr) kept_->objects.push_back(nb::borrow(value));
  }

  // A tensor that cannot be read, such as a sparse one, does no harm if the walk skips it.
  void add_tensor(nb::handle tensor) {
    const size_t start = record.layouts.size();
    AddressRange memory;
    try {
      memory = tensors_->read(tensor, record.layouts);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      record.layouts.resize(start);
      record.layouts.push_back(kUnreadable);
    }
    record.memory.push_back(memory);
    if (kept_ != nullptr) kept_->tensors[tensor.ptr()] = {start, memory};
  }

  // Of the keys in `left_out`, it records only whether the value is None.
  void visit_entries(nb::handle dict, nb::handle left_out,
                     int depth) {  // NOLINT(misc-no-recursion)
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &value) != 0;) {
      const nb::object held = nb::borrow(value);
      const bool is_left_out = left_out && PySequence_Contains(left_out.ptr(), key) == 1;
      visit(nb::borrow(key), depth + 1);
      is_left_out ? record.structure.push_back(held.is_none() ? 1 : 2) : visit(held, depth + 1);
    }
    record.structure.push_back(0);
  }

  void visit_by_rule(nb::handle value, const Rule& rule, int depth) {  // NOLINT(misc-no-recursion)
    if (rule.kind == Rule::kImmutable) return add_immutable(value);
    if (rule.has_identity) add_address(value);
    if (rule.kind == Rule::kTensor && tensors_ != nullptr) add_tensor(value);
    if (rule.read) visit(rule.read(value), depth + 1);
    if (rule.kind < Rule::kAttributes || (rule.kind == Rule::kAttributes && rule.names.empty()))
      return;
    const nb::object attributes = value.attr(dict_);
    if (rule.kind == Rule::kWholeModule) return visit_entries(attributes, rule.names, depth);
    for (const nb::handle name : rule.names) {
      const nb::object found = nb::borrow(entry_of(attributes, name));
      found ? visit(found, depth + 1) : record.structure.push_back(0);
    }
    if (rule.kind != Rule::kModule) return;
    // Non-persistent buffers are not sent, and many are caches that change all the time.
    const nb::object buffers = nb::borrow(entry_of(attributes, buffers_));
    if (buffers && !nb::isinstance<nb::dict>(buffers)) {
      visit(buffers, depth + 1);
    } else if (buffers && PyDict_Size(buffers.ptr()) > 0) {
      visit_entries(buffers, nb::borrow(entry_of(attributes, non_persistent_)), depth);
    }
    record.structure.push_back(0);
  }

  Rules& rules_;
  TensorReader* tensors_;
  FirstScan* kept_;
  nb::object dict_ = interned("__dict__");
  nb::object buffers_ = interned("_buffers");
  nb::object non_persistent_ = interned("_non_persistent_buffers_set");
  PyTypeObject* ordered_dict_ = reinterpret_cast<PyTypeObject*>(
      nb::object(nb::module_::import_("collections").attr("OrderedDict")).ptr());
};

// If a model cannot be scanned, as with a cycle, every check says that it has
// changed. The walk then reports what is wrong, if anything is.
class Fingerprint {
 public:
  Fingerprint(nb::handle root, nb::object rule_of, nb::handle dlpack)
      : rules_(std::move(rule_of)), reader_(dlpack), record_(scan(root, true, &kept_)) {}

  bool has_same_structure(nb::handle root) { return if_alike(root, false).has_value(); }
  bool is_unchanged(nb::handle root) {
    const std::optional<Record> now = if_alike(root, true);
    return now && now->memory == record_->memory;
  }
  std::optional<std::vector<Relocation>> follow(nb::handle root) {
    std::optional<Record> now = if_alike(root, true);
    if (!now) return std::nullopt;
    auto relocations = trainer_side::relocations_between(record_->memory, now->memory);
    // Only a walk checks that a GPU's tensors are aligned.
    const auto keeps_alignment = [](const Relocation& each) { return each.distance % 4 == 0; };
    if (!relocations || !std::ranges::all_of(*relocations, keeps_alignment)) return std::nullopt;
    record_->memory = std::move(now->memory);
    return relocations;
  }

  // A tensor that the scan did not visit must lie within those that it did.
  bool has_views(const nb::list& tensors, const nb::list& views) const {
    if (!record_) return false;
    std::vector<AddressRange> parts;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto& view = nb::cast<const TensorView&>(views[i]);
      const auto found = kept_.tensors.find(tensors[i].ptr());
      if (found == kept_.tensors.end()) {
        parts.push_back(memory_of(view));
      } else if (found->second.memory != memory_of(view) ||
                 !TensorReader::has_layout(&record_->layouts[found->second.layout], view)) {
        return false;
      }
    }
    return trainer_side::are_within(parts, record_->memory);
  }
  bool has_objects(const nb::list& objects) const {
    if (!record_) return false;
    std::unordered_set<uintptr_t> missing;
    for (const nb::handle each : objects) missing.insert(std::bit_cast<uintptr_t>(each.ptr()));
    for (const uintptr_t word : record_->structure) missing.erase(word);
    return missing.empty();
  }

 private:
  std::optional<Record> scan(nb::handle root, bool reads_tensors, FirstScan* kept) {
    const GcPause paused;
    Scan pass(rules_, reads_tensors ? &reader_ : nullptr, kept);
    if (kept == nullptr) {
      pass.record.structure.reserve(record_->structure.size());
      pass.record.layouts.reserve(reads_tensors ? record_->layouts.size() : 0);
      pass.record.memory.reserve(reads_tensors ? record_->memory.size() : 0);
    }
    try {
      pass.visit(root, 0);
    } catch (const TooDeep&) {
      return std::nullopt;
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return std::nullopt;
    }
    return std::move(pass.record);
  }

  // Returns the model's present record, if that differs at most in where the tensors are.
  std::optional<Record> if_alike(nb::handle root, bool reads_tensors) {
    std::optional<Record> now = record_ ? scan(root, reads_tensors, nullptr) : std::nullopt;
    const bool is_alike = now && now->structure == record_->structure &&
                          (!reads_tensors || now->layouts == record_->layouts);
    return is_alike ? std::move(now) : std::nullopt;
  }

  Rules rules_;
  TensorReader reader_;
  FirstScan kept_;
  std::optional<Record> record_;
};

}  // namespace

void bind_fingerprint(nb::module_& module) {
  nb::enum_<Rule::Kind>(module, "RuleKind")
      .value("IDENTITY", Rule::kIdentity)
      .value("IMMUTABLE", Rule::kImmutable)
      .value("TENSOR", Rule::kTensor)
      .value("ATTRIBUTES", Rule::kAttributes)
      .value("MODULE", Rule::kModule)
      .value("WHOLE_MODULE", Rule::kWholeModule);
  nb::class_<Rule>(module, "Rule")
      .def(
          "__init__",
          [](Rule* self, Rule::Kind kind, nb::tuple names, const nb::object& read,
             bool has_identity) {
            new (self)
                Rule{kind, std::move(names), read.is_none() ? nb::object() : read, has_identity};
          },
          nb::arg("kind"), nb::arg("names") = nb::tuple(), nb::arg("read") = nb::none(),
          nb::arg("has_identity") = true);
  const nb::class_<trainer_side::AddressUpdate> refresh(module, "AddressUpdate");
  nb::class_<Fingerprint>(module, "Fingerprint")
      .def(nb::init<nb::handle, nb::object, nb::handle>(), nb::arg(), nb::arg(), nb::arg().none())
      .def("has_same_structure", &Fingerprint::has_same_structure)
      .def("is_unchanged", &Fingerprint::is_unchanged)
      .def("follow",
           [](Fingerprint& self, nb::handle root,
              uintptr_t stream) -> std::optional<trainer_side::AddressUpdate> {
             auto relocations = self.follow(root);
             if (!relocations) return std::nullopt;
             return trainer_side::AddressUpdate{to_pointer(stream), std::move(*relocations)};
           })
      .def("has_views", &Fingerprint::has_views)
      .def("has_objects", &Fingerprint::has_objects);
}

}  // namespace weightsync::python
