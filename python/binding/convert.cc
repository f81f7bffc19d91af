#include "python/binding/convert.h"

#include <unistd.h>

#include "sync/base/interrupt.h"

namespace weightsync::python {
namespace {

// In the order of Error::Kind.
constexpr std::array kExceptions{"Error",  "Mismatch",        "NonFinite", "EngineError",
                                 "Fenced", "CheckpointError", "StoreError"};

nb::object exception_type(size_t kind) {
  return nb::module_::import_("weightsync._errors").attr(kExceptions.at(kind));
}

}  // namespace

void hang_until_exit() {
  while (true) pause();
}

Shared share(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* held) {
            if (Py_IsInitialized() == 0) return;
            in_python([held] { delete held; });
          }};
}

Error error_from(const nb::python_error& error) {
  if (error.matches(PyExc_KeyboardInterrupt)) {
    PyErr_SetInterrupt();  // raises KeyboardInterrupt again once we have returned to Python
    return Error("interrupted");
  }
  const nb::bytes bytes(nb::str(error.value()).attr("encode")("utf-8", "backslashreplace"));
  const std::string text(bytes.c_str(), bytes.size());
  for (size_t kind = kExceptions.size(); kind-- > 0;) {
    if (error.matches(exception_type(kind))) return {static_cast<Error::Kind>(kind), text};
  }
  return Error(cat(nb::cast<std::string>(error.type().attr("__name__")), ": ", text));
}

void raise(const Error& error) {
  const std::string text = error.what();
  const nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
  PyErr_SetObject(exception_type(error.kind()).ptr(), message.ptr());
}

void interruptibly(const std::function<void()>& step) {
  std::optional<nb::python_error> raised;
  Interrupt interrupt([&] {
    return in_python([&] {
      if (PyErr_CheckSignals() != 0) raised.emplace();
      return raised.has_value();
    });
  });
  try {
    const Interrupt::Scope scope(&interrupt);
    const WithoutGil released;
    step();
  } catch (const std::exception&) {
    if (!raised) throw;
  }
  if (raised) throw nb::python_error(std::move(*raised));
}

DType to_dtype(std::string_view name) {
  if (const std::optional<DType> dtype = dtype_named(name)) return *dtype;
  throw Error(cat("there is no dtype ", name));
}

std::string to_token(nb::handle text) {
  std::optional<std::string> given;
  if (!nb::try_cast(text, given)) throw Error("the token must be a string of ASCII");
  return given.value_or("");
}

std::string to_bytes(nb::handle bytes) {
  const auto held = nb::cast<nb::bytes>(bytes);
  return {held.c_str(), held.size()};
}

}  // namespace weightsync::python
