// Shared libraries opened at run time, so that importing shardstep needs none of them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardstep/build_info.hpp"

namespace shardstep {

// Never closed.
class Library {
 public:
  // Looks where set_library_finder describes. Throws an Error that ends in `remedy`.
  Library(const std::string& name, const std::vector<std::string>& sonames,
          const std::string& remedy);

  bool has(const std::string& symbol) const;
  // The file that defines `symbol`.
  std::string path_of(const std::string& symbol) const;

  template <class Function>
  Function* get(const std::string& symbol) const {
    return reinterpret_cast<Function*>(address(symbol));
  }

 private:
  void* address(const std::string& symbol) const;

  std::string name_;
  void* handle_ = nullptr;
};

// In a struct with a `library`, declares the member `name` as its function `prefix##name`.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name to declare.
#define SHARDSTEP_IMPORT(prefix, name) \
  decltype(&prefix##name) name = library.get<decltype(prefix##name)>(#prefix #name)
// NOLINTEND(bugprone-macro-parentheses)

// Notes the path that `open` returns, or why it threw.
void describe_library(BuildInfo& info, const std::string& name,
                      const std::function<std::string()>& open);

}  // namespace shardstep
