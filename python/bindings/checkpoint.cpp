#include "shardstep/checkpoint.hpp"

#include "dlpack.hpp"

namespace shardstep::python {
namespace {

using detail::Elements;
using detail::Tray;
using StretchSpec = std::tuple<const Elements*, std::int64_t, std::int64_t, std::int64_t>;

Elements elements_of(const std::string& call, const std::string& name, const py::object& tensor,
                     bool written, const py::object& stream) {
  Importer importer(call.c_str(), stream);
  const auto use = written ? Use::kWrite : Use::kRead;
  const Tensor held = importer.own(tensor, {"tensor", &name}, use).tensor;
  return importer.run([&](Stream on) { return Elements(call, name, held, on); });
}

auto carrying(void (Tray::*carry)(std::span<const detail::Stretch>)) {
  return [carry](Tray& tray, const std::vector<StretchSpec>& specs) {
    std::vector<detail::Stretch> stretches;
    stretches.reserve(specs.size());
    for (const auto& [elements, first, bytes, at] : specs) {
      if (elements == nullptr) throw TypeError("a stretch has no elements");
      stretches.push_back({elements, first, bytes, at});
    }
    without_gil([&] { (tray.*carry)(stretches); });
  };
}

std::span<std::byte> bytes_in(const py::buffer_info& buffer) {
  return {static_cast<std::byte*>(buffer.ptr),
          static_cast<std::size_t>(buffer.size * buffer.itemsize)};
}

void join_masters(const std::string& dtype, const py::buffer& weights, const py::buffer& extras,
                  const py::buffer& masters) {
  const py::buffer_info from = weights.request();
  const py::buffer_info with = extras.request();
  const py::buffer_info to = masters.request(true);
  without_gil([&] {
    detail::join_masters(parse_dtype(dtype), bytes_in(from), bytes_in(with), bytes_in(to));
  });
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  py::class_<Elements>(module, "Elements")
      .def(py::init(&elements_of))
      .def_property_readonly(
          "shape", [](const Elements& self) { return py::tuple(py::cast(self.tensor().shape())); })
      .def_property_readonly("dtype",
                             [](const Elements& self) { return to_string(self.tensor().dtype()); })
      .def_property_readonly("device",
                             [](const Elements& self) { return to_string(self.tensor().device()); })
      .def_property_readonly("read_only",
                             [](const Elements& self) { return self.tensor().read_only(); });

  py::class_<Tray>(module, "Tray", py::buffer_protocol())
      .def(py::init([](const std::string& device, std::int64_t size) {
        return without_gil([&] { return Tray(parse_device(device), size); });
      }))
      .def_buffer([](const Tray& self) {
        return py::buffer_info(static_cast<std::uint8_t*>(self.data()), self.bytes());
      })
      .def("fetch", carrying(&Tray::fetch))
      .def("deliver", carrying(&Tray::deliver));

  module.def("join_masters", join_masters);
  module.def("agree", detail::agree, Waits());
  module.def("share", detail::share, Waits());
}

}  // namespace shardstep::python
