// Which builds this processor can run. It is a module of its own, since loading a wrong one would already crash.
#include <Python.h>

#include "base/system.h"

namespace {

const char* runnable() {
#if defined(__x86_64__)
  const graphrt::Processor& has = graphrt::processor();
  return has.avx512 ? "avx512 avx2 baseline" : has.avx2 ? "avx2 baseline" : "baseline";
#elif defined(__aarch64__)
  return "neon";
#else
  return "baseline";
#endif
}

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_probe", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__probe() {
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddStringConstant(module, "RUNNABLE", runnable()) < 0) Py_CLEAR(module);
  return module;
}
