#include "base/library.hpp"

#include <dlfcn.h>

#include <mutex>

#include "base/text.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

using Finder = std::function<std::string(const std::string&)>;

// Stores `replacement` if there is one, and returns the current finder.
Finder exchange_finder(std::optional<Finder> replacement) {
  static std::mutex mutex;
  static Finder finder;
  const std::scoped_lock lock(mutex);
  if (replacement) finder = std::move(*replacement);
  return finder;
}

void* open_first(const std::vector<std::string>& files, int flags) {
  for (const std::string& file : files) {
    if (file.empty()) continue;
    if (void* handle = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL | flags)) return handle;
  }
  return nullptr;
}

}  // namespace

void set_library_finder(Finder finder) { exchange_finder(std::move(finder)); }

Library::Library(const std::string& name, const std::vector<std::string>& sonames,
                 const std::string& remedy)
    : name_(name), handle_(open_first(sonames, RTLD_NOLOAD)) {
  const Finder finder = exchange_finder({});
  const std::string found = handle_ == nullptr && finder ? finder(name) : "";
  // What the finder has found counts only if it then answers to the name, which has the version.
  std::string why;
  if (open_first({found}, 0) != nullptr) {
    handle_ = open_first(sonames, RTLD_NOLOAD);
  } else if (const char* said = dlerror()) {  // NOLINT(concurrency-mt-unsafe): it is per thread.
    why = cat(": ", said);
  }
  if (handle_ == nullptr) handle_ = open_first(sonames, 0);
  if (handle_ == nullptr) {
    const std::string other =
        found.empty() ? "" : cat(" (", quote(found), " will not do", why, ")");
    throw Error(cat("cannot open ", sonames.back(), other, ": ", remedy));
  }
}

bool Library::has(const std::string& symbol) const {
  return dlsym(handle_, symbol.c_str()) != nullptr;
}

std::string Library::path_of(const std::string& symbol) const {
  Dl_info info{};
  return dladdr(address(symbol), &info) != 0 ? info.dli_fname : name_;
}

void* Library::address(const std::string& symbol) const {
  void* found = dlsym(handle_, symbol.c_str());
  if (found == nullptr) throw Error(cat("the library ", name_, " has no symbol ", symbol));
  return found;
}

void describe_library(BuildInfo& info, const std::string& name,
                      const std::function<std::string()>& open) {
  try {
    info.libraries[name] = open();
  } catch (const Error& error) {
    info.libraries[name] = std::nullopt;
    info.library_problems[name] = error.what();
  }
}

}  // namespace shardstep
