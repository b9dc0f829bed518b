// How a set-up call makes every rank fail together, before any payload moves.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "base/layout.hpp"
#include "shardstep/communicator.hpp"

namespace shardstep {

// What a rank was given, as labels and values.
using Fields = std::vector<std::pair<std::string, std::string>>;

// Its calls are collective, and wait. `agree` on one rank pairs with `agree` or `refuse` on
// another.
class Handshake {
 public:
  Handshake(const Communicator& comm, std::string_view call, Stream stream)
      : comm_(&comm), call_(call), stream_(stream) {}

  // Throws a ValueError if a rank has refused, or if the fields differ.
  void agree(const Fields& fields) const;
  void refuse(std::string_view problem) const;

  // Runs local work that comes before an `agree`, and refuses if it throws.
  template <class Body>
  auto attempt(Body body) const {
    try {
      return body();
    } catch (const std::exception& error) {
      refuse(error.what());
      throw;
    }
  }

  // For each of this rank's intervals, every rank's in rank order. All give the same number.
  std::vector<std::vector<Interval>> gather(const std::vector<Interval>& own) const;
  // Every rank's text, in rank order, once all are known to be in this call.
  std::vector<std::string> share(const std::string& own) const;

 private:
  std::vector<std::int64_t> gather_words(const std::vector<std::int64_t>& own) const;
  std::string gather_bytes(const std::string& own) const;
  // Every rank's text, or nothing if they are all the same.
  std::vector<std::string> compare(std::string own) const;

  const Communicator* comm_;
  std::string_view call_;
  Stream stream_;
};

}  // namespace shardstep
