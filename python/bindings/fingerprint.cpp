// Tells whether a torch optimizer's parameters or state have been replaced. The adapter
// asks on every step, and in Python the question would cost as much as a small step.
#include <bit>

#include "dlpack.hpp"

namespace shardstep::python {
namespace {

// Each mark is mixed in by a bijection, so a change to any one of them changes the digest.
class Digest {
 public:
  void mark(std::uint64_t value) { bits_ = std::rotl((bits_ ^ value) * 0x9E3779B97F4A7C15U, 29); }
  void mark(const void* address) { mark(reinterpret_cast<std::uintptr_t>(address)); }

  // Where a tensor's elements lie. Anything else counts by its identity, as the core borrows none.
  void mark_memory(PyObject* value) {
    if (Py_TYPE(value) != type_) {
      type_ = Py_TYPE(value);
      api_ = exchange_api_of(py::type::handle_of(value));
    }
    DLTensor tensor;
    if (api_ == nullptr || api_->dltensor_from_py_object_no_sync == nullptr)
      return mark_slowly(value);
    if (api_->dltensor_from_py_object_no_sync(value, &tensor) != 0) {
      PyErr_Clear();
      return mark(value);
    }
    mark(static_cast<const char*>(tensor.data) + tensor.byte_offset);
    mark(std::bit_cast<std::uint32_t>(tensor.dtype));
    mark(std::bit_cast<std::uint64_t>(tensor.device));
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      mark(static_cast<std::uint64_t>(tensor.shape[axis]));
      mark(static_cast<std::uint64_t>(tensor.strides[axis]));
    }
  }

  std::uint64_t bits() const { return bits_; }

 private:
  void mark_slowly(py::handle value) {
    try {
      Importer importer("step", py::none());
      const TensorView view = importer.borrow(value, {"state"}, Use::kPeek);
      mark(view.data);
      mark(std::hash<std::string>{}(
          cat(to_string(view.dtype), shape_text(view.shape), shape_text(view.strides))));
    } catch (const std::exception&) {
      mark(value.ptr());
    }
  }

  std::uint64_t bits_ = 1;
  PyTypeObject* type_ = nullptr;
  const DLPackExchangeAPI* api_ = nullptr;
};

// Of the groups' parameters, and of the memory of those entries of the state that have the `keys`.
std::uint64_t fingerprint(const py::list& groups, const py::dict& state,
                          const py::frozenset& keys) {
  Digest digest;
  for (const py::handle params : groups) {
    for (const py::handle param : py::list(py::reinterpret_borrow<py::object>(params)))
      digest.mark(param.ptr());
    digest.mark(std::uint64_t{0});
  }
  for (const auto [param, entry] : state) {
    if (!py::isinstance<py::dict>(entry)) continue;
    for (const auto [key, value] : py::reinterpret_borrow<py::dict>(entry)) {
      if (PySet_Contains(keys.ptr(), key.ptr()) != 1) continue;
      digest.mark(param.ptr());
      digest.mark(static_cast<std::uint64_t>(py::hash(key)));
      digest.mark_memory(value.ptr());
    }
  }
  return digest.bits();
}

}  // namespace

void bind_fingerprint(py::module_& module) { module.def("fingerprint", fingerprint); }

}  // namespace shardstep::python
