// Large blocks of host memory: how much there is room for, and blocks that a device works in.
#pragma once

#include <filesystem>
#include <string_view>

#include "base/backend.hpp"

namespace shardstep {

// Linux grants any allocation, and kills later. A container or a Slurm job has a limit too.
std::int64_t free_host_bytes(const std::filesystem::path& cgroups = "/sys/fs/cgroup");

// Pages that are not yet touched. `at_fork` is the madvise that keeps them from a forked child,
// since Linux would copy every pinned page for each worker that a data loader starts.
Buffer map_pages(std::int64_t bytes, int at_fork);

// Arrays in offloaded memory begin at multiples of this, so the bytes up to the next are padding.
inline constexpr std::int64_t kHostAlignment = 256;

// Throws OutOfMemoryError, with the figures, unless the host can spare so many bytes.
void check_host_room(std::string_view call, std::int64_t bytes);

// Zeros in host memory, which the device reads and writes at the same address. No block follows
// another directly. Freeing one waits for the device.
Buffer allocate_offloaded(std::string_view call, Device device, std::int64_t bytes);

// Whether the address lies in such a block of this device's. Another may be out of its reach.
bool is_offloaded(const void* address, Device device);

}  // namespace shardstep
