// What the backend needs of Python: its exception classes, its lock, and a few questions.
// One build serves every version of Python, so it uses no macro or type whose layout depends on that.
#pragma once

#include <torch/csrc/Exceptions.h>

#include "ccl_rs.h"

namespace ccl_torch {

// An exception that was taken from Python, to be raised there later.
struct Raised {
  PyObject *type, *value, *traceback;

  Raised() { PyErr_Fetch(&type, &value, &traceback); }
  void restore() const { PyErr_Restore(type, value, traceback); }
};

// With the GIL, calls a function of `_callbacks.py` on the arguments that `format` describes. It may give null.
inline PyObject* call_python(const char* function, const char* format = nullptr, int first = 0, int second = 0) {
  const auto call = [&] {
    PyObject* module = PyImport_ImportModule("ccl_rs.torch._callbacks");
    PyObject* result = module ? PyObject_CallMethod(module, function, format, first, second) : nullptr;
    Py_DecRef(module);
    return result;
  };
  // A destructor can run while an exception is on its way.
  const Raised earlier;
  PyObject* result = call();
  if (!result) {
    // A signal handler that was due has run in there. What it raised, such as `KeyboardInterrupt`, must not be lost.
    auto* by_handler = new Raised;
    result = call();
    const auto raise = [](void* raised) {
      std::unique_ptr<Raised>(static_cast<Raised*>(raised))->restore();
      return -1;
    };
    Py_AddPendingCall(raise, by_handler);
  }
  earlier.restore();
  return result;
}

// PyTorch raises this as the exception that `python_type` gives, also from a future or a backward pass.
struct Error : torch::PyTorchError {
  Error(ccl_rs_status status, std::string message, int64_t rank = -1)
      : PyTorchError(std::move(message)), status(status), rank(rank) {}

  PyObject* python_type() override {
    PyObject* type = call_python("error_class", "ii", status, int(rank));
    if (!type) return PyExc_RuntimeError;
    // The module keeps the class.
    Py_DecRef(type);
    return type;
  }

  ccl_rs_status status;
  // The global rank at fault, or -1.
  int64_t rank;
};

template <typename... Words>
Error invalid(const Words&... words) {
  return Error(CCL_RS_INVALID_ARGUMENT, c10::str(words...));
}

// Goes around whatever may wait for another thread, since that thread may need the GIL.
class WithoutGil {
 public:
  WithoutGil() : saved_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;

  // While Python exits, taking the GIL ends the thread by unwinding.
  ~WithoutGil() noexcept(false) {
    if (saved_) PyEval_RestoreThread(saved_);
  }

 private:
  PyThreadState* saved_;
};

// Whether that function of `_callbacks.py` gives True. It is `otherwise` once Python is exiting.
inline bool ask_python(const char* function, bool otherwise) {
  if (!Py_IsInitialized()) return otherwise;
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* answer = call_python(function);
  const bool holds = answer ? PyObject_IsTrue(answer) == 1 : otherwise;
  Py_DecRef(answer);
  PyGILState_Release(gil);
  return holds;
}

}  // namespace ccl_torch
