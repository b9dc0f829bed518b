#include "shardstep/checkpoint.hpp"

#include "base/host_memory.hpp"
#include "groups.hpp"

namespace shardstep::python {
namespace {

using detail::HostBuffer;
using ByteRangeSpec = std::tuple<const TensorHandle*, std::int64_t, std::int64_t, std::int64_t>;

TensorHandle settled(const std::string& call, const std::string& name, const py::object& tensor,
                     bool written, const py::object& stream) {
  Importer importer(call.c_str(), stream);
  const auto use = written ? Use::kWrite : Use::kRead;
  const Tensor held = importer.own(tensor, {"tensor", &name}, use).tensor;
  importer.run([&](Stream on) { detail::settle(call, name, held, on); });
  return {held};
}

void fetch(HostBuffer& buffer, const std::vector<ByteRangeSpec>& specs) {
  std::vector<detail::ByteRange> byte_ranges;
  byte_ranges.reserve(specs.size());
  for (const auto& [elements, first, bytes, at] : specs) {
    if (elements == nullptr) throw TypeError("a range has no elements");
    byte_ranges.push_back({&elements->tensor, first, bytes, at});
  }
  without_gil([&] { buffer.fetch(byte_ranges); });
}

// Returns the positions of the parts that are not finite, each with whether it has a NaN. A part is
// a dtype, a size and a place.
std::map<std::size_t, bool> nonfinite(
    const HostBuffer& buffer,
    const std::vector<std::tuple<std::string, std::size_t, std::size_t>>& parts) {
  const std::span all(static_cast<const std::byte*>(buffer.data()),
                      static_cast<std::size_t>(buffer.bytes()));
  std::map<std::size_t, bool> found;
  without_gil([&] {
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const auto& [dtype, size, at] = parts[i];
      if (at > all.size() || size > all.size() - at)
        throw ValueError("a part is outside its buffer");
      const detail::Flaw flaw = detail::worst_flaw(parse_dtype(dtype), all.subspan(at, size));
      if (flaw != detail::Flaw::kNone) found[i] = flaw == detail::Flaw::kNaN;
    }
  });
  return found;
}

std::span<std::byte> bytes_in(const py::buffer_info& buffer) {
  return {static_cast<std::byte*>(buffer.ptr),
          static_cast<std::size_t>(buffer.size * buffer.itemsize)};
}

// Flat elements of some dtype with that many bytes. They keep the buffer alive.
TensorHandle elements_in(const py::buffer& buffer, int width) {
  const std::span<std::byte> bytes = bytes_in(buffer.request(true));
  const DType dtype = parse_dtype(width == 16 ? "complex128" : cat("uint", 8 * width));
  return {Tensor({bytes.data(), dtype, Device::cpu(), Shape{std::ssize(bytes) / width}},
                 share(buffer))};
}

std::vector<std::uint64_t> digests(
    const std::vector<std::pair<TensorHandle, std::int64_t>>& given) {
  std::vector<std::pair<Tensor, std::int64_t>> tensors;
  tensors.reserve(given.size());
  for (const auto& [handle, count] : given) tensors.emplace_back(handle.tensor, count);
  return without_gil([&] { return detail::digests(tensors); });
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  py::class_<HostBuffer>(module, "HostBuffer", py::buffer_protocol(),
                         py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const std::string& device, std::int64_t size) {
        return without_gil([&] { return HostBuffer(parse_device(device), size); });
      }))
      .def_buffer([](const HostBuffer& self) {
        return py::buffer_info(static_cast<std::uint8_t*>(self.data()), self.bytes());
      })
      .def_static("unpinned", &HostBuffer::unpinned)
      .def("part", &HostBuffer::part)
      .def("pin",
           [](HostBuffer& self, const std::string& device) {
             without_gil([&] { self.pin(parse_device(device)); });
           })
      .def("fetch", fetch)
      .def("nonfinite", nonfinite);

  module.def("free_host_bytes", [] { return free_host_bytes(); });
  module.def("size_text", size_text);
  module.def("settled", settled);
  module.def("read_only", [](const TensorHandle& self) { return self.tensor.read_only(); });
  module.def("elements_in", elements_in);
  module.def("digests", digests);
}

}  // namespace shardstep::python
