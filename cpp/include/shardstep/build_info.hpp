// What this build holds, and what it finds on this machine.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardstep {

struct GpuInfo {
  std::string name;
  int major = 0;
  int minor = 0;
  std::int64_t memory_bytes = 0;
};

struct BuildInfo {
  std::string version;
  int cpu_threads = 0;
  int cuda_version = 0;  // As CUDART_VERSION, such as 13000. Zero without the CUDA back end.
  std::string cuda_architectures;
  std::vector<GpuInfo> gpus;
  std::string gpu_problem;  // Why `gpus` is empty.
  // The path of "openblas" and, in a CUDA build, of "cublasLt" and "nccl"; absent when not found.
  std::map<std::string, std::optional<std::string>> libraries;
  std::map<std::string, std::string> library_problems;  // Why each absent one is.
};

// Opens the libraries and asks the driver for its devices. A missing one is not an error.
BuildInfo build_info();

// 12 or 13, and zero without the CUDA back end. It opens nothing.
int cuda_major_version();

// A library is opened on first use: a copy already in the process, else the path that `finder`
// gives for the library's name (empty for none), else the dynamic loader's choice.
void set_library_finder(std::function<std::string(const std::string&)> finder);

}  // namespace shardstep
