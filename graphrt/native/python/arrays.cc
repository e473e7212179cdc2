#include "python/arrays.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <thread>

#include "base/memory.h"

namespace graphrt {
namespace {

constexpr int kTypeNumbers[] = {NPY_FLOAT32, NPY_UINT8, NPY_INT8, NPY_INT32};

PyArrayObject* as_array(nb::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }

bool is_of_kind(nb::handle array, char kind, Index itemsize) {
  if (!PyArray_CheckExact(array.ptr())) return false;
  const PyArray_Descr* dtype = PyArray_DESCR(as_array(array));
  return dtype->kind == kind && dtype->type_num < NPY_NTYPES_LEGACY && PyArray_ITEMSIZE(as_array(array)) == itemsize;
}

nb::object new_array(PyArray_Descr* dtype, const Tensor& tensor, int flags) {
  npy_intp shape[kMaxRank], strides[kMaxRank];
  for (int axis = 0; axis < tensor.rank(); axis++) {
    shape[axis] = tensor.shape[axis];
    strides[axis] = static_cast<size_t>(tensor.strides[axis]) * tensor.itemsize;
  }
  PyObject* array =
      PyArray_NewFromDescr(&PyArray_Type, dtype, tensor.rank(), shape, strides, tensor.data, flags, nullptr);
  if (!array) throw nb::python_error();
  return nb::steal(array);
}

PyArray_Descr* dtype_of(nb::handle array) {
  PyArray_Descr* dtype = PyArray_DESCR(as_array(array));
  Py_INCREF(dtype);
  return dtype;
}

void* allocate_zeros(void*, size_t count, size_t itemsize) {
  size_t bytes;
  void* block = __builtin_mul_overflow(count, itemsize, &bytes) ? nullptr : allocate(bytes);
  return block ? std::memset(block, 0, bytes) : nullptr;
}

PyDataMem_Handler pool_handler = {
    "graphrt",
    1,
    {nullptr, [](void*, size_t bytes) { return allocate(bytes); }, allocate_zeros,
     [](void*, void* block, size_t bytes) { return reallocate(block, bytes); },
     [](void*, void* block, size_t) { release(block); }},
};

// It stops a thread for good, if that is being unwound.
struct Trap {
  ~Trap() {
    while (is_set) std::this_thread::sleep_for(std::chrono::hours(1));
  }
  bool is_set = true;
};

}  // namespace

std::optional<Tensor> items(nb::handle handle) {
  if (!PyArray_CheckExact(handle.ptr())) return {};
  PyArrayObject* array = as_array(handle);
  const Index itemsize = PyArray_ITEMSIZE(array);
  const int type = PyArray_TYPE(array);
  const bool numbers =
      PyTypeNum_ISNUMBER(type) || (PyTypeNum_ISUSERDEF(type) && !PyDataType_REFCHK(PyArray_DESCR(array)));
  if (!numbers || itemsize < 1 || itemsize > 8 || (itemsize & (itemsize - 1))) return {};
  if (PyArray_NDIM(array) > kMaxRank || !PyArray_ISALIGNED(array) || !PyArray_ISNOTSWAPPED(array)) return {};
  Tensor tensor{PyArray_BYTES(array), {}, {}, itemsize};
  for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
    const Index size = PyArray_DIM(array, axis), stride = size == 1 ? 0 : PyArray_STRIDE(array, axis);
    if (size < 1 || size > kLargest || (stride & (itemsize - 1))) return {};
    tensor.shape.push(size);
    tensor.strides.push(stride >> __builtin_ctzl(itemsize));
  }
  return tensor;
}

std::optional<Tensor> floats(nb::handle array) { return is_of_kind(array, 'f', 4) ? items(array) : std::nullopt; }
std::optional<Tensor> int32s(nb::handle array) { return is_of_kind(array, 'i', 4) ? items(array) : std::nullopt; }
std::optional<Tensor> int64s(nb::handle array) { return is_of_kind(array, 'i', 8) ? items(array) : std::nullopt; }

// It is the only dtype of two bytes that NumPy itself does not define.
std::optional<Tensor> bfloat16s(nb::handle array) {
  const auto x = items(array);
  return x && x->itemsize == 2 && PyTypeNum_ISUSERDEF(PyArray_TYPE(as_array(array))) ? x : std::nullopt;
}

std::optional<Tensor> typed(nb::handle array, Type type) {
  if (type == Type::kBFloat16) return bfloat16s(array);
  return is_of_kind(array, "fuii"[static_cast<int>(type)], size_of(type)) ? items(array) : std::nullopt;
}

bool same_dtype(nb::handle a, nb::handle b) { return PyArray_TYPE(as_array(a)) == PyArray_TYPE(as_array(b)); }

std::optional<const float*> optional_vector(nb::handle array, Index size) {
  if (array.is_none()) return nullptr;
  const auto vector = floats(array);
  if (!vector || vector->shape != Dims{size} || !is_dense(*vector, {0})) return {};
  return vector->floats();
}

Result::Result(const Dims& shape, const Order& order, Type type)
    : Tensor{nullptr, shape, dense_strides(shape, order), size_of(type)},
      array(new_array(PyArray_DescrFromType(kTypeNumbers[static_cast<int>(type)]), *this, 0)) {
  data = PyArray_BYTES(as_array(array));
}

Result::Result(const Dims& shape, const Order& order, nb::handle like)
    : Tensor{nullptr, shape, dense_strides(shape, order), PyArray_ITEMSIZE(as_array(like))},
      array(new_array(dtype_of(like), *this, 0)) {
  data = PyArray_BYTES(as_array(array));
}

nb::object view_of(nb::handle base, const Tensor& view) {
  nb::object array = new_array(dtype_of(base), view, PyArray_FLAGS(as_array(base)) & NPY_ARRAY_WRITEABLE);
  if (PyArray_SetBaseObject(as_array(array), base.inc_ref().ptr()) < 0) throw nb::python_error();
  return array;
}

void take_lock(PyThreadState* state) {
  Trap trap;
  PyEval_RestoreThread(state);
  trap.is_set = false;
}

nb::object call_python(nb::handle function, nb::handle first, const nb::args& others) {
  const nb::object args = nb::make_tuple(first) + others;
  Trap trap;
  PyObject* result = PyObject_Call(function.ptr(), args.ptr(), nullptr);
  trap.is_set = false;
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

void import_numpy() {
  if (_import_array() < 0) throw nb::python_error();
}

void use_pool() {
  static PyObject* const capsule = PyCapsule_New(&pool_handler, "mem_handler", nullptr);
  if (!nb::steal(PyDataMem_SetHandler(capsule)).is_valid()) throw nb::python_error();
}

}  // namespace graphrt
