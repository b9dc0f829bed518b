// Which stream a call works on, and what that stream must first wait for.
#pragma once

#include <dlpack/dlpack.h>

#include <optional>
#include <vector>

#include "bindings.hpp"

namespace shardstep::python {

// The library that made a tensor, if we can ask it for its current stream.
struct Producer {
  const DLPackExchangeAPI* api = nullptr;
  bool cupy = false;

  bool known() const { return api != nullptr || cupy; }
  bool operator==(const Producer&) const = default;
};

// A cudaStream_t given as an integer. DLPack's 1 and the null handle are one stream.
Stream stream_at(std::uintptr_t handle);

class StreamChoice {
 public:
  // `given` is None, an integer, or an object with __cuda_stream__.
  StreamChoice(std::string_view call, py::handle given);

  // The call uses a tensor of `producer`. The first on a GPU supplies a stream if none was given.
  void consult(Producer producer, Device device);
  // The stream that a tensor is now to be made ready on.
  Stream offer(Device device);

  // The choice so far.
  Stream chosen() const { return chosen_.value_or(Stream{}); }
  // The choice, now ordered behind every other stream consulted or offered.
  Stream settle() const;
  // Whether memory that is freed right after the call is reused only behind its work.
  bool orders_reuse() const;

 private:
  struct Source {
    Producer producer;
    Device device;
    Stream stream;
  };

  std::optional<Stream> chosen_;
  std::vector<Source> sources_;
};

}  // namespace shardstep::python
