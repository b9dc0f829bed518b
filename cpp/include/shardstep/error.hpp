// Everything that the library throws. A message names the call, the tensor, what was expected and
// what came. After a ValueError, TypeError or NonFiniteError, weights and state are as they were.
#pragma once

#include <stdexcept>

namespace shardstep {

// The base class. Thrown as it is when a device or an outside library fails.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An argument has the wrong value, shape, layout or device.
class ValueError : public Error {
 public:
  using Error::Error;
};

// An argument has the wrong type or dtype.
class TypeError : public Error {
 public:
  using Error::Error;
};

// An id or a target is outside the vocabulary.
class IndexError : public Error {
 public:
  using Error::Error;
};

// A step was skipped for its gradients' values under NonFinite::kError.
class NonFiniteError : public Error {
 public:
  using Error::Error;
};

// A rank has died or stalled, or the communicator is closed. What was being computed is undefined.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

// Host or device memory ran out.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

}  // namespace shardstep
