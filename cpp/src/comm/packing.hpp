// Values as bytes, for ranks that tell each other what they were given.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "shardstep/error.hpp"

namespace shardstep {

// Both take numbers, plain structs, and strings, vectors, pairs and optionals of those. So one
// function that lists a type's members serves to write it and to read it.
struct Packer {
  void operator()(const auto&... values) { (put(values), ...); }

  std::string bytes;

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (requires { value.first; }) {
      (*this)(value.first, value.second);
    } else if constexpr (requires { value.has_value(); }) {
      put(value.has_value());
      if (value) put(*value);
    } else if constexpr (std::is_trivially_copyable_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      put(value.size());
      for (const auto& item : value) put(item);
    }
  }
};

struct Unpacker {
  void operator()(auto&... values) { (take(values), ...); }

  std::string_view bytes;  // Those that are left.

 private:
  void expect(std::size_t count) const {
    if (count > bytes.size())
      throw ValueError("another rank's message is cut short; do all run the same shardstep?");
  }

  template <class T>
  void take(T& value) {
    if constexpr (requires { value.first; }) {
      (*this)(value.first, value.second);
    } else if constexpr (requires { value.has_value(); }) {
      bool present = false;
      take(present);
      present ? take(value.emplace()) : value.reset();
    } else if constexpr (std::is_trivially_copyable_v<T>) {
      expect(sizeof value);
      bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
      bytes.remove_prefix(sizeof value);
    } else {
      std::size_t count = 0;
      take(count);
      expect(count);
      value.resize(count);
      for (auto& item : value) take(item);
    }
  }
};

}  // namespace shardstep
