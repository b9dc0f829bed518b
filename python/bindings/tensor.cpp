#include "dlpack.hpp"

namespace shardstep::python {
namespace {

// Takes a name, or NumPy's or torch's own object for it.
DType dtype_from(const py::object& dtype) {
  const py::str name(py::getattr(dtype, "__name__", dtype));
  return parse_dtype(name.attr("removeprefix")("torch.").cast<std::string>());
}

Device device_from(const py::object& device) { return parse_device(std::string(py::str(device))); }

Shape shape_from(const py::object& given) {
  try {
    return py::isinstance<py::sequence>(given) ? given.cast<Shape>()
                                               : Shape{given.cast<std::int64_t>()};
  } catch (const py::cast_error&) {
    throw TypeError("zeros: shape is " + shown(given) + ", expected a sequence of 64-bit integers");
  }
}

TensorHandle zeros(const py::object& shape, const py::object& dtype, const py::object& device,
                   const py::object& stream) {
  const Shape sizes = shape_from(shape);
  const DType type = dtype_from(dtype);
  const Device where = device_from(device);
  const Stream on = StreamChoice("zeros", stream).settle();
  return {without_gil([&] { return Tensor::zeros(sizes, type, where, on); })};
}

TensorHandle from_dlpack(const py::object& array, const py::object& dtype,
                         const py::object& stream) {
  Importer importer("from_dlpack", stream);
  TensorHandle handle = importer.own(array, {"array"}, Use::kWrite);
  if (handle.tensor.data() == nullptr) check_memory({"from_dlpack", "array"}, handle.tensor.view());
  importer.stream();
  if (!dtype.is_none()) handle.tensor = handle.tensor.reinterpret(dtype_from(dtype));
  return handle;
}

py::object to(const py::object& self, const py::object& device, const py::object& dtype,
              const py::object& stream) {
  Importer importer("to", stream);
  const Tensor tensor = importer.own(self, {"the tensor"}, Use::kRead).tensor;
  const Device where = device.is_none() ? tensor.device() : device_from(device);
  const DType type = dtype.is_none() ? tensor.dtype() : dtype_from(dtype);
  if (where == tensor.device() && type == tensor.dtype()) return self;
  return py::cast(
      TensorHandle{importer.run([&](Stream on) { return tensor.to(where, type, on); })});
}

void copy_from(const py::object& self, const py::object& source, const py::object& stream) {
  Importer importer("copy_from", stream);
  const Tensor target = importer.own(self, {"the tensor"}, Use::kWrite).tensor;
  const Tensor from = importer.own(source, {"the source"}, Use::kRead).tensor;
  importer.run([&](Stream on) { target.copy_from(from, on); });
}

py::object as_array(const py::object& self, const py::object& dtype, std::optional<bool> copy) {
  const DType own = self.cast<const TensorHandle&>().tensor.dtype();
  const py::object host =
      to(self, py::str("cpu"), py::str(to_string(own == kBFloat16 ? kFloat32 : own)), py::none());
  const py::object array = py::module_::import("numpy").attr("from_dlpack")(host);
  const py::object result = array.attr("astype")(dtype.is_none() ? array.attr("dtype") : dtype,
                                                 "copy"_a = copy == true && host.is(self));
  if (copy == false && !(host.is(self) && result.is(array))) {
    throw ValueError("__array__: NumPy cannot have this tensor without a copy");
  }
  return result;
}

py::tuple shape_of(const TensorHandle& self) { return py::cast(self.tensor.shape()); }

}  // namespace

void bind_tensor(py::module_& module) {
  py::class_<TensorHandle> tensor(
      module, "Tensor", "A strided array on the CPU or a GPU. Make one with zeros or from_dlpack.");
  tensor.def_property_readonly("shape", shape_of, "The size of each axis.")
      .def_property_readonly(
          "dtype", [](const TensorHandle& self) { return to_string(self.tensor.dtype()); },
          "The element type's name, such as 'bfloat16'.")
      .def_property_readonly(
          "device", [](const TensorHandle& self) { return to_string(self.tensor.device()); },
          "'cpu' or 'cuda:N'.")
      .def("to", to, "device"_a = py::none(), "dtype"_a = py::none(), py::kw_only(),
           "stream"_a = py::none(),
           "Return this tensor if it has that device and dtype, and otherwise a copy that does.")
      .def("copy_from", copy_from, "x"_a, py::kw_only(), "stream"_a = py::none(),
           "Overwrite this tensor with one of the same shape, from any device.")
      .def("__array__", as_array, "dtype"_a = py::none(), "copy"_a = py::none(),
           "Share CPU memory with NumPy. A GPU's is copied, and bfloat16 becomes float32.")
      .def("__dlpack__", export_dlpack, py::kw_only(), "stream"_a = py::none(),
           "max_version"_a = py::none(), "dl_device"_a = py::none(), "copy"_a = py::none())
      .def("__dlpack_device__", dlpack_device)
      .def("__repr__", repr_of({"shape", "dtype", "device"}));
  tensor.attr("__module__") = "shardstep";

  module.def("zeros", zeros, "shape"_a, "dtype"_a = "float32", "device"_a = "cpu", py::kw_only(),
             "stream"_a = py::none(), "Return a new tensor of zeros.");
  module.def("from_dlpack", from_dlpack, "array"_a, "dtype"_a = py::none(), py::kw_only(),
             "stream"_a = py::none(),
             "Share an array's memory. A dtype of the same width reads its bits as that type.");
}

}  // namespace shardstep::python
