#include "base/host_memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <limits>
#include <map>
#include <mutex>

#include "base/layout.hpp"
#include "base/text.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

using Path = std::filesystem::path;

// The files of one version of the memory controller.
struct Controller {
  std::string_view name;  // In /proc/self/cgroup, and its folder.
  std::array<std::string_view, 2> limits;
  std::string_view use;
  std::array<std::string_view, 2> cached;  // The keys of the use that is only cached files.
};

// Past memory.high a process is not killed, but crawls.
constexpr std::array kControllers{
    Controller{
        "", {"memory.max", "memory.high"}, "memory.current", {"active_file", "inactive_file"}},
    Controller{"memory",
               {"memory.limit_in_bytes", "memory.limit_in_bytes"},
               "memory.usage_in_bytes",
               {"total_active_file", "total_inactive_file"}}};

// The number that follows `key`, or else opens the file. No limit is "max", or no file.
std::optional<std::int64_t> number_in(const Path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  std::int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

std::int64_t room_in(const Path& group, const Controller& controller) {
  std::int64_t use = number_in(group / controller.use).value_or(0);
  for (const std::string_view key : controller.cached)
    use -= number_in(group / "memory.stat", key).value_or(0);
  std::int64_t room = std::numeric_limits<std::int64_t>::max();
  for (const std::string_view name : controller.limits) {
    if (const auto limit = number_in(group / name))
      room = std::min(room, *limit - std::max<std::int64_t>(use, 0));
  }
  return room;
}

// The offloaded blocks that exist, by their first addresses.
struct Blocks {
  struct Block {
    const void* end;
    Device device;
  };

  static Blocks& get() {
    static auto* const blocks = new Blocks;
    return *blocks;
  }

  std::mutex mutex;
  std::map<const void*, Block, std::greater<>> all;
};

[[noreturn]] void refuse(std::string_view call, std::int64_t bytes, const std::string& obstacle) {
  throw OutOfMemoryError(
      cat(call, ": offload needs ", size_text(bytes), " of host memory, ", obstacle,
          R"(; moments="packed" or "bfloat16" and master_bits=24 or 16 need less, )",
          R"(and offload="state" needs less than "all")"));
}

// Some is left for the rest of the job.
void check_rest(std::string_view call, std::int64_t bytes, std::int64_t taken) {
  const std::int64_t free = free_host_bytes();
  if (bytes - taken > free - free / 20)
    refuse(call, bytes, cat("and ", size_text(free + taken), " are free"));
}

}  // namespace

std::int64_t free_host_bytes(const Path& cgroups) {
  std::int64_t room = 1024 * number_in("/proc/meminfo", "MemAvailable:").value_or(0);
  std::ifstream lines("/proc/self/cgroup");
  for (std::string id, name, own; std::getline(lines, id, ':') && std::getline(lines, name, ':') &&
                                  std::getline(lines, own);) {
    const auto* controller = std::ranges::find(kControllers, name, &Controller::name);
    if (controller == kControllers.end()) continue;
    Path group = cgroups / name;
    room = std::min(room, room_in(group, *controller));
    for (const Path& part : Path(own).relative_path())
      room = std::min(room, room_in(group /= part, *controller));
  }
  return std::max<std::int64_t>(room, 0);
}

Buffer map_pages(std::int64_t bytes, int at_fork) {
  const auto size = static_cast<std::size_t>(std::max<std::int64_t>(bytes, 1));
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw OutOfMemoryError(cat("cannot allocate ", bytes, " bytes on cpu"));
  madvise(data, size, MADV_HUGEPAGE);
  madvise(data, size, at_fork);
  // A child may have other memory at these addresses by now.
  return {data, [size, owner = getpid()](void* held) {
            if (getpid() == owner) munmap(held, size);
          }};
}

void check_host_room(std::string_view call, std::int64_t bytes) { check_rest(call, bytes, 0); }

Buffer allocate_offloaded(std::string_view call, Device device, std::int64_t bytes) {
  constexpr std::int64_t kSlice = 256 << 20;
  check_host_room(call, bytes);
  const std::int64_t padded = round_up(bytes, kHostAlignment) + kHostAlignment;
  // A child that read the state would crash, which is better than reading zeros.
  Buffer pages = map_pages(padded, device.is_cuda() ? MADV_DONTFORK : MADV_DOFORK);
  for (std::int64_t at = 0; at < bytes; at += kSlice) {
    if (at > 0) check_rest(call, bytes, at);  // Other ranks on this host are taking theirs too.
    cpu::backend().clear(advance(pages.get(), at), std::min(kSlice, bytes - at), {});
  }
  Buffer reached;
  try {
    reached = backend_for(device).reach(pages.get(), padded);
  } catch (const Error& error) {
    refuse(call, bytes, cat("which the system will not pin (", error.what(), ")"));
  }
  void* data = pages.get();
  Buffer block(data, [pages = std::move(pages), reached = std::move(reached)](void* held) mutable {
    reached.reset();
    const std::scoped_lock lock(Blocks::get().mutex);
    Blocks::get().all.erase(held);
  });
  const std::scoped_lock lock(Blocks::get().mutex);
  Blocks::get().all.insert_or_assign(data, Blocks::Block{advance(data, bytes), device});
  return block;
}

bool is_offloaded(const void* address, Device device) {
  Blocks& blocks = Blocks::get();
  const std::scoped_lock lock(blocks.mutex);
  const auto found = blocks.all.lower_bound(address);
  return found != blocks.all.end() && std::less{}(address, found->second.end) &&
         found->second.device == device;
}

}  // namespace shardstep
