#include "bindings.hpp"

namespace shardstep::python {
namespace {

std::string find_library(const std::string& name) {
  const py::gil_scoped_acquire gil;
  return py::module_::import("shardstep._libraries")
      .attr("find")(name, cuda_major_version())
      .cast<std::string>();
}

py::dict describe_build() {
  const BuildInfo info = without_gil(build_info);
  py::list devices;
  for (const GpuInfo& gpu : info.gpus) {
    devices.append(py::dict("device"_a = to_string(Device::cuda(static_cast<int>(devices.size()))),
                            "name"_a = gpu.name,
                            "capability"_a = py::make_tuple(gpu.major, gpu.minor),
                            "memory_bytes"_a = gpu.memory_bytes));
  }
  const bool cuda = info.cuda_version != 0;
  const auto text_if = [](bool known, const std::string& text) {
    return known ? std::optional(text) : std::nullopt;
  };
  const std::string version = cat(info.cuda_version / 1000, ".", info.cuda_version % 1000 / 10);
  return py::dict(
      "version"_a = info.version, "cuda"_a = cuda, "cuda_version"_a = text_if(cuda, version),
      "cuda_architectures"_a = text_if(cuda, info.cuda_architectures), "devices"_a = devices,
      "device_problem"_a = text_if(info.gpus.empty(), info.gpu_problem),
      "cpu_threads"_a = info.cpu_threads, "libraries"_a = info.libraries,
      "library_problems"_a = info.library_problems);
}

}  // namespace

void bind_build_info(py::module_& module) {
  set_library_finder(find_library);
  module.def("build_info", describe_build,
             "Return what this build holds, and the GPUs and libraries that it finds here.");
}

}  // namespace shardstep::python
